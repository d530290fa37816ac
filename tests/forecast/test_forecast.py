from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moesim.errors import InputError
from moesim.forecast import (
    Activations,
    add_forecasts,
    calibration_requests,
    choose_profile,
    layer,
    regression,
    signals,
)
from moesim.forecast.regression import DRIFT, DRIFT_TOKENS, NOISE, SHARPNESS, BayesianLinear, recall_errors
from moesim.trace import Trace, load_trace
from moesim.trace.coverage import measure, outcomes

LAYERS, EXPERTS, HIDDEN, PROMPT = 4, 8, 12, 4
GATES = np.random.default_rng(0).normal(size=(LAYERS, EXPERTS, HIDDEN))


def drifting_inputs(tokens, seed=1):
    """Each router's input is the one before plus noise, which is four times as large where coordinate 0 is positive."""
    rng = np.random.default_rng(seed)
    states = [rng.normal(size=HIDDEN)]
    for noise in rng.normal(size=(tokens * LAYERS - 1, HIDDEN)):
        states.append(0.95 * states[-1] + noise * (0.48 if states[-1][0] > 0 else 0.12))
    return np.reshape(states, (tokens, LAYERS, HIDDEN)).swapaxes(0, 1)


def forecast(inputs, requests, **options):
    logits = inputs @ GATES.swapaxes(1, 2)
    trace = Trace.from_requests(
        np.split(np.argsort(-logits)[..., :2].swapaxes(0, 1), requests),
        EXPERTS,
        prompt_tokens=np.full(requests, PROMPT),
        profile=choose_profile(requests),
    )
    return add_forecasts(trace, Activations(inputs, logits, GATES), **options)


def log_loss(trace, name):
    ((p, ids, _),) = outcomes(trace, name, ~trace.profile)
    return -np.log(np.take_along_axis(p, ids, 1).clip(1e-4)).mean()


@pytest.fixture(scope="module")
def inputs():
    return drifting_inputs(48 * 60)


@pytest.fixture(scope="module")
def trace(inputs):
    return forecast(inputs, 48)


def test_the_profile_takes_half_of_each_kind_whether_kinds_are_sorted_or_alternate():
    profile = choose_profile(200)
    assert profile[:50].sum() == profile[150:].sum() == 25
    assert 35 < profile[::2].sum() < 65


@pytest.mark.parametrize("name", signals.FORECASTS)
def test_forecasts_are_calibrated_on_replayed_requests(trace, name):
    skill = measure(trace, name)
    assert skill.coverage == pytest.approx({0.05: 0.95, 0.1: 0.9, 0.2: 0.8}, abs=0.03)
    assert skill.calibration_error < 0.02


def test_recall_is_close_to_that_of_the_true_conditional_mean(inputs, trace):
    best = np.argsort(-inputs[:-1] @ GATES[1:].swapaxes(1, 2))[..., :2].swapaxes(0, 1)
    ideal = (best[..., :, None] == trace.ids[:, 1:, None, :]).any(axis=3).mean()
    assert measure(trace, "forecast.1").recall_by_layer[:-1].mean() > ideal - 0.02


def test_a_variance_that_depends_on_the_input_beats_a_pooled_one_when_the_noise_does(inputs, trace):
    assert log_loss(trace, "forecast.1") < 0.95 * log_loss(forecast(inputs, 48, pool_variance=True), "forecast.1")


def test_sets_widen_to_keep_their_promise_on_traffic_that_is_harder_than_the_profile(inputs, monkeypatch):
    replayed = np.repeat(~choose_profile(48), 60)[:, None]
    changed = inputs + replayed * np.random.default_rng(3).normal(0, 0.3, inputs.shape)
    assert measure(forecast(changed, 48, pool_variance=True), "forecast.1").coverage[0.1] > 0.87
    monkeypatch.setattr(regression, "TEMPERATURE_PRECISION", np.inf)
    assert measure(forecast(changed, 48, pool_variance=True), "forecast.1").coverage[0.1] < 0.7


