import numpy as np

from moesim.policies.history import History
from moesim.policies.placement._local_search import Prices, improve
from moesim.policies.placement._replicating import Replicating
from moesim.policies.placement.base import EMPTY, Placement
from moesim.policies.placement.eplb import Eplb, even_out
from moesim.policies.replica._solver import Solver
from moesim.system.spec import Count
from moesim.trace.coverage import chosen
from moesim.trace.statistics import loads

_TOKENS = 8192  # of the history
_LINK_TOKENS = 2048
_TRIALS = 8192  # swaps, at most, in a layer
_WORTH_MOVING = 0.98  # a rebalance leaves a layer alone unless it can cut its time to this share


class TimeAware(Replicating):
    """Places and replicates experts to shorten the slowest GPU's time, not to even out tokens.

    It draws batches of the expected size, or of `batch` tokens, from the profile, and prices each expert with the
    cost model: by how often it is read while memory-bound, and by its tokens while compute-bound. Swaps then part the
    experts that run in the same steps, join those that share tokens where links matter, and give slow GPUs less. An
    expert's copies go to different GPUs, nodes and kinds of GPU. Each layer keeps the fastest of a few such layouts
    and `eplb`'s, timed on fresh batches under `replica: time-aware`, which it is meant to be used with.

    `redundant` is the number of extra slots in each layer, over all GPUs. Each GPU gets the slots that `eplb` gives it.
    """

    name = "time-aware"

    batch: Count | None = None

    def start(self) -> None:
        self._batch = min(self.batch or self.cluster.tokens, _TOKENS)
        self._solver, self._eplb = Solver(self.cluster), Eplb(redundant=self.redundant)
        self._eplb.cluster = self.cluster
        self._present: np.ndarray | None = None

    def place(self, history: History) -> np.ndarray:
        system = self.cluster.system
        published = self._eplb.place(history)
        if system.units == 1:
            return published
        tokens = history.draw(_TOKENS, self.cluster.rng)
        ours = np.stack(
            [self._layouts(tokens[:, layer], layer, slots) for layer, slots in enumerate(published)], axis=1
        )
        layouts = np.array([*ours, published, *([] if self._present is None else [self._present])])
        ids = tokens[self._batches(len(tokens), 4096, least=2)]
        placements = (Placement(slots, system.model.experts) for slots in layouts)
        seconds = np.array([self._solver.rehearse(ids, each) for each in placements])
        seconds[len(ours) + 1 :] *= _WORTH_MOVING
        self._present = layouts[seconds.argmin(axis=0), np.arange(system.model.layers)]
        return self._present

    def _layouts(self, ids: np.ndarray, layer: int, published: np.ndarray) -> np.ndarray:
        """`[n, units, places]`: with replicas for the experts of most time, for all in turn, and as `eplb` has them."""
        seconds, kind = self._expert_seconds(ids, layer)
        by_time = seconds.mean(axis=(0, 2))
        in_turn = by_time + 2 * by_time.max()  # no expert is twice another, so none gets two copies ahead
        layouts = even_out(np.array([by_time, in_turn] if self.redundant else [by_time]), self.room())
        if self.redundant or self.cluster.system.model.groups > 1:
            layouts = np.append(layouts, published[None], axis=0)
        for slots in layouts:
            self._improve(slots, ids, seconds, kind)
        return layouts

    def _batches(self, among: int, tokens: int, least: int) -> np.ndarray:
        """`[batches, batch]` of indices, about `tokens` in all."""
        return self.cluster.rng.integers(among, size=(int(np.clip(tokens // self._batch, least, 1024)), self._batch))

    def _expert_seconds(self, ids: np.ndarray, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """Each expert's time in some batches, `[kinds, experts, batches]`, and each unit's kind."""
        curves, batches = self._solver.curves(self._batch), ids[self._batches(len(ids), 32_768, least=16)]
        counts = loads(batches.swapaxes(0, 1), self.cluster.system.model.experts)  # batches stand for layers
        kinds, kind = np.unique(curves.kind[layer], return_inverse=True)
        return curves.seconds[kinds][:, counts.T], kind

    def _improve(self, slots: np.ndarray, ids: np.ndarray, seconds: np.ndarray, kind: np.ndarray) -> None:
        """Rearrange one layer's `slots` `[units, places]`."""
        system, rng = self.cluster.system, self.cluster.rng
        filled = slots != EMPTY
        experts, units = slots[filled], filled.nonzero()[0]
        copies = np.bincount(experts)
        node = system.topology.node[:: system.parallel.experts]
        crosses, port, crossing = self._crossings(ids[:: -(-len(ids) // _LINK_TOKENS)], copies, node)
        scale = seconds.mean(axis=(0, 2)).sum() / system.units + crossing * crosses.sum() / (port.max() + 1) or 1.0
        compute = np.ascontiguousarray(seconds / copies[:, None] / scale, np.float32)
        most = system.model.top_k if system.parallel.dispatch == "per-expert" else 1
        zones = np.array([np.arange(system.units), kind, node])
        trials = rng.integers(len(experts), size=(min(4 * len(experts) ** 2, _TRIALS), 2))
        improve(experts, units, Prices(compute, kind, crosses, port, crossing / scale, most), zones, trials)
        slots[filled] = experts

    def _crossings(self, ids: np.ndarray, copies: np.ndarray, node: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Which tokens cross the slowest links to a copy of each expert; each unit's port; and a crossing's seconds.

        A token crosses unless a copy is on its own side, and the copies share those that do.
        """
        system, rng = self.cluster.system, self.cluster.rng
        nodes = system.hardware.nodes
        sides = nodes if nodes > 1 else system.groups
        uses, count = chosen(ids, len(copies)).T.copy(), copies[:, None]
        crosses = uses & (rng.random(len(ids)) * sides >= count) & (rng.random(len(ids)) * count < 1)
        seconds = system.dispatch_bytes + system.model.expert_activation_bytes
        seconds *= system.topology.seconds_per_byte.max() * (system.parallel.dispatch != "all-gather")
        seconds *= self._batch / len(ids)
        if nodes > 1 and system.parallel.dispatch == "hierarchical":
            return crosses.astype(np.int8), node.copy(), seconds / system.hardware.gpus
        return crosses.astype(np.int8), np.arange(system.units), seconds
