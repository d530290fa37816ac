"""A posterior over a router's weights that knows which inputs it has not seen.

The Laplace posterior of a linear map has, in Kronecker form, the covariance G⁻¹ ⊗ (HᵀH + λI)⁻¹, for the inputs H that
it was fitted on (Ritter et al., 2018). A logit's variance at the input h is then hᵀ(HᵀH + λI)⁻¹h, times a constant of
the expert's own, which says nothing about h and is left out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from moesim.forecast.regression import MAX_WIDTH, principal_directions
from moesim.forecast.spans import MAX_FIT_TOKENS, WINDOW, Activations
from moesim.trace import Trace

PRIOR_TOKENS = 0.02  # the prior is worth this many tokens for each coordinate of the input
_TINY = 1e-12


@dataclass(frozen=True)
class Posterior:
    """Past `MAX_WIDTH`, an input's principal directions get a covariance, and all the others one variance."""

    centre: np.ndarray  # [hidden]
    basis: np.ndarray  # [hidden, width] the principal directions; none if the input is taken whole
    whitening: np.ndarray  # [width, width]
    scalars: np.ndarray  # [2] the variance of the bias, and of a weight outside the basis

    @classmethod
    def fit(cls, inputs: np.ndarray) -> Self:
        """From `[n, hidden]`."""
        (count, hidden), centre = inputs.shape, inputs.mean(axis=0)
        inputs = inputs - centre
        basis = principal_directions([inputs]) if hidden > MAX_WIDTH else np.zeros((hidden, 0), np.float32)
        inside, outside = _split(inputs, basis)
        prior = PRIOR_TOKENS * float(np.square(inputs).sum()) / count + _TINY
        factor = cholesky(inside.T @ inside + prior * np.eye(inside.shape[1]))
        whitening = solve_triangular(factor, np.eye(len(factor))).astype(np.float32)
        elsewhere = 1 / (prior + outside.sum() / (hidden - basis.shape[1]))
        return cls(centre, basis, whitening, np.array([1 / count, elsewhere], np.float32))

    def variance(self, inputs: np.ndarray, seen: bool = False) -> np.ndarray:
        """`[n]`. If the fit has `seen` these inputs, it is their variance had they all been left out."""
        inside, outside = _split(inputs - self.centre, self.basis)
        whitened, (floor, elsewhere) = inside @ self.whitening, self.scalars
        if not seen:
            return floor + np.square(whitened).sum(axis=1) + elsewhere * outside
        rest = np.eye(len(inputs)) - whitened @ whitened.T
        return floor + (np.diag(np.linalg.inv(rest)) - 1).clip(0) + elsewhere * outside


def log_variances(
    trace: Trace,
    activations: Activations,
    posteriors: Iterable[Posterior] | None = None,
    track: Callable[[range], Iterable[int]] = iter,
) -> np.ndarray | None:
    """`[tokens]`: the mean over the layers, under `posteriors` or else those of the trace's profile.

    A profile request is left out of its own posterior, so one alone is too few, and gives None.
    """
    ends = zip(trace.bounds[:-1].tolist(), trace.bounds[1:].tolist(), strict=True)
    windows = [slice(start, min(start + WINDOW, end)) for first, end in ends for start in range(first, end, WINDOW)]

    def read(layer: int, window: slice) -> np.ndarray:
        return np.asarray(activations.inputs[layer][window], np.float32)

    fitted: list[slice] = []
    if posteriors is None:
        if trace.profile.sum() < 2:
            return None
        fitted = _sample_of_profile(trace, windows)
        posteriors = (
            Posterior.fit(np.concatenate([read(layer, window) for window in fitted])) for layer in range(trace.layers)
        )
    seen, total = {window.start for window in fitted}, np.zeros(trace.tokens, np.float32)
    for layer, posterior in zip(track(range(trace.layers)), posteriors, strict=True):
        for window in windows:
            total[window] += np.log(posterior.variance(read(layer, window), window.start in seen))
    return total / trace.layers


def _sample_of_profile(trace: Trace, windows: list[slice]) -> list[slice]:
    profiled = trace.tokens_of(trace.profile)
    order = [index for index in np.random.default_rng(0).permutation(len(windows)) if profiled[windows[index].start]]
    tokens = np.cumsum([windows[index].stop - windows[index].start for index in order])
    return [windows[index] for index in sorted(order[: (tokens <= MAX_FIT_TOKENS).sum()])]


def _split(inputs: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates in the basis `[n, width]`, and the squared length of what is left `[n]`."""
    if not basis.size:
        return inputs, np.zeros(len(inputs), np.float32)
    inside = inputs @ basis
    return inside, (np.square(inputs).sum(axis=1) - np.square(inside).sum(axis=1)).clip(0)
