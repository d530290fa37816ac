"""Every counter of a run, from the end of its warm-up."""

import numpy as np

from moesim.compiled import Floats, Ints, Ints2, Struct
from moesim.system.system import System

CAUSES = ("shared", "router", "offload", "policy", "dispatch", "expert", "comm", "transfer", "sync", "idle")
PER_STAGE = ("fetched_bytes", "expert_tokens", "slot_tokens", "unit_tokens")  # their shapes are a stage's own


class Counters(Struct):
    """Times are seconds, as the mean over the GPUs that work. Each of `CAUSES` is one, and they sum to the run's."""

    start: float
    each_gpu: float  # one over the number of GPUs that work
    shared: float
    router: float
    offload: float
    policy: float
    dispatch: float
    expert: float
    comm: float
    transfer: float
    sync: float
    idle: float
    stalled: float  # the part of `transfer` that layers waited for
    cpu_wait: float  # the part of `expert` that was the CPU's

    accesses: int
    misses: int
    attributed_accesses: int  # those that have been put down to requests
    attributed_misses: int
    cpu_experts: int
    skipped: int
    prefetch_useful: int
    prefetch_late: int
    prefetch_wasted: int  # at their layer's router
    prefetch_evicted: int  # before that
    prefetch_lists: int  # that named anything
    prefetch_named: int
    gate_weight: float  # in tokens × layers, under a lossy policy
    changed_weight: float

    migrated_bytes: int
    reloaded_bytes: int
    kv_moved_bytes: float  # from a prefill server, or from RAM
    cached_tokens: int  # of prompts
    fetched_bytes: Ints  # [gpus]
    cpu_bytes: Ints  # [nodes]
    disk_bytes: Ints  # [nodes]
    exchanged: Floats  # [links] bytes of activations
    moved: Floats  # [links] bytes of weights that took no copy engine's fixed route

    expert_tokens: Ints2  # [layers, experts + 1] under earlier placements; EMPTY takes the last
    slot_tokens: Ints2  # [layers, slots + 1] under the present one
    unit_tokens: Ints  # [units]
    busiest_tokens: int  # of each layer's busiest GPU
    mean_tokens: float  # of each layer's average working GPU

    def __init__(self, system: System) -> None:
        model, self.each_gpu = system.model, 1 / system.gpus
        self.fetched_bytes, self.unit_tokens = np.zeros(system.gpus), np.zeros(system.units)
        self.cpu_bytes, self.disk_bytes = np.zeros((2, system.topology.hosts), np.int64)
        self.exchanged, self.moved = np.zeros((2, len(system.topology.kinds)))
        self.expert_tokens = np.zeros((model.layers, model.experts + 1), np.int64)
        self._slots: np.ndarray | None = None

    def restart(self, now: float) -> None:
        """Forget the warm-up."""
        for name in self._fields.keys() - {"each_gpu"}:
            value = getattr(self, name)
            value.fill(0) if isinstance(value, np.ndarray) else setattr(self, name, 0)
        self.start = now

    def count_by(self, slots: np.ndarray) -> None:
        """From now on, `slot_tokens` are those of this placement's `slots`."""
        self.expert_tokens, self._slots = self.usage(), slots.reshape(len(slots), -1)
        self.slot_tokens = np.zeros((len(slots), slots[0].size + 1), np.int64)

    def usage(self) -> np.ndarray:
        """`[layers, experts + 1]` tokens so far."""
        usage = self.expert_tokens.copy()
        if self._slots is not None:
            np.add.at(usage, (np.arange(len(usage))[:, None], self._slots), self.slot_tokens[:, :-1])
        return usage
