"""Responses of vLLM (`--enable-return-routed-experts`) and SGLang (`return_routed_experts`).

Both give a row for each token but the last sampled one, which never went through the model, and a row of zeros for
each dense layer. vLLM sends base64 of an `.npy`, and once sent nested lists with the prompt's apart. SGLang sends
base64 of bare int32, and its OpenAI endpoints send it for one choice, beside the counts of them all.
"""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from moesim.errors import InputError, located
from moesim.trace.arrays import Part, read_npy
from moesim.trace.documents import numbers, read_documents
from moesim.trace.importers.dump import Dump, Options, Refusal
from moesim.trace.importers.engines.streams import FIELD, has, inside, unwrapped, whole_responses

_ONE_CHOICE = (
    "Where a response has several choices, SGLang gave the routing of one, which is taken to cover the whole prompt. "
    'To get them all, use /generate, or send "return_meta_info": true for a chat that is not streamed.'
)


def is_response(document: Any) -> bool:
    first = next(unwrapped(document), None)
    if not isinstance(first, dict):
        return False
    meta = inside(first, "meta_info").keys() & {FIELD, "prompt_tokens", "finish_reason"}
    return bool(meta) or has(first, "error") or first.get("choices") == [] or _is_choice(first.get("choices"))


def _is_choice(choices: Any) -> bool:
    """A home-made dump may call its ids choices."""
    return isinstance(choices, list) and isinstance(choices[0], dict)


def read_responses(path: Path, options: Options) -> Dump:
    notes: list[str] = []

    def parts() -> Iterator[Part]:
        for number, response in enumerate(whole_responses(read_documents(path)), 1):
            with located(f"response {number}"):
                yield from _requests(response, options)
            if not notes and has(inside(response, "sglext")) and len(inside(response, "choices", list)) > 1:
                notes.append(_ONE_CHOICE)

    first: Any = next(whole_responses(read_documents(path)), {})
    sglang = has(inside(first, "sglext")) or any(
        inside(e, "meta_info") for e in (first, *inside(first, "choices", list))
    )
    return Dump(f"{'SGLang' if sglang else 'vLLM'} responses", parts, model=inside(first, "model", str), notes=notes)


def _requests(response: Any, options: Options) -> Iterator[Part]:
    choices, extras = inside(response, "choices", list), inside(response, "sglext")
    if any(has(inside(choice, "meta_info")) for choice in choices):  # each is as SGLang's own endpoint gives it
        for choice in choices:
            yield from _requests(choice, options)
        return
    usage = inside(response, "meta_info") or inside(response, "usage")
    holders = [each for each in choices if has(each)] or [each for each in (usage, extras) if has(each)]
    _check_whole(response, holders, usage)
    arrays = [_decode(holder[FIELD], options) for holder in holders]
    rows = [len(ids) for ids in arrays]
    if has(response, f"prompt_{FIELD}"):
        prompt = _decode(response[f"prompt_{FIELD}"], options)
        _check_parted_rows(len(prompt), rows, usage, options)
        for ids in arrays:
            yield Part(prompt, prompt_tokens=len(prompt))
            yield Part(ids, opens=False)
        return
    if holders[0] is extras and len(choices) > 1:
        yield Part(arrays[0], prompt_tokens=_prompt_of_one_choice(len(arrays[0]), response, options))
        return
    for ids, prompt_tokens in zip(arrays, _prompt_rows(rows, holders, usage, options), strict=True):
        yield Part(ids, prompt_tokens=prompt_tokens)


def _check_whole(response: Any, holders: list[dict], usage: dict) -> None:
    ending, choices = usage.get("finish_reason", ""), inside(response, "choices", list)
    aborted = inside(usage, "finish_reason").get("type") == "abort"
    if has(response, "error") or (aborted and not usage.get(FIELD)):
        raise InputError(f"it failed, and has no '{FIELD}'. Remove responses that failed.")
    if not holders and (
        ending is None or (has(response, "streamed") and not all("finish_reason" in c for c in choices))
    ):
        raise InputError("its stream stops before the end, where the routing comes. Save all of it, or remove it.")
    if not holders and has(response, "streamed"):
        raise InputError(
            f"it has no '{FIELD}'. vLLM's OpenAI endpoints give none in a stream: send \"stream\": false. For SGLang, "
            'start it with --enable-return-routed-experts, send "return_routed_experts": true, and save every chunk.'
        )
    if not holders:
        raise InputError(
            f"it has no '{FIELD}'. Start the server with --enable-return-routed-experts; for SGLang, also send "
            '"return_routed_experts": true. Remove responses that failed.'
        )
    if 0 < sum(map(has, choices)) < len(choices):
        raise InputError(f"only some of its choices have '{FIELD}'. Save the whole response, or remove it.")
    if has(response, "streamed") and not usage:
        raise InputError(
            'its stream has no counts, so the prompt cannot be told from the answer. Send "stream_options": '
            '{"include_usage": true}, and save every chunk.'
        )


def _counts(usage: dict) -> tuple[int, int]:
    prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if type(prompt) is not int or type(output) is not int or min(prompt, output) < 0:
        raise InputError("it lacks the counts 'prompt_tokens' and 'completion_tokens'. Save the whole response.")
    return prompt, output


