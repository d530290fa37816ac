import errno
import json
import re
from pathlib import Path

import numpy as np
import pytest
from tiny_models import WORDS, save_tiny

from moesim.models.capture import find_routers
from moesim.models.capture.generate import Capture
from moesim.models.capture.pretrained import load_pretrained
from moesim.models.capture.recorder import gate_weights
from moesim.models.prompts import Prompt
from moesim.trace import load_trace

PROMPTS = ["a b c", "d", "e f g h i", "j k", "l m n o", "p q r", "s t", "u v w x"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny("mixtral", folder := tmp_path_factory.mktemp("model"), num_hidden_layers=3, max_position_embeddings=64)
    return folder


@pytest.fixture
def capture(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("\n".join(PROMPTS))

    def run(*options, model=model, out="t.safetensors"):
        return cli("capture", model, "--prompts", "p.txt", "--new-tokens", 12, "--batch-size", 3, "-o", out, *options)

    return run


def test_a_capture_can_leave_out_all_that_spells_its_text(capture):
    assert capture("--system", "z z z", "--no-token-ids", "--no-forecasts").code == 0
    assert load_trace("t.safetensors").token_ids is None
    assert b"z z z" not in Path("t.safetensors").read_bytes()


def test_a_capture_cuts_an_answer_that_loops_and_says_so(capture, monkeypatch):
    monkeypatch.setattr("moesim.trace.loops.before_loop", lambda ids, token_ids: 4)
    assert "Cut 56 tokens from 8 requests that ended in a loop" in capture("--temperature", 0).out
    assert capture("--temperature", 0, "--keep-loops", out="whole.safetensors").code == 0
    cut, whole = load_trace("t.safetensors"), load_trace("whole.safetensors")
    assert (cut.decode.sum(), whole.decode.sum()) == (8 * 4, 8 * 11)
    assert cut.ids[cut.bounds[1] : cut.bounds[2]].tolist() == whole.ids[whole.bounds[1] : whole.bounds[2] - 7].tolist()


def test_hidden_keeps_what_each_router_was_given(capture, model, monkeypatch):
    monkeypatch.setattr("moesim.trace.loops.before_loop", lambda ids, token_ids: 9)
    assert "float16" in capture("--hidden", "--no-forecasts").out
    trace, gates = load_trace("t.safetensors"), gate_weights(find_routers(load_pretrained(str(model)).model))
    chosen = np.einsum("tlw,lew->tle", trace.hidden, gates).argsort(axis=2)[..., -trace.top_k :]
    assert (np.sort(chosen) == np.sort(trace.ids)).mean() > 0.99


def test_hidden_is_refused_past_its_limit_before_anything_is_generated(capture, monkeypatch):
    batches = batches_run(monkeypatch)
    assert "× 3 layers × " in capture("--hidden", "--hidden-limit", "1 kB").err
    assert "give the text away" in capture("--hidden", "--no-token-ids").err
    assert not batches


def test_the_manuals_predictor_is_trained_attached_and_compared(capture):
    page = (Path(__file__).parents[2] / "docs" / "guides" / "policy.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(# predictor.py\n.*?)```", page, re.DOTALL)
    assert example.count("\n") < 60
    assert capture("--hidden", "--no-forecasts", "--new-tokens", 40, "--keep-loops", out="mine.safetensors").code == 0
    exec(example, made := {"__name__": "example"})
    trace, table = made["trace"], made["table"].set_index("policy")
    assert made["recall"] > 1.3 * trace.top_k / trace.experts  # chance
    assert table.loc["mine", "prefetch_useful"] > 0
    assert made["ranking"]["speedup_mean_low"].notna().all()


def test_a_profile_of_its_own_comes_first_and_every_prompt_is_replayed(capture, cli):
    Path("profile.txt").write_text("a b\nb c\nc a\n")
    assert capture("--profile", "profile.txt").code == 0
    summary = json.loads(cli("trace", "inspect", "t.safetensors", "--json").out)
    assert summary["request_in_profile"] == [True] * 3 + [False] * 8
    assert np.isfinite(summary["request_variance"]).sum() == 11


def test_a_request_has_the_same_variance_whatever_it_is_captured_with(capture):
    assert capture("--temperature", 0).code == 0
    Path("p.txt").write_text(PROMPTS[2])
    assert capture("--temperature", 0, "--seed", 1, out="alone.safetensors").code == 0
    among, alone = (load_trace(name).request_variance for name in ("t.safetensors", "alone.safetensors"))
    assert among[2] == pytest.approx(alone[0], abs=0.01)
    assert among.std() > 0.05


def batches_run(monkeypatch, stop_at=None):
    batches, record = [], Capture._record

    def counted(self, prompts, sampling, *step):
        if len(batches) == stop_at:
            monkeypatch.setattr(Capture, "_record", record)
            raise KeyboardInterrupt
        if sampling.new_tokens > 1:  # not the reading of prose
            batches.append(prompts)
        return record(self, prompts, sampling, *step)

    monkeypatch.setattr(Capture, "_record", counted)
    return batches


def test_a_capture_holds_the_prompts_in_order_with_every_signal_and_its_provenance(capture, model):
    assert capture("--system", "z").code == 0
    trace = load_trace("t.safetensors")
    for first, length, prompt in zip(trace.bounds, trace.prompt_tokens, PROMPTS, strict=False):
        assert (
            " ".join(WORDS[t] for t in trace.token_ids[first : first + length]) == f"system z user {prompt} assistant"
        )
    assert (trace.requests, trace.profile.sum(), trace.decode.sum()) == (8, 4, 8 * 11)
    assert set(trace.signals) == {"scores", "next_gate.1", "next_gate.2", "forecast.1", "forecast.2", "forecast.token"}
    assert trace.provenance.config == json.loads((model / "config.json").read_text())
    assert trace.provenance.command.endswith("-o t.safetensors --system z")
    assert sorted(path.name for path in Path().iterdir()) == ["p.txt", "t.safetensors"]


def test_a_chat_template_that_prints_the_date_gets_the_same_one_every_day(model):
    pretrained = load_pretrained(str(model), "cpu")
    pretrained.tokenizer.chat_template = "{{ 'a' if strftime_now('%d %b %Y') == '01 Jan 2025' else 'b' }}"
    assert pretrained.encode(Prompt("", [{"role": "user", "content": "c"}]), 2) == [WORDS.index("a")]


def test_padding_changes_no_routing(capture):
    capture("--no-forecasts")
    capture("--no-forecasts", "--batch-size", 1, out="alone.safetensors")
    np.testing.assert_array_equal(load_trace("t.safetensors").ids, load_trace("alone.safetensors").ids)


def test_an_interrupted_capture_keeps_its_requests_and_goes_on_to_the_same_trace(capture, monkeypatch):
    capture("--temperature", 1)
    whole = Path("t.safetensors").read_bytes()
    Path("t.safetensors").unlink()

    batches_run(monkeypatch, stop_at=2)
    stopped = capture("--temperature", 1)
    assert stopped.code != 0 and "6 of 8 requests are kept" in stopped.err
    assert not Path("t.safetensors").exists()
    assert "no request has finished" in capture("--temperature", 0.5, "--partial").err
    assert capture("--temperature", 1, "--partial").code == 0
    assert load_trace("t.safetensors").requests == 6

    batches = batches_run(monkeypatch)
    assert capture("--temperature", 1, "--force").code == 0
    assert [len(batch) for batch in batches] == [2]
    assert Path("t.safetensors").read_bytes() == whole


def test_a_full_disk_leaves_the_earlier_trace_and_no_half_written_file(capture, monkeypatch):
    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    Path("t.safetensors").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", fill)
    outcome = capture("--force")
    assert (outcome.code, Path("t.safetensors").read_text()) == (2, "earlier")
    assert "No space left" in outcome.err
    assert not list(Path().glob("*.parts/*"))


def test_an_earlier_trace_is_not_replaced_unasked(capture):
    Path("t.safetensors").write_text("earlier")
    assert "--force" in capture().err
    assert Path("t.safetensors").read_text() == "earlier"


def test_too_few_requests_give_a_trace_without_forecasts_and_say_so(capture):
    assert "no forecasts" in capture("--requests", 1).out
    assert not load_trace("t.safetensors").profile.any()


def test_a_prompt_past_the_context_is_refused_by_its_line(capture):
    Path("p.txt").write_text("a\n\n" + "b " * 60)
    outcome = capture()
    assert outcome.code == 2 and "p.txt, line 3: 62 tokens" in outcome.err


def test_a_data_folder_beside_a_misnamed_checkpoint_blames_the_checkpoint(capture):
    assert "quick is not the checkpoint" in capture("--prompts", ".", model="quick").err


def test_a_dense_model_is_refused(capture, tmp_path):
    save_tiny("llama", tmp_path / "dense")
    outcome = capture(model=tmp_path / "dense")
    assert outcome.code == 2 and "Mixture-of-Experts" in outcome.err


def test_a_models_own_code_is_not_run_unasked(capture):
    Path("own").mkdir()
    Path("own/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))
    Path("own/code.py").write_text("open('ran', 'w')")
    outcome = capture(model="own")
    assert outcome.code == 2 and "--trust-remote-code" in outcome.err
    assert not Path("ran").exists()
