"""One memory ledger for each GPU: shared weights, experts and KV cache all draw on it."""

from dataclasses import dataclass, replace

import numpy as np

from moesim.errors import Infeasible
from moesim.system.deployment import amount_bytes
from moesim.system.system import System
from moesim.units import format_size


@dataclass(frozen=True)
class Ledger:
    """Bytes. Arrays are `[gpus]`, and infinite where nothing sets a limit."""

    capacity: np.ndarray
    shared: float
    staging: float  # where a rebalance's copies land, or those that are relayed to other GPUs
    placed: np.ndarray  # the experts and replicas that each GPU answers for
    experts: np.ndarray  # the room for them; less than `placed` means offloading
    kv: np.ndarray

    @property
    def offloads(self) -> bool:
        return bool((self.experts < self.placed).any())

    def kv_of_groups(self, system: System) -> np.ndarray:
        """`[groups]`: what each GPU of an attention group has for the KV cache."""
        return self.kv.reshape(system.groups, -1).min(axis=1)

    def taking(self, sizes: np.ndarray, system: System, longest: float) -> "Ledger":
        """With `sizes` `[gpus]` more of experts, after a failure. They take idle memory, and then the KV cache's."""
        experts = self.placed + sizes
        kv = np.minimum(self.kv, self.capacity - self.shared - self.staging - experts)
        budget = np.inf if system.budget.experts is None else amount_bytes(system.budget.experts, system.model)
        if kv.min() < longest or experts.max() > budget:
            raise Infeasible(
                f"After the failure a GPU needs {format_size(sizes.max())} more for the lost experts, and has no room. "
                "Add replicas or memory, raise `budget.experts`, or use `recovery: skip`."
            )
        return replace(self, placed=experts, experts=experts, kv=kv)


def draw_up(system: System, placed: np.ndarray, places: int, longest: float, batch: int, relay: float = 0.0) -> Ledger:
    """Split each GPU's memory, or say why it cannot be done.

    A unit has `places` slots in a layer, the `longest` request needs that much KV cache, and `batch` run together.
    If they offload, each GPU keeps `relay` bytes to pass on its neighbours' copies.
    """
    kv_wanted = longest * -(-batch // system.groups)
    ledger = _split(system, placed, 0.0, longest, kv_wanted)
    if ledger.offloads and relay:
        return _split(system, placed, relay, longest, kv_wanted)
    if ledger.offloads or not system.rebalance or system.units == 1:
        return ledger
    one_layer = places * system.model.expert_bytes.max() / system.parallel.experts
    return _split(system, placed, one_layer, longest, kv_wanted)


def if_resident(system: System, longest: float = 0.0, redundant: int = 0) -> Ledger | None:
    """The ledger with the experts and `redundant` more dealt evenly; or None if the `longest` request cannot fit."""
    places = -(-(system.model.experts + redundant) // system.units)
    placed = np.full(system.gpus, places * (system.model.expert_bytes // system.parallel.experts).sum())
    try:
        ledger = draw_up(system, placed, places, longest, 1)
    except Infeasible:
        return None
    return None if ledger.offloads else ledger


def _split(system: System, placed: np.ndarray, staging: float, kv_least: float, kv_wanted: float) -> Ledger:
    """`kv_least` holds the longest request, and `kv_wanted` a full batch. With no budget for either, experts stay
    resident if they fit beside `kv_least`; if not, the KV cache takes `kv_wanted`, up to half of what is free.
    """
    model, budget = system.model, system.budget
    memory, capacity = _capacity(system)
    shared = model.shared_bytes_each(system.parallel.attention) + _draft_bytes(system)
    free = capacity - shared - staging
    if free.min() < 0:
        raise Infeasible(
            f"The shared weights need {format_size(shared + staging)} on each GPU, which has "
            f"{format_size(capacity.min())} in all. Raise `budget.gpu`, name a larger GPU or lower `model.bits`."
        )
    if budget.kv is not None and budget.kv < kv_least:
        raise Infeasible(f"The longest request needs {format_size(kv_least)} of KV cache. Raise `budget.kv`.")
    kv_floor = kv_least if budget.kv is None else budget.kv
    if budget.experts is not None:
        experts = np.minimum(placed, amount_bytes(budget.experts, model))
    else:
        kv = np.clip(free / 2, kv_least, max(kv_wanted, kv_least)) if budget.kv is None else kv_floor
        experts = np.where(placed + kv_floor <= free, placed, np.maximum(free - kv, 0))
    if (short := experts + kv_floor - free).max() > 0:
        gpu = int(short.argmax())
        raise Infeasible(
            f"{format_size(experts[gpu])} of experts, {format_size(shared + staging)} of shared weights and "
            f"{format_size(kv_floor)} of KV cache do not fit in {format_size(capacity[gpu])}. "
            "Lower `budget.experts` or `model.bits`, or give the GPU more memory."
        )
    largest = model.expert_bytes.max() / system.parallel.experts
    if (experts < placed).any():
        _check_offloading(system, placed, experts)
    if np.all(model.expert_bytes == model.expert_bytes[0]):  # part of a slot is no use to experts
        experts = np.where(experts < placed, experts // largest * largest, experts)
    kv = free - experts if budget.kv is None else np.full(system.gpus, float(budget.kv))
    if system.serving.headroom and budget.kv is budget.gpu is None and (experts == placed).all():
        kv = np.maximum(kv - system.serving.headroom * memory, np.maximum(kv / 4, kv_least))
    return Ledger(capacity, shared, staging, placed, experts, kv)


def _capacity(system: System) -> tuple[np.ndarray, np.ndarray]:
    """`[gpus]`: their memory, and the part of it that weights and the KV cache may use."""
    memory = np.array([float(gpu.memory) for gpu in system.hardware.each_gpu] or [np.inf] * system.gpus)
    if (budget := system.budget.gpu) is None:
        return memory, memory - system.costs.reserve
    if budget > memory.min():
        raise Infeasible(
            f"budget.gpu is {format_size(budget)}, but the GPU has {format_size(memory.min())}. "
            "Lower the budget or name a larger GPU."
        )
    return memory, np.minimum(memory - system.costs.reserve, budget)


def _draft_bytes(system: System) -> float:
    """One more layer like the last, which stays resident."""
    if not (system.speculation and system.is_last_stage and system.hardware.gpu):
        return 0.0
    model, split = system.model, system.parallel.attention
    shared = sum(each.bytes / min(split, each.parts) for each in model.stack[-1].weights)
    return shared + float(model.expert_bytes[-1]) * model.experts / system.gpus


def host_room(system: System) -> float:
    """Bytes of experts that a node's RAM may hold."""
    if system.budget.host is not None:
        return amount_bytes(system.budget.host, system.model)
    host = system.hardware.host
    return np.inf if host is None or host.memory is None else host.memory


def _check_offloading(system: System, placed: np.ndarray, experts: np.ndarray) -> None:
    gpu = int((placed - experts).argmax())
    cause = f"The experts do not fit: GPU {gpu} has {format_size(experts[gpu])} for {format_size(placed[gpu])} of them"
    in_node = np.bincount(system.topology.host, placed).max()
    if min(in_node, system.model.routed_bytes) > host_room(system) and not system.hardware.disk:
        raise Infeasible(
            f"{cause}, and the host's {format_size(host_room(system))} cannot hold them either. "
            "Add `hardware.disk`, more GPUs or more host memory, or lower `model.bits`."
        )
