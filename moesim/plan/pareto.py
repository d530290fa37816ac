"""The Pareto front, which plans of fleets and of scenarios both draw."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def pareto_front(trials: Iterable[T], costs: Callable[[T], tuple[float, float]]) -> list[T]:
    """Those that no other beats in both costs, from the least of the first."""
    kept: list[T] = []
    for trial in sorted(trials, key=costs):
        if not kept or costs(trial)[1] < costs(kept[-1])[1]:
            kept.append(trial)
    return kept
