"""Everything that is simulated, put together and checked against itself."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from moesim.errors import Infeasible, InputError
from moesim.system.cost_table import CostTable
from moesim.system.costs import Costs, Engine, no_costs
from moesim.system.deployment import Budget, Fault, Kv, Parallel, Pool, Rebalance, Speculation
from moesim.system.hardware import Hardware
from moesim.system.model import Model
from moesim.system.roofline import Roofline
from moesim.system.topology import NO_LINK, Topology

_FP8_DISPATCH = (1 + 4 / 128) / 2  # of 16-bit values: one byte each, and a 32-bit scale for each 128


def serving(engine: Engine, hardware: Hardware, given: Costs | None) -> Engine:
    """The engine whose defaults, scheduling and front end a run has: a bare one, if the compute times are given."""
    is_timed = hardware.gpu and not (given and given.shared is not None and given.expert is not None)
    return engine if is_timed else Engine()


@dataclass(frozen=True)
class System:
    """A *unit* is the GPUs that one expert is sliced across; without slicing it is one GPU."""

    model: Model
    hardware: Hardware
    given: Costs | None = None
    engine: Engine = field(default_factory=Engine)
    parallel: Parallel = field(default_factory=Parallel)
    budget: Budget = field(default_factory=Budget)
    rebalance: Rebalance | None = None
    faults: tuple[Fault, ...] = ()
    pools: tuple[Pool, ...] = ()  # with none, one server has all the GPUs
    speculation: Speculation | None = None
    kv: Kv = field(default_factory=Kv)
    links: Topology | None = None  # if these GPUs are part of a larger machine
    role: str = "both"  # of the server that they are
    is_last_stage: bool = True  # of that server. Every stage verifies drafts, and the last makes them

    def __post_init__(self) -> None:
        stages = self.parallel.pipeline
        for key, parts in () if self.pools else (("pipeline", 1), ("attention", stages), ("experts", stages)):
            if self.gpus // parts % (size := getattr(self.parallel, key)):
                of = f"{self.gpus // parts} GPUs{' of a stage' * (parts > 1)}"
                raise Infeasible(f"parallel.{key} is {size}, which does not divide the {of}.")
        if self.hardware.unified and self.budget.host is not None:
            raise InputError("A `unified` machine has one memory. Set `budget.experts`, not `budget.host`.")
        for fault in () if self.links else self.faults:  # they number the whole machine's GPUs
            if fault.gpu >= self.gpus:
                raise InputError(f"A fault names GPU {fault.gpu}, but the GPUs are 0 to {self.gpus - 1}.")
            if fault.link and self.fault_link(fault) == NO_LINK:
                raise InputError(f"A fault names the link '{fault.link}', which this hardware does not use.")

    @property
    def gpus(self) -> int:
        return self.hardware.count

    @property
    def units(self) -> int:
        return self.gpus // self.parallel.experts

    @property
    def groups(self) -> int:
        """Attention groups. Each request lives in one."""
        return self.gpus // self.parallel.attention

    @property
    def drafts(self) -> int:
        """The tokens that a decode step verifies beside each request's own."""
        return self.speculation.drafts if self.speculation else 0

    @property
    def accepted(self) -> float:
        """The mean tokens that a decode step yields for each request."""
        return self.speculation.accepted if self.speculation else 1

    @property
    def has_all_to_all(self) -> bool:
        """Whether an engine would need a library such as DeepEP, which sends tokens only to their whole experts."""
        return self.groups > 1 and self.parallel.experts == 1 and self.parallel.dispatch != "all-gather"

    @property
    def repeats(self) -> float:
        """The real layers that each of its own stands for. Only a shortened system, for planning, has more."""
        return 1.0

    @cached_property
    def serving(self) -> Engine:
        return serving(self.engine, self.hardware, self.given)

    @property
    def dispatch_bytes(self) -> float:
        """A token on its way to an expert."""
        return self.model.expert_activation_bytes * (_FP8_DISPATCH if self.parallel.fp8_dispatch else 1)

    @cached_property
    def reduces(self) -> float:
        """The all-reduces before each router, on average: one for each mixer and dense block. One more follows it."""
        kinds = [part.kind for layer in self.model.stack for part in (layer.mixer, layer.feed_forward)]
        return (len(kinds) - kinds.count("none")) / self.model.layers - 1

    def front_end(self, prompts: np.ndarray | float, step: float) -> np.ndarray | float:
        """What the clients of such prompts wait besides, if a decode step takes that long. It holds no GPU up."""
        engine, is_split = self.serving, any(pool.role == "prefill" for pool in self.pools)
        return engine.front + engine.tokenise * prompts + engine.lag * step + engine.handoff * is_split

    def kv_bytes(self, tokens: np.ndarray | float) -> np.ndarray:
        """The KV cache and state of requests of these lengths, on each GPU of their attention group."""
        return self.model.held_bytes(tokens, self.parallel.attention)

    @cached_property
    def topology(self) -> Topology:
        return self.links or Topology(self.hardware)

    @cached_property
    def costs(self) -> CostTable:
        if self.hardware.gpu:
            engine = self.engine.model_copy(update={"tuned": self.serving.tuned})
            table = Roofline(self.model, self.hardware, self.parallel, engine, self.drafts).table()
        elif self.given:
            table = no_costs(self.model.layers, self.gpus)
        else:
            raise InputError("Nothing says how long compute takes. Name `hardware.gpu`, or give `costs`.")
        return self.given.over(table) if self.given else table

    def fault_link(self, fault: Fault) -> int:
        return int(getattr(self.topology, str(fault.link).removeprefix("pcie_"))[fault.gpu])
