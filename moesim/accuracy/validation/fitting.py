"""Fits presets' constants to measured rows, and says how well the fit predicts rows that it did not see.

A time is close to linear in the constants, once each rate is turned into its reciprocal. So each round asks the
simulator for every row's slope along each constant, and the optimiser works on those slopes alone.
"""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from moesim.accuracy.validation.base import Predictor
from moesim.accuracy.validation.comparison import Fit, Validation, fittable
from moesim.errors import InputError
from moesim.scenario.own_presets import KINDS
from moesim.system.spec import Presets

_ROUNDS = 3
_MAX_FOLDS = 20
_NUDGE = 0.02  # of a constant's scale
_NOISE = 0.04  # rows much further off than this count for ever less, since real measurements have outliers
_PULL = 0.15  # moving a constant by its whole scale costs as much as this relative error in one row


class Range(NamedTuple):
    """A field's bounds, and a round guess that is also the scale on which it moves."""

    guess: float
    low: float
    high: float
    unit: str = ""
    is_rate: bool = False  # time goes with its reciprocal

    def linear(self, value: float) -> float:
        return self.guess / value if self.is_rate else value / self.guess

    def written(self, linear: float, digits: int) -> float | str:
        value = self.guess / linear if self.is_rate else linear * self.guess
        rounded = float(f"{value / _UNITS[self.unit]:.{digits}g}") if value > 1e-3 * self.guess else 0.0
        return f"{rounded:.12g} {self.unit}" if self.unit else rounded


_UNITS = {"": 1.0, "us": 1e-6, "GB/s": 1e9}
_SHARE, _SPEED = (0.02, 1.0, "", True), Range(1.0, 0.2, 4.0, is_rate=True)
_RANGES = {
    "launch": Range(4e-6, 2e-6, 1e-3, "us"),  # a benchmark that reruns one layer from L2 cache would suggest less
    "bandwidth_efficiency": Range(0.85, *_SHARE),
    "flops_efficiency": Range(0.6, *_SHARE),
    "fp8_efficiency": Range(0.5, *_SHARE),
    "fp4_efficiency": Range(0.35, *_SHARE),
    "activation_speed": _SPEED,
    "narrow_read": Range(0.7, *_SHARE),
    "narrow_math": Range(0.7, *_SHARE),
    "bandwidth": Range(400e9, 1e8, 1e14, "GB/s", True),
    "peer_share": Range(0.8, *_SHARE),
    "crowding": Range(1.0, 0.0, 3.0),
    "latency": Range(5e-6, 0.0, 1e-2, "us"),
    "hop": Range(1e-6, 0.0, 1e-3, "us"),
    "handshake": Range(20e-6, 0.0, 1e-2, "us"),
    "step": Range(300e-6, 0.0, 1.0, "us"),
    "kernels": Range(1.0, 0.0, 100.0),
    "eager": Range(30e-6, 0.0, 1e-2, "us"),
    "read_speed": _SPEED,
    "math_speed": _SPEED,
    "attention_speed": _SPEED,
    "ring": Range(0.5, 0.0, 10.0),
}


def fit_constants(predictor: type[Predictor], table: pd.DataFrame, presets: Presets, source: str, fresh: bool) -> Fit:
    """A constant that the rows say little about stays near its preset, or with `fresh` near a round guess."""
    table = predictor(presets).predict(table)
    usable = table[fittable(table, predictor.figure, source)]
    problem = _Problem(predictor, usable, presets, fresh)
    if not problem.constants:
        raise InputError(f"{source}: these rows depend on no preset that can be fitted. Name one for their links.")
    values = problem.start
    for done in range(_ROUNDS):
        problem.linearise(values, anew=not (done and predictor.is_slow))
        values = problem.solve(np.ones(len(usable), bool))
    fitted, found = problem.presets_with(values, digits=3), {}
    for kind, name in dict.fromkeys(constant[:2] for constant in problem.constants):
        fields, own = [each.field for each in problem.constants if each[:2] == (kind, name)], fitted[kind][name]
        found[name] = [f"{field} {own[field]}" for field in fields]
        earlier = KINDS[kind].model_validate(name, context=presets).source
        own["source"] = f"Fitted to {source}: {', '.join(fields)}." + (earlier and f" For the rest: {earlier}")
    table = table.assign(before_ms=table["predicted_ms"], held_out_ms=pd.Series(1e3 * problem.held_out(), usable.index))
    return Fit(fitted, found, predictor.unit, Validation.of(predictor(fitted), table))


