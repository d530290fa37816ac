"""The posterior predictive of later routers' logits, from what is known when one layer's router fires.

1. The prior mean is the later router's own gate, applied to this layer's input with each coordinate rescaled.
2. Bayesian linear regression on the input, logits and gate weights corrects it.
3. A Gaussian process over the request's earlier tokens corrects that, by the errors made on like inputs.
4. The variance is each expert's own, times a factor from the regression's posterior, the input and the recent errors.
5. p_e follows from how many standard deviations the mean lies above the top-k threshold.
6. A temperature, from the request's earlier outcomes, corrects what overconfidence is left.

Each stage is fitted to errors that the regression made on spans that it had left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from moesim.forecast.regression import MAX_WIDTH, BayesianLinear, Link, principal_directions, recall_errors
from moesim.forecast.spans import Span

ROUTING_SCALE = 2.0  # the logits and gate weights are few, so each gets a wider prior than a coordinate of the input
_TINY = 1e-6


@dataclass(frozen=True)
class _Belief:
    """The forecast's mean for some tokens, beside what then happened."""

    mean: np.ndarray  # [n, leads, 2, experts] of each logit, and of whether its expert is chosen
    truth: np.ndarray  # [n, leads, 2, experts]
    novelty: np.ndarray  # [n] the Gaussian process's variance
    variance: np.ndarray  # [n] the regression's: how unlike the profile each input is


