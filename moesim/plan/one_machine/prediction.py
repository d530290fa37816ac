"""A run's speed and its 80% band, on a usual machine of its kind or on one that was measured.

A machine multiplies each part of a run's time by a factor of its own. The factors' logarithms are normal, and another
backend or model keeps most of them. A measured run tells of the parts that its time was spent in.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moesim.plan.one_machine.flags import Flags
from moesim.plan.one_machine.machine import Machine
from moesim.plan.one_machine.model_file import ModelFile
from moesim.plan.one_machine.speed import Run, Times, seconds, work
from moesim.system.llama_cpp import Measured

# Standard deviations between machines, rounded from those of the measured rows. No row has a prompt on the CPU.
_SPREADS = {"pp": Times(0.25, 0.33, 0.6, 0.3, 0.4), "tg": Times(0.15, 0.26, 0.2, 0.3, 0.3)}
_UNSTATED_RAM = 0.15  # more, in the CPU's part
_SOURCES = np.eye(5) + np.diag([1, 0, 1, 0], -1)  # attention takes its device's factor, as well as its own
_KEPT = 0.85  # of the variance, in another setup
_NOISE = 0.035  # of a single run
_ROUNDS = 5


class Speed(NamedTuple):
    """Tokens a second."""

    rate: float
    low: float
    high: float
    times: Times


def predict(file: ModelFile, machine: Machine, flags: Flags, run: Run) -> Speed:
    runs = [each for each in machine.rig.runs if each.test == run.test] if machine.rig else []
    times, spread = corrected(
        usual_times(file, machine, flags, run), setup_of(file, machine), runs, prior(machine, run)
    )
    bands = machine.backend
    reach = np.exp(spread * (bands.fitted_band if runs else bands.prompt_band if run.prompt else bands.generation_band))
    rate = run.tokens / sum(times)
    return Speed(rate, rate / float(reach), rate * float(reach), times)


def usual_times(file: ModelFile, machine: Machine, flags: Flags, run: Run) -> Times:
    return Times(*map(float, seconds(work(file, machine, flags, run), machine.backend, machine.cpu)))


def setup_of(file: ModelFile, machine: Machine) -> str:
    return f"{machine.backend.name}, {file.model.layers} layers of {file.model.experts} experts"


def prior(machine: Machine, run: Run) -> np.ndarray:
    """`[parts, parts]`: the covariance of the factors' logarithms."""
    spreads = _SPREADS[run.test]
    spreads = spreads._replace(cpu=np.hypot(spreads.cpu, _UNSTATED_RAM * ("ram_peak" in machine.assumed)))
    return _SOURCES @ np.diag(np.square(spreads)) @ _SOURCES.T


def covariance(shares: np.ndarray, setups: Sequence[str], parts: np.ndarray) -> np.ndarray:
    """`[runs, runs]`: of the logarithms of one machine's times, which have these `[runs, parts]` shares."""
    return shares @ parts @ shares.T * _alike(setups) + _NOISE**2 * np.eye(len(shares))


def corrected(usual: Times, setup: str, runs: Sequence[Measured], parts: np.ndarray) -> tuple[Times, float]:
    """The likeliest times given the `runs`, by Gauss-Newton, and the standard deviation of their sum's logarithm."""
    before, setups = np.array([*(each.usual for each in runs), usual]), [*(each.setup for each in runs), setup]
    measured, factors = np.log([each.seconds for each in runs]), np.zeros(before.shape)
    if runs:  # a machine that is far from the usual one is of a kind that the spreads say little about
        totals = before[:-1].sum(axis=1)
        expected = np.diag(covariance(before[:-1] / totals[:, None], setups[:-1], parts))
        parts = parts * max(np.mean((measured - np.log(totals)) ** 2 / expected), 1)
    for _ in range(_ROUNDS if runs else 1):
        times = before * np.exp(factors)
        shares = times / times.sum(axis=1, keepdims=True)
        joint = covariance(shares, setups, parts)
        misses = measured + ((shares * factors).sum(axis=1) - np.log(times.sum(axis=1)))[:-1]
        weights, told = np.linalg.solve(joint[:-1, :-1], np.array([misses, joint[-1, :-1]]).T).T
        factors = _alike(setups)[:, :-1] @ (weights[:, None] * shares[:-1]) @ parts
    return Times(*(before[-1] * np.exp(factors[-1])).tolist()), float(np.sqrt(joint[-1, -1] - told @ joint[-1, :-1]))


def _alike(setups: Sequence[str]) -> np.ndarray:
    names = np.array(setups)
    return np.where(names[:, None] == names, 1, _KEPT)
