import numpy as np
import pytest
import torch

from moesim.models.bayes.config import LayerConfig
from moesim.models.bayes.layer import SparseMoE
from moesim.models.capture import intercept
from moesim.models.reference import ReferenceMoE
from moesim.trace import NO_EXPERT


def build(router, top_k=2):
    torch.manual_seed(0)
    return SparseMoE(LayerConfig(router=router, experts=6, top_k=top_k, hidden=8, expert_hidden=5), outputs=3).eval()


def reference_of(layer):
    def stack(part, name):
        return np.stack([getattr(expert[part], name).detach().numpy() for expert in layer.experts])

    gate = (each.detach().numpy() for each in (layer.router.gate.weight, layer.router.gate.bias))
    return ReferenceMoE(layer.router.top_k, *gate, *(stack(p, name) for p in (0, 2) for name in ("weight", "bias")))


@pytest.mark.parametrize(("router", "top_k"), [("top-k", 2), ("top-k", 3), ("switch", 1), ("expected", 2)])
def test_it_matches_the_numpy_reference(router, top_k):
    layer, x = build(router, top_k), torch.randn(50, 8)
    if router == "expected":  # with no variance it is the plain router
        layer.router.weight_log_std.data.fill_(-20)
        layer.router.bias_log_std.data.fill_(-20)
    output, routing = layer(x)
    reference = reference_of(layer)
    ids, _, probabilities = reference.route(x.numpy())
    assert (routing.ids.numpy() == ids).all()
    assert routing.logits.softmax(1).detach().numpy() == pytest.approx(probabilities, abs=1e-6)
    assert output.detach().numpy() == pytest.approx(reference(x.numpy()), abs=1e-5)


def test_only_the_chosen_experts_run_and_each_on_its_own_tokens():
    layer, seen = build("monte-carlo"), {}
    for index, expert in enumerate(layer.experts):
        expert.register_forward_hook(lambda _, given, __, index=index: seen.update({index: len(given[0])}))
    ids = layer(torch.randn(2, 8))[1].ids.flatten().tolist()
    assert seen == {expert: ids.count(expert) for expert in ids}


def test_a_token_may_run_fewer_experts_or_none():
    layer, x = build("top-k"), torch.randn(2, 8)
    ids, weights = torch.tensor([[NO_EXPERT, 4], [NO_EXPERT, NO_EXPERT]]), torch.full((2, 2), 0.5)
    with intercept([layer.router], lambda _, __, routing: routing._replace(ids=ids, weights=weights)):
        output, _ = layer(x)
    assert torch.allclose(output[0], 0.5 * layer.experts[4](x[0]), atol=1e-6)
    assert not output[1].any()
    assert not layer.combine(x[1:], ids[1:], weights[1:]).any()


@pytest.mark.parametrize("router", ["monte-carlo", "expected", "top-k", "switch"])
def test_the_data_reaches_every_parameter_of_the_router(router):
    layer = build(router).train()
    layer(torch.randn(50, 8))[0].square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.router.parameters())


def test_the_dense_layer_is_as_wide_as_the_active_experts():
    assert [expert[0].out_features for expert in build("dense").experts] == [2 * 5]
