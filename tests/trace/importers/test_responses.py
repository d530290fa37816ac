"""Streamed responses and those with several choices, built as vLLM 0.36 and SGLang 1.0 send them."""

import json

import pytest
from dumping import IDS, WITH_DENSE, holds, sglang, vllm

MODEL = ("--model", "config.json")
PROMPT = 4
SHORT, LONG = WITH_DENSE[:8], WITH_DENSE[8:]  # answers of 5 and 9 tokens
BOTH = {"bounds": (0, 8, 20), "prompts": [PROMPT, PROMPT]}
FIRST = {"bounds": (0, 8), "prompts": [PROMPT], "ids": IDS[:8]}
SAVED = {
    "events": lambda chunks: "".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + "data: [DONE]\n\n",
    "curl -i": lambda chunks: (
        "HTTP/1.1 200 OK\ncontent-type: text/event-stream\n\n: ping\n\n"
        + "".join(f"event: more\nid: 1\ndata:{json.dumps(each)}\n\n" for each in chunks)
    ).replace("\n", "\r\n"),
    "lines": lambda chunks: "\n".join(map(json.dumps, chunks)) + "\n[DONE]",
    "list": lambda chunks: chunks,
}


@pytest.fixture
def imported(run):
    return lambda content, *options: run(content, *MODEL, *options)


def native_stream(name, ids):
    last = sglang(PROMPT, ids)["meta_info"] | {"id": name, "finish_reason": {"type": "stop"}}
    earlier = {"id": name, "finish_reason": None, "prompt_tokens": PROMPT, "completion_tokens": 1}
    return [{"text": "data: a", "meta_info": earlier}, {"text": "a b", "meta_info": last}]


def openai(answers, kind="chat.completion", end="stop", prompt=PROMPT, skipped=0):
    """The routing is the first choice's."""
    return {
        "id": "first",
        "object": kind,
        "choices": [{"index": index, "finish_reason": end} for index in range(len(answers))],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sum(len(ids) - PROMPT + 1 for ids in answers)},
        "sglext": {"routed_experts": sglang(PROMPT, answers[0][skipped:])["meta_info"]["routed_experts"]},
    }


def streamed(response, name="r"):
    """Each choice has an id of its own."""
    text = {"text": "a"} if response["object"] == "text_completion" else {"delta": {"content": "a"}}
    chunks = [
        {"id": f"{name}{choice['index']}", "choices": [choice | text | ending], "usage": None}
        for ending in ({"finish_reason": None}, {})
        for choice in response["choices"]
    ]
    chunks += [{"id": chunks[-1]["id"], "choices": [], key: response[key]} for key in ("sglext", "usage")]
    return [chunk | {"object": response["object"]} for chunk in chunks]


def mixed(*streams):
    return [chunk for chunks in zip(*streams, strict=True) for chunk in chunks]


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_stream_gives_each_request_once_however_it_was_saved(imported, saved):
    holds(imported(saved(mixed(native_stream("a", SHORT), native_stream("b", LONG)))), **BOTH)
    for kind in ("chat.completion", "text_completion"):
        one, other = streamed(openai([SHORT], kind), "a"), streamed(openai([LONG], kind), "b")
        holds(outcome := imported(saved(mixed(one, other))), **BOTH)
        assert "SGLang" in outcome.out and "several choices" not in outcome.out


def test_streams_may_follow_each_other_and_share_an_id(imported):
    streams = [streamed(openai([ids])) for ids in (SHORT, LONG)]
    holds(imported("".join(map(SAVED["events"], streams))), **BOTH)
    holds(imported(streams), **BOTH)


@pytest.mark.parametrize("sent", [lambda response: response, streamed], ids=["whole", "streamed"])
def test_sglangs_one_choice_of_several_keeps_its_prompt(imported, sent):
    holds(outcome := imported(sent(openai([SHORT, LONG, LONG]))), **FIRST)
    assert "return_meta_info" in outcome.out
    # Two prompts of 4 and 6 tokens, whose answers both reach the limit.
    holds(imported(sent(openai([SHORT, SHORT], "text_completion", "length", prompt=10))), **FIRST)

    unclear = openai([SHORT, LONG], "text_completion")
    assert "return_token_ids" in imported(sent(unclear)).err
    for choice, tokens in zip(unclear["choices"], (5, 9), strict=True):
        choice |= {"prompt_token_ids": [7] * PROMPT, "token_ids": [7] * tokens}
    holds(imported(sent(unclear)), **FIRST)


def test_a_skipped_prompt_among_several_choices_is_read_only_if_the_counts_show_it(imported):
    equal = openai([SHORT, SHORT], end="length", skipped=3)
    assert "--partial-prompts" in imported(equal).err
    holds(imported(equal, "--partial-prompts"), (0, 5), [1], IDS[3:8])
    assert '"n": 1' in imported(openai([SHORT, LONG], skipped=3), "--partial-prompts").err


def test_sglang_gives_every_choice_with_its_meta_info(imported):
    choices = [sglang(PROMPT, ids) for ids in (SHORT, LONG)]
    holds(imported(choices), **BOTH)
    holds(outcome := imported(openai([SHORT, LONG]) | {"choices": choices, "sglext": None}), **BOTH)
    assert "SGLang" in outcome.out


def test_vllms_choices_may_be_streamed_or_lack_part_of_their_prompt(imported):
    whole = vllm(PROMPT, SHORT, LONG)
    chunks = [
        {"request_id": "r", "choices": [{"index": index} | part]}
        for index, choice in enumerate(whole["choices"])
        for part in ({"finish_reason": None, "routed_experts": None}, choice | {"finish_reason": "stop"})
    ]
    holds(imported(SAVED["events"]([*chunks, {"request_id": "r", "choices": [], "usage": whole["usage"]}])), **BOTH)
    whole["usage"]["prompt_tokens"] = 7
    assert "--partial-prompts" in imported(whole).err
    holds(imported(whole, "--partial-prompts"), **BOTH)


ABORTED = {"meta_info": {"finish_reason": {"type": "abort"}, "routed_experts": "", "completion_tokens": 0}}


@pytest.mark.parametrize(
    "chunks, cause",
    [
        (native_stream("a", SHORT) + native_stream("b", LONG)[:1], "response 2: its stream stops"),
        (streamed(openai([SHORT]))[:1], "its stream stops"),
        (streamed(openai([SHORT]))[:-1], "include_usage"),
        (streamed(openai([SHORT, LONG]))[:-1], "include_usage"),
        (streamed(openai([SHORT]) | {"sglext": None}), '"stream": false'),
        ([*native_stream("a", SHORT), ABORTED], "response 2: it failed"),
        ([{"error": {"message": "too long"}}], "it failed"),
    ],
)
def test_a_stream_that_lacks_something_is_refused_for_that(imported, chunks, cause):
    assert cause in imported(SAVED["events"](chunks)).err