def test_no_forecast_is_stored_for_a_request_that_was_fitted_on(trace):
    covered = trace.signals["forecast.1"].covered.reshape(48, 60)
    fitted = trace.profile & ~calibration_requests(trace.profile)
    assert not covered[fitted].any()
    assert covered[~fitted, PROMPT - 1 :].all()


@pytest.mark.parametrize(("token", "last"), [(10, 1), (20, 3), (255, 0), (280, 2)])
def test_a_forecast_depends_on_nothing_later_and_on_no_other_held_out_request(token, last):
    """The requests are longer than the window, and the change starts just after layer `last` fires for `token`."""
    inputs, other = drifting_inputs(4 * 300), drifting_inputs(4 * 300, seed=2)
    profile = choose_profile(4)
    first = 300 * np.flatnonzero(~profile)[0]
    same = np.tile(np.repeat(profile & ~calibration_requests(profile), 300), (LAYERS, 1))
    same[:, first : first + token] = same[: last + 1, first + token] = True
    before, after = forecast(inputs, 4), forecast(np.where(same[..., None], inputs, other), 4)
    known = (token + 1 - PROMPT) * LAYERS + last + 1
    for name in signals.FORECASTS:
        old, new = (each.signals[name].rows(range(first + PROMPT - 1, first + 300)) for each in (before, after))
        old, new = old.reshape(-1, EXPERTS), new.reshape(-1, EXPERTS)
        np.testing.assert_array_equal(old[:known], new[:known])
        assert not np.array_equal(old[known], new[known])


def test_wide_inputs_and_long_profiles_are_cut_down_and_still_forecast(inputs, trace, monkeypatch):
    for module in (layer, regression):
        monkeypatch.setattr(module, "MAX_WIDTH", 6)
    monkeypatch.setattr(signals, "MAX_FIT_TOKENS", 400)
    assert measure(forecast(inputs, 48), "forecast.1").recall > measure(trace, "forecast.1").recall - 0.03


def test_a_trace_with_no_profile_is_refused(inputs, trace):
    with pytest.raises(InputError, match="two profile requests"):
        add_forecasts(replace(trace, profile=np.zeros(48, bool)), Activations(inputs, None, GATES))


def test_left_out_errors_equal_those_of_fitting_again_without_the_group():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 20, 5))
    y = x @ rng.normal(size=(5, 2)) + 0.01 * rng.normal(size=(3, 20, 2))
    x, y = x - x.mean((0, 1)), y - y.mean((0, 1))
    errors = BayesianLinear(list(x), list(y)).solve(list(y))[2]
    rest, weakest_prior = x[1:].reshape(-1, 5), 5 / 16 * np.eye(5)
    weights = np.linalg.solve(rest.T @ rest + weakest_prior, rest.T @ y[1:].reshape(-1, 2))
    np.testing.assert_allclose(errors[0], y[0] - x[0] @ weights, atol=1e-5)


def test_recalled_errors_are_the_gaussian_process_posterior_given_earlier_tokens():
    rng = np.random.default_rng(0)
    keys, errors = rng.normal(size=(6, 3)), rng.normal(size=(6, 2))
    unit, lag = keys / np.linalg.norm(keys, axis=1, keepdims=True), abs(np.arange(6)[:, None] - np.arange(6))
    kernel = np.exp(SHARPNESS * (unit @ unit.T - 1)) + DRIFT * np.exp(-lag / DRIFT_TOKENS) + NOISE * np.eye(6)
    gain = np.linalg.solve(kernel[:4, :4], kernel[4, :4])
    mean, variance = recall_errors(keys, errors)
    np.testing.assert_allclose(mean[4], gain @ errors[:4], atol=1e-5)
    assert variance[4] == pytest.approx(kernel[4, 4] - gain @ kernel[4, :4], abs=1e-5)


def test_the_shipped_granite_forecast_meets_its_targets():
    skill = measure(load_trace(Path(__file__).parents[2] / "traces" / "granite-chat.safetensors"), "forecast.1")
    assert skill.recall >= 0.92
    assert skill.coverage == pytest.approx({0.05: 0.95, 0.1: 0.9, 0.2: 0.8}, abs=0.03)
    assert skill.set_size[0.1] <= 11.2
