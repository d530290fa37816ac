"""Every MoE family in transformers is captured rightly or refused, judged by what its experts are handed."""

from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES, check_pieces, save_tiny, tiny_model
from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

from moesim.errors import InputError
from moesim.models.bayes.gates import Gates
from moesim.models.capture import find_routers, intercept
from moesim.models.capture.routers import watch
from moesim.quality.packed import PackedPretrained
from moesim.trace import NO_EXPERT, load_trace

REFUSED = {
    "diffusion_gemma": "diffusion",
    "doge": "product keys",
    "inkling2_loop": "share their experts",
    "inkling2_loop_text": "share their experts",
    "jetmoe": "in its attention",
    "nllb-moe": "encoder",
    "switch_transformers": "encoder",
}
WEIGHED_OTHERWISE = ("gemma4", "gemma4_text", "phimoe")  # than in proportion to their scores
MEASURED = ("afmoe", "deepseek_v3", "exaone_moe", "gemma4", "gpt_oss", "granitemoe", "llama4", "minimax_m2", "mixtral")
TOKENS = torch.arange(3, 13)[None]


@torch.no_grad()
def dispatched(model, tokens):
    """`[tokens, layers, 8]`: each expert's gate weight, in one pass with no cache and no padding."""
    layers, blocks = [], []

    def see(_experts, args):
        if len(args) == 1:  # Llama 4 hands each expert every token, times its weight
            layers.append(args[0].view(8, -1, 16).norm(dim=2).T / blocks[-1].reshape(-1, 16).norm(dim=1, keepdim=True))
        else:
            layers.append(torch.zeros(len(args[1]), 8).scatter_add(1, args[1], args[2].float()))

    with ExitStack() as hooks:
        for block in model.modules():
            if isinstance(experts := getattr(block, "experts", None), torch.nn.Module):
                hooks.enter_context(block.register_forward_pre_hook(lambda _, args: blocks.extend(args[:1])))
                hooks.enter_context(experts.register_forward_pre_hook(see))
        model(tokens, use_cache=False)
    return torch.stack(layers, 1).numpy()


def shares(weights):
    return weights / weights.sum(-1, keepdims=True).clip(1e-20)


