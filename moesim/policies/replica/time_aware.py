from functools import cached_property
from math import log2

import numpy as np

from moesim.policies.base import Usage
from moesim.policies.cluster import Placement
from moesim.policies.replica._solver import Solver
from moesim.policies.replica._tables import look_up, nearest_copies, single_copies
from moesim.policies.replica.base import Replica

_PROFILE_TOKENS, _REHEARSED_TOKENS = 8192, 1024


class TimeAware(Replica):
    """Chooses the copies that end the layer soonest: the slowest GPU's experts, plus dispatch and combine.

    It first shares out each expert's tokens by the cost model. While an expert is memory-bound it runs on one copy,
    and chains of moves relieve the slowest GPU; once compute-bound it is split. Tokens then take those shares nearest
    first, and a GPU that a token visits anyway costs nothing. Last, where the choice affects traffic, it lets GPUs run
    over their shares to save link time, and lets each node serve its own tokens, and keeps whichever ends soonest.

    That takes three or four launches in each layer, which can be more than it saves. So for each size of step, to a
    power of two, it rehearses on the profile. Where a fixed table is faster it uses that and launches nothing: either
    one copy of each expert, or `nearest`'s. With no profile, or while a fault slows a GPU or link, it always chooses.

    Like `fewest-experts`, it sees the whole step's routing, and gathering that is not charged. It knows which GPUs
    and links a fault has slowed, but not what an offloading GPU has in its cache.
    """

    name = "time-aware"

    def usage(self) -> Usage:
        """Kernels count the ids, share them out and map them. One more tries the other routings side by side."""
        return Usage(kernels=3 + self._solver.can_save_traffic)

    def start(self) -> None:
        self._placement: Placement | None = None
        self._tables: dict[int, np.ndarray | None] = {}  # for that placement, by the size of a step

    def is_free(self, tokens: int, placement: Placement) -> bool:
        return not self._overrides(TimeAware, "choose") and self._faster_table(tokens, placement) is not None

    def choose(self, ids: np.ndarray, homes: np.ndarray, placement: Placement, layers: np.ndarray) -> np.ndarray:
        if (table := self._faster_table(len(homes), placement)) is not None:
            return look_up(table, ids, homes, layers)
        return self._solver.solve(ids, homes, placement, layers)[0]

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.cluster)

    def _faster_table(self, tokens: int, placement: Placement) -> np.ndarray | None:
        """The table for a step of that many tokens, or None if it should choose."""
        cluster = self.cluster
        if not (cluster.profile and cluster.system.hardware.gpu) or cluster.is_slowed:
            return None
        if placement is not self._placement:
            self._placement, self._tables = placement, {}
        if (size := 2 ** round(log2(tokens))) not in self._tables:
            self._tables[size] = self._rehearse(size, placement)
        return self._tables[size]

    def _rehearse(self, tokens: int, placement: Placement) -> np.ndarray | None:
        system, solver, rng = self.cluster.system, self._solver, np.random.default_rng(0)
        if system.parallel.overlap and 1 < tokens < 2 * system.groups:
            return None  # choosing lets such small halves run side by side, which the solver's times leave out
        known = self.cluster.profile.draw(_PROFILE_TOKENS, rng)
        ids = known[rng.integers(len(known), size=(int(np.clip(_REHEARSED_TOKENS // tokens, 1, 128)), tokens))]
        tables = [single_copies(system, placement, ids, solver.curves(tokens)), nearest_copies(system, placement)]
        seconds = [solver.rehearse(ids, placement, table).mean() for table in tables]
        launches = self.usage().kernels * max(gpu.launch for gpu in system.hardware.each_gpu)
        choosing = solver.rehearse(ids, placement).mean() + launches
        return None if choosing < min(seconds) else tables[np.argmin(seconds)]