class LayerForecast:
    """Forecasts made at one layer, for each of `leads` routers ahead. `scored` marks the tokens that matter."""

    def __init__(self, spans: list[Span], scored: np.ndarray, leads: Sequence[int], pool_variance: bool) -> None:
        self._leads, self._top_k = leads, spans[0].trace.top_k
        inputs = [span.inputs() for span in spans]
        self._centre = np.sum([x.sum(axis=0) for x in inputs], axis=0) / sum(map(len, inputs))
        for x in inputs:
            x -= self._centre
        self._prior = np.concatenate([_rescaled_gate(spans, inputs, lead) for lead in leads], axis=1)
        self._basis = principal_directions(inputs) if len(self._centre) > MAX_WIDTH else None
        features = self._fit_features(spans, inputs)

        truths = [self._truth(span) for span in spans]
        targets = [(y - self._prior_mean(x)).reshape(len(x), -1) for x, y in zip(inputs, truths, strict=True)]
        self._regression = regression = BayesianLinear(features, targets)
        self._weights, self._intercept, flat_errors = regression.solve(targets)
        errors = [error.reshape(y.shape) for error, y in zip(flat_errors, truths, strict=True)]

        recalled = [_recall(x, error) for x, error in zip(inputs, errors, strict=True)]
        guess, error = np.concatenate([mean for mean, _ in recalled])[scored], np.concatenate(errors)[scored]
        self._trust = (guess * error).sum((0, 3), keepdims=True) / ((guess**2).sum((0, 3), keepdims=True) + _TINY)
        beliefs = [
            _Belief(y - error + self._trust * mean, y, novelty, variance)
            for y, error, (mean, novelty), variance in zip(
                truths, errors, recalled, regression.left_out_variances(), strict=True
            )
        ]
        del inputs, targets, flat_errors, errors, recalled, guess, error

        mean = np.concatenate([belief.mean for belief in beliefs])[scored]
        truth = np.concatenate(truths)[scored]
        variance = ((truth - mean)[:, :, 0] ** 2).mean(axis=0) + _TINY  # [leads, experts]
        self._variance = variance.mean(axis=1, keepdims=True) if pool_variance else variance
        factor = self._fit_variance(regression, beliefs, scored, pool_variance)
        self._links = [
            Link.fit(self._evidence(mean, factor, lead), truth[:, lead, 1]) for lead in range(len(self._leads))
        ]

    def __call__(self, span: Span) -> np.ndarray:
        """p_e `[n, leads, experts]`. A row uses the outcomes of earlier rows only."""
        inputs = span.inputs() - self._centre
        features = (self._features(span, inputs) - self._feature_mean) / self._feature_scale
        truth = self._truth(span)
        linear = self._prior_mean(inputs) + (features @ self._weights + self._intercept).reshape(truth.shape)
        recalled, novelty = _recall(inputs, truth - linear)
        belief = _Belief(linear + self._trust * recalled, truth, novelty, self._regression.variance(features))
        predictors = self._error_predictors(belief, features @ self._size_weights + self._size_intercept)
        factor = self._variance_factor(predictors)
        chances = [
            link(self._evidence(belief.mean, factor, lead), truth[:, lead, 1]) for lead, link in enumerate(self._links)
        ]
        return np.stack(chances, 1)

    def _features(self, span: Span, inputs: np.ndarray) -> np.ndarray:
        return np.hstack([inputs if self._basis is None else inputs @ self._basis, span.logits(), span.weights()])

    def _fit_features(self, spans: list[Span], inputs: list[np.ndarray]) -> list[np.ndarray]:
        features = [self._features(span, x) for span, x in zip(spans, inputs, strict=True)]
        joined, experts = np.concatenate(features), spans[0].trace.experts
        self._feature_mean = joined.mean(axis=0)
        # One scale for each kind of feature: a coordinate that hardly varies should not be made to matter.
        kinds = np.split(joined.var(axis=0), [-2 * experts, -experts])
        self._feature_scale = np.concatenate([np.full_like(kind, np.sqrt(kind.mean()) + _TINY) for kind in kinds])
        self._feature_scale[-2 * experts :] /= ROUTING_SCALE
        return [(each - self._feature_mean) / self._feature_scale for each in features]

    def _truth(self, span: Span) -> np.ndarray:
        return np.stack([np.stack([span.logits(lead), span.chosen(lead)], 1) for lead in self._leads], 1)

    def _prior_mean(self, inputs: np.ndarray) -> np.ndarray:
        logits = (inputs @ self._prior).reshape(len(inputs), len(self._leads), -1)
        return np.stack([logits, np.zeros_like(logits)], 2)

    def _fit_variance(
        self, regression: BayesianLinear, beliefs: list[_Belief], scored: np.ndarray, pooled: bool
    ) -> np.ndarray:
        """Regress the log of each token's squared error on the features, then on every predictor of it.

        The features explain only what the posterior's variance leaves. On the profile they could stand in for it, but
        on other traffic they are as stale as the forecast.
        """
        sizes = [np.log(self._error_size(belief)) for belief in beliefs]
        log_variances = [np.log(belief.variance + _TINY)[:, None] for belief in beliefs]
        size, log_variance = np.concatenate(sizes)[scored], np.concatenate(log_variances)[scored]
        slope = np.linalg.lstsq(log_variance - log_variance.mean(), size)[0]
        rests = [each - slope * variance for each, variance in zip(sizes, log_variances, strict=True)]
        self._size_weights, self._size_intercept, errors = regression.solve(rests)
        by_span = [self._error_predictors(*each) for each in zip(beliefs, map(np.subtract, rests, errors), strict=True)]
        predictors = np.concatenate(by_span)[scored]
        slopes = [np.linalg.lstsq(predictors[:, lead], size[:, lead], rcond=1e-3)[0] for lead in range(size.shape[1])]
        self._factor_slopes = np.stack(slopes) * (not pooled)
        return self._variance_factor(predictors)

    def _error_size(self, belief: _Belief) -> np.ndarray:
        """`[n, leads]`: the squared error of a token's logits, in units of the usual one."""
        return ((belief.truth - belief.mean)[:, :, 0] ** 2 / self._variance).mean(axis=2) + 0.05

    def _error_predictors(self, belief: _Belief, expected_size: np.ndarray) -> np.ndarray:
        """`[n, leads, predictors]`."""
        recent = lfilter([0, 0.2], [1, -0.8], np.log(self._error_size(belief)), axis=0)  # of earlier tokens only
        spread = np.log(belief.mean[:, :, 0].var(axis=2) / self._variance.mean(axis=1) + 0.05)
        novelty, variance = np.log([belief.novelty, belief.variance + _TINY])[..., None]
        predictors = np.broadcast_arrays(1.0, expected_size, recent, spread, novelty, variance)
        return np.stack(predictors, 2, dtype=np.float32)

    def _variance_factor(self, predictors: np.ndarray) -> np.ndarray:
        """`[n, leads]`."""
        return np.exp((predictors * self._factor_slopes).sum(axis=2).clip(-4, 4))

    def _evidence(self, mean: np.ndarray, factor: np.ndarray, lead: int) -> np.ndarray:
        """`[n, experts, kinds]` for the link. The arcsinh lets the tails be other than logistic."""
        logits, share = mean[:, lead, 0], mean[:, lead, 1]
        threshold = np.sort(logits, axis=1)[:, ::-1][:, self._top_k - 1 : self._top_k + 1].mean(axis=1, keepdims=True)
        margin = (logits - threshold) / np.sqrt(self._variance[lead] * factor[:, lead, None])
        return np.stack([margin, np.arcsinh(margin), share, np.ones_like(share)], 2)


def _recall(inputs: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = recall_errors(inputs, errors.reshape(len(errors), -1))
    return mean.reshape(errors.shape), variance


def _rescaled_gate(spans: list[Span], inputs: list[np.ndarray], lead: int) -> np.ndarray:
    """`[hidden, experts]`. Each layer's norm has its own gains, which a slope for each coordinate undoes."""
    gate = spans[0].activations.gates[spans[0].target(lead)[0]]
    shape = (spans[0].trace.experts, inputs[0].shape[1])
    if gate is None or gate.shape != shape:  # not a linear router, so the regression starts from nothing
        return np.zeros(shape, np.float32).T
    covariance = sum((x * span.inputs(lead)).sum(axis=0) for span, x in zip(spans, inputs, strict=True))
    slopes = covariance / (sum((x**2).sum(axis=0) for x in inputs) + _TINY)
    gate = np.asarray(gate, np.float32)
    prior = ((gate - gate.mean(axis=0)) * slopes).T
    guess, logits = np.concatenate([x @ prior for x in inputs]), np.concatenate([span.logits(lead) for span in spans])
    return prior * ((guess * logits).sum() / ((guess**2).sum() + _TINY))  # a router may scale its gate's output
