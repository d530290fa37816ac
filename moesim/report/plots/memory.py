"""The memory ledger of the fullest GPU, or of that of each pool and stage."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from moesim.report.finding import compared_pair
from moesim.report.layout import named_stages
from moesim.report.plots.canvas import Plot
from moesim.report.plots.stacks import Bars, stacks_by_point
from moesim.report.ranking import Entry, Ranking
from moesim.report.style import PALETTE

_PARTS = {"shared weights": PALETTE[0], "experts": PALETTE[2], "KV cache": PALETTE[4], "staging": PALETTE[3]}
_MOST_ROWS = 20
_ALIKE = 0.01
_LAYOUT = ("hardware", "servers", "budget")


def draw(ranking: Ranking) -> Iterator[Plot]:
    entries, pair, fullest = ranking.ran, compared_pair(ranking), cache(_fullest)
    ledgers = np.unique(
        [each.array("memory_bytes")[gpu] for each in entries for gpu, _ in fullest(each).values()], axis=0
    )
    if np.count_nonzero(ledgers) < 2:  # it has one part, which is the same in every run and pool
        return
    unit, size = ("GB", 1e9) if ledgers.max() >= 1e9 else ("MB", 1e6)

    def bars(entry: Entry) -> Bars:
        return {pool: entry.array("memory_bytes")[gpu] / size for pool, (gpu, _) in fullest(entry).items()}

    def limit(entry: Entry, pool: str) -> float:
        return fullest(entry)[pool][1] / size

    count = len(fullest(pair[0]))
    caption = f"What the fullest GPU{' of each pool or stage' * (count > 1)} held at its peak, besides the runtime."
    caption += " A dark line, if one is in range, is the GPU's memory or `budget.gpu`."
    if len(ranking.labels) > 1 and all(_are_alike(entry, entry.point.baseline) for entry in entries):
        entries = [entry for entry in entries if entry is entry.point.baseline]
        caption += f" The other policies are within {_ALIKE:.0%} of this."
    elif count * len(ranking.labels) > _MOST_ROWS:
        entries = [entry for entry in entries if entry.label in {each.label for each in pair}]
        caption += " It shows only the baseline and the best policy."
    yield stacks_by_point(entries, _PARTS, bars, f"Memory ({unit})", caption, limit)


def _are_alike(entry: Entry, other: Entry) -> bool:
    """Whether they are laid out alike, and each GPU holds about the same in both."""
    if not other.ok or any(entry.scenario.get(key) != other.scenario.get(key) for key in _LAYOUT):
        return False
    own, theirs = entry.array("memory_bytes"), other.array("memory_bytes")
    return bool((abs(own - theirs).sum(axis=1) <= _ALIKE * theirs.sum(axis=1)).all())


def _fullest(entry: Entry) -> dict[str, tuple[int, float]]:
    """For each pool, or stage of one: its fullest GPU, and the bytes that it may hold."""
    totals, found = entry.array("memory_bytes").sum(axis=1), dict[str, tuple[int, float]]()
    for _, pool, gpus, system in named_stages(entry.scenario):
        own = int(totals[gpus].argmax())
        if pool not in found or totals[gpus[own]] > totals[found[pool][0]]:
            room = system.hardware.each_gpu[own].memory if system.hardware.gpu else np.inf
            found[pool] = gpus[own], system.budget.gpu or room
    return found