@pytest.fixture
def capture(cli, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("a b c d e\nf")
    return lambda: cli("capture", tmp_path, "--prompts", prompts, "--new-tokens", 4, "-o", tmp_path / "trace")


def test_the_families_are_found():
    assert {*REFUSED, *MEASURED, "deepseek_v4", "lfm2_moe", "nemotron_h", "qwen3_vl_moe"} <= set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_capture_holds_what_the_experts_were_handed(family, capture, tmp_path):
    model, outcome = save_tiny(family, tmp_path), capture()
    if family in REFUSED:
        assert outcome.code == 2 and REFUSED[family] in outcome.err
        return
    assert outcome.code == 0, outcome.err
    trace = load_trace(tmp_path / "trace")
    assert (trace.experts, trace.requests, trace.decode.sum()) == (8, 2, 6)
    assert trace.prompt_tokens[0] > trace.prompt_tokens[1]  # so one was padded
    requests = np.split(trace.token_ids.astype(np.int64), trace.bounds[1:-1])
    expected = np.concatenate([dispatched(model, torch.tensor(tokens[None])) for tokens in requests])
    places = trace.ids[..., None] == np.arange(8)
    np.testing.assert_array_equal(places.any(2), expected > 0)
    np.testing.assert_allclose((places * trace.weights[..., None]).sum(2) / 255, shares(expected), atol=0.003)
    if family not in WEIGHED_OTHERWISE:
        covered = np.flatnonzero(trace.signals["scores"].covered)
        scores = trace.signals["scores"].rows(covered) * (expected[covered] > 0)
        np.testing.assert_allclose(shares(scores), shares(expected[covered]), atol=0.06)  # they are stored coarsely

    with suppress(*() if family in MEASURED else (InputError,)):  # quality may refuse, but may not be wrong
        check_pieces(model, PackedPretrained)
        exact = model(TOKENS).logits
        with intercept(find_routers(model), lambda _layer, _inputs, routing: routing):
            assert torch.equal(model(TOKENS).logits, exact)


def test_a_model_that_cannot_generate_is_named(capture, tmp_path, monkeypatch):
    monkeypatch.setattr(type(save_tiny("mixtral", tmp_path).model), "forward", lambda self: None)
    outcome = capture()
    assert outcome.code == 2 and "MixtralForCausalLM failed to generate" in outcome.err


def rerouted(model, experts):
    """The first layer's gate weights `[tokens, 8]` when every token is sent to `experts`."""
    gates = Gates(model)

    def visit(layer, call, routing):
        ran = np.tile(experts, (len(routing.ids), 1))
        return gates.changed(layer, call, routing, ran, np.ones(len(ran), bool), np.zeros_like(ran))

    with watch(gates.routers, visit):
        return dispatched(model, TOKENS)[:, 0]


@pytest.mark.parametrize("family", ["minimax_m2", "afmoe", "deepseek_v4", "llama4_text", "gemma4_text", "olmoe"])
def test_other_experts_get_the_weights_that_the_router_gives_when_it_chooses_them(family, monkeypatch):
    def six_and_seven(values, *_args, dim=-1, **_kwargs):
        ids = torch.tensor([6, 7]).expand(len(values), 2)
        return torch.return_types.topk((values.gather(dim, ids), ids))

    own = {"layer_types": ["sliding_attention"] * 4, "mlp_layer_types": ["moe"] * 4} if family == "deepseek_v4" else {}
    model = tiny_model(family, **own)
    weights = rerouted(model, [6, 7])
    monkeypatch.setattr(torch, "topk", six_and_seven)
    np.testing.assert_allclose(weights, dispatched(model, TOKENS)[:, 0], atol=1e-5)


@torch.no_grad()
def with_copies(model, bits):
    """Its logits when each token's second expert is a copy of so many bits."""
    gates = Gates(model)

    def visit(layer, call, routing):
        ran = routing.ids.numpy()
        return gates.changed(
            layer, call, routing, ran, np.ones(len(ran), bool), np.zeros_like(ran) + np.array([0, bits])
        )

    with watch(gates.routers, visit), gates.quantised_copies():
        return model(TOKENS).logits


def test_a_fine_copy_of_an_expert_gets_the_experts_own_input_and_changes_little():
    model = tiny_model("gemma4_text")  # its experts' input is normed apart from its router's
    torch.testing.assert_close(with_copies(model, 16), model(TOKENS).logits, atol=0.005, rtol=0)
    with pytest.raises(InputError, match="quantised copy"):
        with_copies(tiny_model("llama4_text"), 16)


def test_the_part_of_an_omni_model_that_writes_is_captured(capture, tmp_path):
    thinker = save_tiny("qwen3_omni_moe_thinker", tmp_path)
    config = Qwen3OmniMoeConfig(thinker_config=thinker.config.to_dict(), enable_audio_output=False)
    whole = Qwen3OmniMoeForConditionalGeneration(config)
    whole.generation_config = thinker.generation_config
    whole.save_pretrained(tmp_path)
    assert capture().code == 0
    trace = load_trace(tmp_path / "trace")
    expected = dispatched(whole.thinker, torch.tensor(trace.token_ids[None, : trace.bounds[1]]).long())
    np.testing.assert_array_equal((trace.ids[: len(expected), ..., None] == np.arange(8)).any(2), expected > 0)


@pytest.mark.parametrize(
    "family, cause", [("phimoe", "no weight for one"), ("dbrx", "in one step"), ("longcat_flash", "no expert")]
)
def test_a_routing_that_cannot_be_changed_rightly_is_refused(family, cause):
    with pytest.raises(InputError, match=cause):
        rerouted(tiny_model(family), [6, NO_EXPERT])
