import numpy as np
import pytest
import torch
from tiny_models import END, tiny_model
from torch import nn

from moesim.errors import InputError
from moesim.models.capture import find_routers, intercept, record
from moesim.trace.coverage import chosen

PROMPTS = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12], [0, 0, 0, 0, 13]])


def watch_experts(model):
    """What each layer's experts are handed: a list for each layer, of (ids, weights) for each pass."""
    seen = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            seen.append([])
            module.register_forward_pre_hook(lambda _, args, passes=seen[-1]: passes.append(args[1:3]))
    return seen


def test_a_request_stops_before_its_end_token_while_the_batch_goes_on():
    def end_the_first_at_its_third_token(tokens, scores):
        scores[:, END] = -torch.inf
        scores[0, END] = 1e4 if tokens.shape[1] == PROMPTS.shape[1] + 2 else -torch.inf
        return scores

    model = tiny_model("mixtral")
    with record(model) as recorder:
        model.generate(
            PROMPTS, attention_mask=PROMPTS != 0, max_new_tokens=6, logits_processor=[end_the_first_at_its_third_token]
        )
    trace = recorder.trace()
    assert (np.diff(trace.bounds) - trace.prompt_tokens).tolist() == [2, 5, 5]


def test_a_prompt_whose_answer_ends_at_once_is_still_a_prompt():
    model = tiny_model("mixtral")
    with record(model) as recorder:
        model.generate(PROMPTS[1:2], max_new_tokens=1)
    assert recorder.trace().prompt_tokens.tolist() == [5]


def test_generating_without_a_cache_records_each_token_once():
    model, traces = tiny_model("olmoe"), []
    for use_cache in (True, False):
        with record(model) as recorder:
            model.generate(PROMPTS, attention_mask=PROMPTS != 0, max_new_tokens=4, use_cache=use_cache)
        traces.append(recorder.trace())
    np.testing.assert_array_equal(traces[0].ids, traces[1].ids)
    assert traces[1].prompt_tokens.tolist() == [3, 5, 1]


@pytest.mark.parametrize("family", ["mixtral", "lfm2_moe"])
def test_beam_search_is_refused_because_its_rows_change_places(family):
    model = tiny_model(family)
    with pytest.raises(InputError, match="beam"), record(model):
        model.generate(PROMPTS[1:2], max_new_tokens=6, num_beams=3)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "minimax_m2", "afmoe", "deepseek_v4"])
def test_next_gate_is_the_later_router_with_its_own_bias_on_this_layers_input(family):
    model = tiny_model(family)
    routers, calls = find_routers(model), []
    for router in routers:
        router.register_forward_pre_hook(lambda _, args: calls.append(args))
    with record(model) as recorder:
        model(PROMPTS[1:2])
    trace = recorder.trace()
    for ahead in (1, 2):
        guess = trace.signals[f"next_gate.{ahead}"].rows(range(5))
        ids = routers[ahead](calls[0][0], *calls[ahead][1:])[2]
        np.testing.assert_array_equal(guess[:, 0] > 0, chosen(ids.numpy(), 8))
        assert not guess[:, -ahead:].any()


def test_an_intercepted_routing_is_what_the_experts_run():
    model = tiny_model("qwen3_moe")
    exact = model(PROMPTS).logits
    with intercept(find_routers(model), lambda layer, inputs, routing: routing):
        assert torch.equal(model(PROMPTS).logits, exact)
    seen = watch_experts(model)

    def to_experts_6_and_7(layer, inputs, routing):
        return routing._replace(ids=torch.tensor([6, 7]).expand_as(routing.ids)) if layer == 1 else None

    with intercept(find_routers(model), to_experts_6_and_7):
        assert not torch.equal(model(PROMPTS).logits, exact)
    assert seen[1][0][0].unique().tolist() == [6, 7]
    assert torch.equal(model(PROMPTS).logits, exact)


class LargestTwo(nn.Module):
    def forward(self, x):
        weights, ids = x.softmax(-1).topk(2)
        return ids, weights, x


def own_model():
    model = nn.Module()
    model.choose = LargestTwo()
    model.forward = lambda x: model.choose(x)
    return model


def test_a_users_own_model_gives_a_request_for_each_row():
    model, x = own_model(), torch.tensor([[[3.0, 1, 2, 0], [0, 1, 2, 3]], [[0, 3, 2, 1], [2, 3, 0, 1]]])
    with record(model, [model.choose]) as recorder:
        model(x)
    trace = recorder.trace()
    assert trace.ids[:, 0].tolist() == [[0, 2], [3, 2], [1, 2], [1, 0]]
    assert (trace.bounds.tolist(), trace.decode.all()) == ([0, 2, 4], True)


def test_calls_in_a_batch_block_are_steps_of_the_same_requests():
    model, x = own_model(), torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    with record(model, [model.choose]) as recorder, recorder.batch():
        for step in x.split([3, 1, 1], 1):
            model(step)
    trace = recorder.trace()
    assert trace.prompt_tokens.tolist() == [3, 3]
    np.testing.assert_array_equal(trace.ids[:, 0], x.topk(2)[1].flatten(0, 1))


def test_a_gate_that_hides_its_choice_is_refused_rather_than_guessed():
    model = nn.Sequential(nn.Linear(4, 8))
    with pytest.raises(InputError, match="does not return the experts"), record(model, [model[0]]):
        model(torch.ones(1, 4))


def test_a_router_that_never_fires_is_refused():
    model = own_model()
    with pytest.raises(InputError, match="fired 1 routers"), record(model, [model.choose, LargestTwo()]):
        model(torch.ones(1, 4))