class _Problem:
    """Values are `[constants]`, each in the linear form of its Range."""

    def __init__(self, predictor: type[Predictor], table: pd.DataFrame, presets: Presets, fresh: bool) -> None:
        self.predictor, self.presets, reader = predictor, presets, predictor(presets)
        self.rows = [reader.parse(cells) for cells in table.to_dict("records")]
        self.measured = table["measured_ms"].to_numpy(float) / 1e3
        used = [reader.constants(row) for row in self.rows]
        self.constants = list(dict.fromkeys(constant for each in used for constant in each))
        self.touches = np.array([[constant in each for each in used] for constant in self.constants])  # [.., rows]
        self.ranges = [_RANGES[constant.field] for constant in self.constants]
        ends = [sorted((each.linear(each.low), each.linear(each.high))) for each in self.ranges]
        self.bounds = np.array(ends).reshape(-1, 2).T
        present = [
            each.linear(getattr(KINDS[kind].model_validate(name, context=presets), field))
            for (kind, name, field), each in zip(self.constants, self.ranges, strict=True)
        ]
        self.start = np.clip(np.ones(len(present)) if fresh else present, *self.bounds)

    def presets_with(self, values: np.ndarray, digits: int = 9) -> dict[str, dict[str, dict[str, Any]]]:
        changed: Any = deepcopy(self.presets)
        for (kind, name, field), limits, value in zip(self.constants, self.ranges, values.tolist(), strict=True):
            changed.setdefault(kind, {}).setdefault(name, {})[field] = limits.written(value, digits)
        return changed

    def seconds(self, values: np.ndarray, which: np.ndarray, roughly: bool = False) -> np.ndarray:
        trial, rows = self.predictor(self.presets_with(values)), (self.rows[row] for row in np.flatnonzero(which))
        return np.array([trial.seconds(trial.stand_in(row) if roughly else row) for row in rows])

    def linearise(self, values: np.ndarray, anew: bool) -> None:
        """Move to those values. Unless it measures its slopes `anew`, it keeps them."""
        everything = np.ones(len(self.rows), bool)
        self.around, self.base = values, self.seconds(values, everything)
        if not anew:
            return
        self.slopes, rough = np.zeros((len(self.rows), len(values))), self.seconds(values, everything, roughly=True)
        for index, touched in enumerate(self.touches):
            nudged = self.seconds(values + _NUDGE * (np.arange(len(values)) == index), touched, roughly=True)
            self.slopes[touched, index] = self.base[touched] * (nudged / rough[touched] - 1) / _NUDGE

    def held_out(self) -> np.ndarray:
        """`[rows]`: seconds, each from a fit without the row's unit. NaN if all rows are one unit."""
        units = pd.Series([tuple(getattr(row, name) for name in self.predictor.held_together) for row in self.rows])
        folds, seconds = units.factorize()[0] % _MAX_FOLDS, np.full(len(self.rows), np.nan)
        for fold in range(folds.max() + 1) if folds.any() else ():
            seconds[folds == fold] = self.seconds(self.solve(folds != fold), folds == fold)
        return seconds

    def solve(self, which: np.ndarray) -> np.ndarray:
        base, slopes, measured = self.base[which], self.slopes[which], self.measured[which]

        def misses(values: np.ndarray) -> np.ndarray:
            predicted = np.maximum(base + slopes @ (values - self.around), 1e-3 * base)
            miss = np.log(predicted / measured)
            softened = miss * np.sqrt(2 / (1 + np.hypot(1, miss / _NOISE)))  # its square is the soft L1 loss
            return np.append(softened, _PULL * (values - self.start))

        return least_squares(misses, self.start, bounds=self.bounds).x
