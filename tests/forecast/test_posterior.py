from dataclasses import replace

import numpy as np
import pytest

from moesim.forecast import Activations, Posterior, log_variances, posterior, regression
from moesim.trace import Trace, load_trace, save_trace

RNG = np.random.default_rng(0)
SPREAD = np.array([3, 3, 3, 1, 1, 0.1, 0.1, 0.1], np.float32)


def familiar(count):
    return (RNG.normal(size=(count, 8)) * SPREAD).astype(np.float32)


def test_the_variance_is_that_of_bayesian_linear_regression_and_leaves_out_what_it_has_seen():
    inputs = familiar(60)
    fitted, x = Posterior.fit(inputs), inputs - inputs.mean(axis=0)
    prior = posterior.PRIOR_TOKENS * x.var(axis=0).sum() * np.eye(8)
    for seen, rest in ((False, x), (True, x[10:])):
        expected = 1 / 60 + np.diag(x[:10] @ np.linalg.solve(rest.T @ rest + prior, x[:10].T))
        np.testing.assert_allclose(fitted.variance(inputs[:10], seen), expected, rtol=1e-3)


@pytest.mark.parametrize("width", [8, 5], ids=["whole", "cut to principal directions"])
def test_inputs_of_the_usual_size_in_unusual_directions_have_more_variance(monkeypatch, width):
    for module in (posterior, regression):
        monkeypatch.setattr(module, "MAX_WIDTH", width)
    fitted, usual = Posterior.fit(familiar(500)), familiar(100)
    assert np.median(fitted.variance(usual[:, ::-1])) > 50 * np.median(fitted.variance(usual))


def test_only_unfamiliar_requests_stand_out_from_the_profile_and_a_file_keeps_that(tmp_path):
    inputs = np.concatenate([familiar(15 * 20), familiar(20)[:, ::-1]])[None]
    trace = Trace.from_requests([np.zeros((20, 1, 1), int)] * 16, 2, profile=np.arange(16) < 8)
    assert log_variances(replace(trace, profile=np.arange(16) < 1), Activations(inputs, None, None)) is None
    trace = replace(trace, log_variance=log_variances(trace, Activations(inputs, None, None)))
    save_trace(trace, tmp_path / "trace")
    variance = load_trace(tmp_path / "trace").request_variance
    np.testing.assert_allclose(variance, trace.log_variance.reshape(16, 20).mean(axis=1), atol=1e-3)
    assert variance[:8].mean() == pytest.approx(variance[8:15].mean(), abs=0.2)
    assert variance[15] > variance[:15].max() + 3
