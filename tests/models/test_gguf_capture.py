import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from moesim.trace import load_trace

needs_extra = pytest.mark.skipif(not find_spec("llama_cpp"), reason="no llama-cpp-python")


@pytest.fixture
def capture(cli, tiny_gguf, tmp_path):
    def run(*options):
        (tmp_path / "prompts.txt").write_text("a" * 200 + "\nhello\n")
        out = tmp_path / "trace.safetensors"
        outcome = cli("capture", tiny_gguf, "--prompts", tmp_path / "prompts.txt", "-o", out, "--force", *options)
        return outcome, load_trace(out) if outcome.code == 0 else None

    return run


@needs_extra
def test_every_token_is_routed_in_every_layer(capture):
    _, trace = capture("--new-tokens", 5, "--temperature", 0)
    assert trace.prompt_tokens.tolist() == [204, 9] and trace.decode.sum() == 8
    assert (trace.layers, trace.experts, trace.top_k, trace.provenance.config["hidden"]) == (4, 8, 2, 256)
    assert trace.ids.min() >= 0 and (trace.ids[..., 0] != trace.ids[..., 1]).all()
    assert (trace.ids[:4] == trace.ids[trace.bounds[1] :][:4]).all()  # both begin with the same tokens


@needs_extra
def test_the_first_token_goes_where_its_weights_send_it(capture, tiny_gguf):
    """It attends only to itself, so its first layer is a few products."""
    weights = {each.name: dequantize(each.data, each.tensor_type) for each in GGUFReader(tiny_gguf).tensors}
    _, trace = capture("--new-tokens", 2)
    hidden = weights["token_embd.weight"][trace.token_ids[0]]
    values = weights["blk.0.attn_v.weight"] @ (hidden / np.sqrt(np.mean(hidden**2)))
    hidden = hidden + weights["blk.0.attn_output.weight"] @ values.reshape(2, 64).repeat(2, axis=0).ravel()
    assert trace.ids[0, 0].tolist() == np.argsort(-weights["blk.0.ffn_gate_inp.weight"] @ hidden)[:2].tolist()


def test_an_option_of_other_models_is_refused(capture):
    outcome, _ = capture("--dtype", "float32")
    assert outcome.code == 2 and "which is a GGUF file" in outcome.err


def test_without_the_extra_it_says_how_to_install_it(capture, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.delitem(sys.modules, "moesim.models.gguf.llama_cpp", raising=False)
    assert "-m pip install 'moesim[gguf]'" in capture()[0].err


def test_it_needs_no_torch():
    program = "import sys, moesim.models.gguf.capture; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
