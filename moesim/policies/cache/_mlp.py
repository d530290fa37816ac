"""A small feed-forward network for each layer, all trained at once by Adam."""

from itertools import pairwise

import numpy as np

_BATCH, _RATE, _DECAY = 64, 0.01, 1e-3


def train(inputs: np.ndarray, targets: np.ndarray, hidden: int, steps: int) -> list[np.ndarray]:
    """Least squares from `[layers, tokens, inputs]` to `[layers, tokens, outputs]`, with two hidden layers of ReLUs.

    Returns three matrices `[layers, inputs + 1, outputs]`, whose last rows are biases.
    """
    rng, widths = np.random.default_rng(0), (inputs.shape[2], hidden, hidden, targets.shape[2])
    weights = [rng.standard_normal((len(inputs), n + 1, m), np.float32) * n**-0.5 for n, m in pairwise(widths)]
    weights[-1][:, :-1], weights[-1][:, -1] = 0, targets.mean(axis=1)
    means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))
    for step in range(steps):
        batch = rng.integers(inputs.shape[1], size=_BATCH)
        rate = _RATE * (1 - step / steps) * (1 - 0.99 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
        slopes = _slopes(weights, inputs[:, batch], targets[:, batch])
        for weight, slope, mean, square in zip(weights, slopes, means, squares, strict=True):
            slope[:, :-1] += _DECAY * weight[:, :-1]
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope * slope - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-8)
    return weights


def _slopes(weights: list[np.ndarray], inputs: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    signals = [inputs]
    for weight in weights:
        output = signals[-1] @ weight[:, :-1] + weight[:, -1:]
        signals.append(np.maximum(output, 0))
    error, slopes = (output - targets) / _BATCH, []
    for weight, signal in zip(weights[::-1], signals[-2::-1], strict=True):
        slopes.append(np.concatenate([signal.swapaxes(1, 2) @ error, error.sum(axis=1, keepdims=True)], axis=1))
        if signal is not inputs:
            error = error @ weight[:, :-1].swapaxes(1, 2) * (signal > 0)
    return slopes[::-1]