def _prompt_of_one_choice(rows: int, response: dict, options: Options) -> int:
    """How many of its rows are the prompt's. The counts have each prompt once, and the tokens of every choice."""
    (prompt, output), choices = _counts(inside(response, "usage")), response["choices"]
    # Chats have one prompt. Completions may have a list of them, and a stream does not say whose routing it gave.
    prompts = {
        len(inside(choice, "prompt_token_ids", list)) for choice in choices[: None if "streamed" in response else 1]
    }
    same_length = all(inside(choice, "finish_reason", str) == "length" for choice in choices)
    if len(prompts) == 1 and max(prompts):
        prompt = max(prompts)
    elif response.get("object") == "text_completion" and not same_length:
        raise InputError(
            f"SGLang gave the routing of one of its {len(choices)} choices, and not the length of that one's prompt. "
            'Send one prompt a request with "return_token_ids": true or "n": 1, or use /generate, which gives them all.'
        )
    elif response.get("object") == "text_completion" and output % len(choices) == 0:
        own = rows - output // len(choices) + 1
        prompt = own if 0 < own < prompt else prompt
    if answer := _answer_tokens(response, output, same_length):
        usage = {"prompt_tokens": prompt, "completion_tokens": answer}
        return _prompt_rows([rows], [{}], usage, options)[0]
    if options.partial_prompts or not prompt <= rows <= prompt + output - len(choices):
        raise InputError(
            f"SGLang gave {rows} rows for one of its {len(choices)} choices, and the counts do not say how many are "
            f"for its prompt of {prompt} tokens. Check that --model is the one served. If the server skips part of "
            'the prompt, send "n": 1; if not, leave out --partial-prompts.'
        )
    return prompt


def _answer_tokens(response: dict, output: int, same_length: bool) -> int:
    """Those of the choice whose routing SGLang gave, or zero if the response does not say."""
    choices = response["choices"]
    if same_length and output % len(choices) == 0:
        return output // len(choices)
    if "streamed" in response:
        return 0
    own = (inside(choices[0], name, list) for name in ("token_ids", "response_token_ids"))
    listed = (*own, *inside(response["sglext"], "output_ids", list)[:1])
    return max(len(ids) for ids in listed if isinstance(ids, list))


def _check_parted_rows(prompt_rows: int, rows: list[int], usage: dict, options: Options) -> None:
    """With the prompt's rows apart, a choice may have a row for its last token or not."""
    prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if type(prompt) is not int or type(output) is not int:
        return
    if (prompt_rows != prompt and not options.partial_prompts) or not sum(rows) <= output <= sum(rows) + len(rows):
        raise Refusal(
            f"it has {prompt} prompt and {output} output tokens, but {prompt_rows} and {sum(rows)} rows. "
            "Save the whole response. If you had the server skip part of the prompt, add --partial-prompts.",
            {"partial_prompts": True},
        )


def _prompt_rows(rows: list[int], holders: list[dict], usage: dict, options: Options) -> list[int]:
    """How many rows of each choice are its prompt's, after checking the rows against the counts of tokens."""
    (prompt, output), count = _counts(usage), len(rows)
    all_prompts = sum(rows) - max(output - count, 0)
    if all_prompts in (0, prompt * count) and min(rows) * count >= all_prompts:  # the choices share one prompt
        return [all_prompts // count] * count
    prompts = [len(inside(holder, "prompt_token_ids", list)) for holder in holders]
    if sum(prompts) == all_prompts and all(0 < own <= total for own, total in zip(prompts, rows, strict=True)):
        return prompts
    # Several whole prompts would add up to a multiple of the count, and a part of one prompt seldom does.
    is_part = 0 < all_prompts < prompt * count and all_prompts % count == 0 and (count == 1 or all_prompts % prompt)
    if is_part and options.partial_prompts and min(rows) * count >= all_prompts:
        return [all_prompts // count] * count
    if count > 1:
        raise Refusal(
            'its choices seem to have different prompts. Send one a request, or "return_token_ids": true. '
            "If you had the server skip part of the prompt, add --partial-prompts.",
            {"partial_prompts": True},
        )
    raise Refusal(
        f"{prompt} prompt and {output} output tokens should give {prompt + output - 1} rows, but there are {rows[0]}. "
        "Check that --model is the one served. If you had the server skip part of the prompt, add --partial-prompts.",
        {"partial_prompts": True},
    )


def _decode(value: Any, options: Options) -> np.ndarray:
    """`[tokens, all layers, k]`."""
    if value in ([], ""):  # a choice of one token, without its prompt
        return np.zeros((0, 1, 1), int)
    if not isinstance(value, str):
        return numbers(value, FIELD, (3,))
    try:
        data = base64.b64decode(value, validate=True)
    except ValueError as error:
        raise InputError(f"'{FIELD}' is not whole base64 ({error}). Save the response again.") from error
    if data.startswith(MAGIC_PREFIX):
        return np.concatenate([part.ids for part in read_npy(io.BytesIO(data), len(data))])
    if (model := options.model) is None:
        raise InputError("SGLang does not give the shape of its ids. Add --model with the model that was served.")
    if len(data) % (4 * model.all_layers * model.top_k):
        raise InputError(
            f"{len(data):,} bytes are not whole rows of {model.all_layers} layers × {model.top_k} int32 ids. "
            "Check that --model is the one served."
        )
    return np.frombuffer(data, "<i4").reshape(-1, model.all_layers, model.top_k)
