"""Splitting requests into groups that take turns, where their recent tokens show that this would have been quicker."""

from collections import deque

import numpy as np

from moesim.policies.batching._step_times import MARGIN, StepTimes
from moesim.policies.batching.base import Ready
from moesim.policies.view import World
from moesim.trace.coverage import chosen

_FEWEST_TOKENS, MOST_TOKENS = 6, 24  # of a request, to judge it by
MOST_GROUPED = 64  # requests; more than that want every expert in any group
LAYERS = 8  # that are looked at
_SPLITS = 3  # so at most eight groups


class Groups:
    """In a *round*, each group has one turn. No group waits over `patience` steps."""

    def __init__(self, world: World, slots: int, times: StepTimes, patience: int) -> None:
        self._experts, self._times, self._patience = world.experts, times, patience
        self._layers = slice(None, None, -(-world.layers // LAYERS))
        self._share = len(range(world.layers)[self._layers]) / world.layers
        self._slots, self._rates = round(slots * self._share), world.profile.rates[self._layers].ravel()
        self._recent: dict[int, deque[np.ndarray]] = {}  # each request's last tokens
        self._groups: list[list[int]] = []  # that have yet to end their turn in this round
        self._done: set[int] = set()  # the requests that have had theirs
        self._turn = self._turn_ends = 0

    def learn(self, ready: Ready) -> None:
        if len(ready.decoding) <= MOST_GROUPED:
            self._recent = {each: self._recent.get(each) or deque(maxlen=MOST_TOKENS) for each in ready.requests}
            for request, ids in zip(ready.owners.tolist(), ready.ids[:, self._layers], strict=True):
                if request in self._recent:
                    self._recent[request].append(ids)

    def resting(self, decoding: list[int], step: int, waiting_since: dict[int, int]) -> set[int]:
        """The requests whose turn it is not. One that is too new to have a group runs with every group."""
        while self._groups and (step >= self._turn_ends or set(self._groups[0]).isdisjoint(decoding)):
            self._done.update(self._groups.pop(0))
            self._turn_ends = step + self._turn
        if not self._groups:
            self._done, self._groups = set(), self._split(decoding)
            self._groups.sort(key=lambda group: min(waiting_since.get(each, step) for each in group))
            self._turn = self._steps_of_a_turn(len(self._groups))
            self._turn_ends = step + self._turn
        return self._done.union(*self._groups[1:]).intersection(decoding)

    def _steps_of_a_turn(self, groups: int) -> int:
        return self._patience // max(groups - 1, 1)

    def _split(self, decoding: list[int]) -> list[list[int]]:
        """Halve the requests again and again, and keep the groups that would have been quickest."""
        known = np.array([each for each in decoding if len(self._recent.get(each, ())) >= _FEWEST_TOKENS])
        if not (1 < len(known) <= MOST_GROUPED and self._times.known):
            return []
        steps = min(len(self._recent[each]) for each in known)
        ids = np.array([list(self._recent[each])[-steps:] for each in known])
        used = chosen(ids, self._experts).reshape(len(known), steps, -1)
        best = groups = [np.arange(len(known))]
        least, vectors = (1 - MARGIN) * self._seconds(used, groups), used.mean(axis=1, dtype=np.float32)
        for _ in range(_SPLITS):
            groups = [half for group in groups for half in _halves(group, vectors[group])]
            if 1 < len(groups) <= self._patience + 1 and (seconds := self._seconds(used, groups)) < least:
                best, least = groups, seconds
        return [known[group].tolist() for group in best]

    def _seconds(self, used: np.ndarray, groups: list[np.ndarray]) -> float:
        """For a token of every request, by what each has lately `used` `[requests, steps, keys]`.

        The earlier steps fill an ideal cache, with long-run rates to break ties, and the later ones are timed on it.
        """
        times, middle, seconds, caches = self._times, used.shape[1] // 2, 0.0, []
        for group in groups:
            steps = used[group].any(axis=0)
            cached = np.zeros(len(self._rates), bool)
            cached[(-steps[:middle].sum(axis=0) - self._rates).argsort()[: self._slots]] = True
            wanted = steps[middle:].mean(axis=0)
            seconds += times.fixed * self._share + times.run * wanted.sum() + times.miss * wanted[~cached].sum()
            caches.append((cached, wanted > 0))
        reloads = sum((cached & wanted & ~caches[index - 1][0]).sum() for index, (cached, wanted) in enumerate(caches))
        return seconds + times.miss * reloads / self._steps_of_a_turn(len(groups))


def _halves(group: np.ndarray, vectors: np.ndarray) -> list[np.ndarray]:
    """Split along the direction in which they differ most."""
    centred = vectors - vectors.mean(axis=0)
    side = np.linalg.eigh(centred @ centred.T)[1][:, -1] > 0
    return [group[side], group[~side]] if centred.any() and 0 < side.sum() < len(side) else [group]
