"""The three regressions that a forecast is made of: on the router's input, on the request's past, and onto p_e."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, eigh, solve_triangular
from scipy.signal import lfilter
from scipy.special import expit

MAX_WIDTH = 1024  # wider inputs enter a regression through this many principal directions
PRECISIONS = (1 / 16, 1 / 4, 1, 4, 16)  # of the prior on the weights, for each feature of unit variance
JUDGED_OUTPUTS = 40  # this many are enough to choose among them

# The Gaussian process. These were chosen on Granite; a model's own fit then says how far to trust the result.
SHARPNESS = 3.0  # how fast the kernel falls as two inputs' cosine does
DRIFT, DRIFT_TOKENS = 0.05, 10.0  # a little of each error carries over to the tokens just after it
NOISE = 0.15

# The precision of the prior on the log of a request's temperature, and the share of its evidence that a token passes
# on. These were chosen on Granite too, with prompts of code, mathematics and other languages.
TEMPERATURE_PRECISION, TEMPERATURE_MEMORY = 10.0, 0.98


class BayesianLinear:
    """Linear regression with a Gaussian prior, on centred features in groups of `[n, features]`.

    Tokens of one request are alike, so a fit is judged by leaving out a whole group at a time, in closed form.
    """

    def __init__(self, groups: list[np.ndarray], targets: list[np.ndarray]) -> None:
        """Choose the prior under which left-out groups' `targets` `[n, outputs]` are best predicted."""
        features = np.concatenate(groups)
        spectrum, self._axes = eigh(features.T @ features, driver="evd")
        self._spectrum = np.maximum(spectrum, 0)
        self._groups = [group @ self._axes for group in groups]
        targets = [target[:, :: 1 + target.shape[1] // JUDGED_OUTPUTS] for target in targets]
        spread = np.concatenate(targets).var(axis=0) + 1e-6

        def loss(precision: float) -> float:
            self._set_prior(precision)
            return sum(float((error**2 / spread).sum()) for error in self.solve(targets)[2])

        self._set_prior(min(PRECISIONS, key=loss))

    def solve(self, targets: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The posterior mean weights `[features, outputs]`, the intercept, and each group's error when left out."""
        intercept = np.concatenate(targets).mean(axis=0)
        pairs = [(x, y - intercept) for x, y in zip(self._groups, targets, strict=True)]
        weights = self._variance[:, None] * sum(x.T @ y for x, y in pairs)
        errors = [cho_solve(factor, y - x @ weights) for factor, (x, y) in zip(self._factors, pairs, strict=True)]
        return self._axes @ weights, intercept, errors

    def variance(self, features: np.ndarray) -> np.ndarray:
        """`[n]`: the posterior variance of each prediction, in units of the noise's."""
        return (features @ self._axes) ** 2 @ self._variance

    def left_out_variances(self) -> list[np.ndarray]:
        """The same for each group, under the posterior of the others."""
        inverses = (cho_solve(factor, np.eye(len(factor[0]), dtype=np.float32)) for factor in self._factors)
        return [(np.diag(inverse) - 1).clip(0) for inverse in inverses]

    def _set_prior(self, precision: float) -> None:
        self._variance = 1 / (self._spectrum + precision * len(self._spectrum))  # of the posterior, along each axis
        self._factors = [cho_factor(np.eye(len(x), dtype=x.dtype) - (x * self._variance) @ x.T) for x in self._groups]


def principal_directions(inputs: list[np.ndarray]) -> np.ndarray:
    """`[hidden, at most MAX_WIDTH]`, by one step of power iteration from a random start."""
    width = min(MAX_WIDTH, sum(map(len, inputs)))
    start = np.random.default_rng(0).standard_normal((inputs[0].shape[1], width), np.float32)
    return np.linalg.qr(sum(x.T @ (x @ start) for x in inputs))[0]


def recall_errors(keys: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predict each token's `errors` `[n, outputs]` from those of *earlier* tokens with like `keys` `[n, width]`.

    This is a Gaussian process, whose Cholesky factor gives every one-step-ahead posterior at once. Returns the
    means `[n, outputs]` and the variances `[n]`.
    """
    keys = keys / (np.linalg.norm(keys, axis=1, keepdims=True) + 1e-12)
    position = np.arange(len(keys), dtype=np.float32)
    kernel = np.exp(SHARPNESS * (keys @ keys.T - 1)) + DRIFT * np.exp(-abs(position[:, None] - position) / DRIFT_TOKENS)
    np.fill_diagonal(kernel, 1 + DRIFT + NOISE)
    factor = cholesky(kernel, lower=True, check_finite=False)
    surprises = solve_triangular(factor, errors, lower=True, check_finite=False)
    return np.tril(factor, -1) @ surprises, np.diag(factor) ** 2


@dataclass(frozen=True)
class Link:
    """Logistic regression from evidence `[n, experts, kinds]` to p_e, which sum to the number of experts chosen."""

    slopes: np.ndarray  # [kinds]
    offsets: np.ndarray  # [experts] what the logits do not tell, such as DeepSeek-V3's balancing bias
    total: float

    @classmethod
    def fit(cls, evidence: np.ndarray, outcomes: np.ndarray) -> Self:
        """By Newton's method, with a weak prior that keeps a perfectly predictable layer finite."""
        _, experts, kinds = evidence.shape
        flat = evidence.reshape(-1, kinds)
        slopes, offsets = np.zeros(kinds, np.float32), np.zeros(experts, np.float32)
        for _ in range(10):
            p = expit((flat @ slopes).reshape(-1, experts) + offsets)
            curvature, excess = p * (1 - p), p - outcomes
            hessian = (flat * curvature.reshape(-1, 1)).T @ flat + np.eye(kinds)
            step = np.linalg.solve(hessian, excess.ravel() @ flat + slopes).astype(np.float32)
            slopes -= step
            excess -= curvature * (flat @ step).reshape(-1, experts)
            offsets -= ((excess.sum(axis=0) + 10 * offsets) / (curvature.sum(axis=0) + 10)).clip(-1, 1)
        return cls(slopes, offsets, float(outcomes.sum(axis=1).mean()))

    def __call__(self, evidence: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """p_e for a request's tokens in turn, each tempered by how overconfident the *earlier* ones proved to be.

        The temperature is one Newton step from 1. It keeps p_e calibrated on traffic that the fit never saw.
        """
        log_odds = self._normalised(evidence @ self.slopes + self.offsets)
        p = expit(log_odds)
        curvature = p * (1 - p) + 1e-9
        centred = log_odds - np.average(log_odds, 1, curvature, keepdims=True)
        terms = np.stack([(outcomes - p) * centred, curvature * centred**2]).sum(axis=2)  # [2, n]
        slope, information = lfilter([0, 1], [1, -TEMPERATURE_MEMORY], terms)
        sharpness = np.exp((slope / (information + TEMPERATURE_PRECISION)).clip(-1, 1), dtype=np.float32)
        return expit(self._normalised(log_odds * sharpness[:, None]))

    def _normalised(self, log_odds: np.ndarray) -> np.ndarray:
        """Shifted so that each token's p_e sum to `total`."""
        for _ in range(6):
            p = expit(log_odds)
            excess = p.sum(axis=1, keepdims=True) - self.total
            log_odds = log_odds - (excess / ((p * (1 - p)).sum(axis=1, keepdims=True) + 1e-3)).clip(-1, 1)
        return log_odds
