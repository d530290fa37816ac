"""The ways to lay a model over one server, and fleets of such servers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil
from typing import Any, Literal, NamedTuple

from moesim.scenario import Scenario
from moesim.system.deployment import Parallel
from moesim.system.support import has_attention_groups, has_deepep, placement_refusal

Role = Literal["prefill", "decode", "both"]
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 72)  # of a server, in GPUs
_WIDEST_GROUP = 8  # under tensor parallelism; twice that is tried where one group would not hold the model
_DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Layout:
    gpus: int
    attention: int
    experts: int
    pipeline: int = 1
    deepep: bool = False
    overlap: bool = False
    redundant: int | None = None  # with None, the experts lie in their own order
    chunk: int = 4096  # tokens in an attention group's step
    drafts: int = 0

    @property
    def groups(self) -> int:
        return self.gpus // self.pipeline // self.attention

    @property
    def units(self) -> int:
        return self.gpus // self.pipeline // self.experts

    def __str__(self) -> str:
        attention = " × ".join(filter(None, [_degree("DP", self.groups), _degree("TP", self.attention)]))
        parts = [
            f"{self.gpus} GPU{'s' * (self.gpus > 1)}",
            f"{self.pipeline} stages" * (self.pipeline > 1),
            attention and f"attention {attention}",
            f"experts {_degree('EP', self.units) or _degree('TP', self.experts)}" * bool(attention),
            "DeepEP" * self.deepep,
            "overlap" * self.overlap,
            "" if self.redundant is None else f"EPLB with {self.redundant} redundant",
        ]
        return ", ".join(filter(None, parts))


def _degree(name: str, size: int) -> str:
    return f"{name}{size}" * (size > 1)


class Pool(NamedTuple):
    role: Role
    count: int  # type: ignore[assignment]
    layout: Layout
    batch: int  # the most requests of an attention group

    def written(self, base: Scenario) -> dict[str, Any]:
        """As an entry of a scenario's `servers`."""
        layout = self.layout
        parallel: dict[str, Any] = {
            key: getattr(layout, key) for key in ("attention", "experts", "pipeline", "overlap")
        }
        if layout.deepep:
            parallel["dispatch"] = Parallel(dispatch="deepep").for_role(self.role).dispatch
            parallel["fp8_dispatch"] = base.model.bits_of_experts < 16
        entry = {"role": self.role, "count": self.count, "gpus": layout.gpus, "parallel": parallel}
        entry |= {"max_batch": self.batch, "max_batch_tokens": layout.chunk}
        placement = {"name": "eplb", "redundant": layout.redundant}
        # Without an all-to-all, every rank has to pick the same replica of an expert.
        policy = {"placement": placement} | ({"replica": "random"} if layout.redundant and not layout.deepep else {})
        return entry if layout.redundant is None else entry | {"policy": policy}


@dataclass(frozen=True)
class Design:
    """A fleet, and the requests that it has in flight. Its last pool decodes."""

    pools: tuple[Pool, ...]
    concurrency: int

    @property
    def gpus(self) -> int:
        return sum(pool.count * pool.layout.gpus for pool in self.pools)

    @property
    def drafts(self) -> int:
        return self.pools[-1].layout.drafts

    def with_concurrency(self, concurrency: int, room: int) -> "Design":
        """With no more places to decode than that many need, nor more than each attention group has `room` for."""
        *others, last = self.pools
        batch = min(ceil(concurrency / (last.count * last.layout.groups)), room)
        return Design((*others, last._replace(batch=batch)), concurrency)

    def __str__(self) -> str:
        pools = [
            f"{pool.count} {'' if pool.role == 'both' else pool.role + ' '}× ({pool.layout})" for pool in self.pools
        ]
        return " + ".join(pools) + f", {self.drafts} draft{'s' * (self.drafts > 1)}" * bool(self.drafts)


def one_server(layout: Layout, role: Role, concurrency: int, batch: int = 0) -> Design:
    return Design((Pool(role, 1, layout, batch or ceil(concurrency / layout.groups)),), concurrency)


def plain_layouts(base: Scenario, gpus: int) -> Iterator[Layout]:
    """Each kind of parallelism on that many GPUs, with no more redundant experts than an even deal needs."""
    hardware, model, engine = base.hardware, base.model, base.engine.name
    near = min(max(hardware.gpus, min(hardware.domain, _WIDEST_GROUP)), _WIDEST_GROUP, gpus)
    if gpus > near and not gpus % near and gpus // near <= min(model.layers, 4):
        yield from dict.fromkeys(Layout(gpus, near, experts, gpus // near) for experts in (1, near))
    widths = {size for size in (1, 2, 4, near) if not gpus % size} if has_attention_groups(engine, model) else set()
    widths |= {gpus} if gpus <= 2 * near else set()
    capable = hardware.nvlink and hardware.gpu[0].fp8_flops and has_deepep(engine, model)
    ranks = gpus in _DEEPEP_RANKS or near < gpus <= hardware.domain
    for attention, experts in product(sorted(widths), sorted({1, gpus})):
        layout = Layout(gpus, attention, experts)
        if experts > 1 and layout.groups > 1 and (gpus > near or attention > 1):
            continue
        if model.experts % layout.units and not placement_refusal(engine, model):
            layout = replace(layout, redundant=-model.experts % layout.units)
        yield layout
        if capable and ranks and layout.groups > 1 and experts == 1:
            yield replace(layout, deepep=True)


def refinements(base: Scenario, layout: Layout, role: Role) -> dict[str, list[Any]]:
    """The other values that some of a layout's fields may take."""
    values: dict[str, list[Any]] = {}
    if role != "decode":
        values["chunk"] = [1024, 2048, 8192, *[16384] * (layout.groups == 1)][role == "prefill" :]
    if layout.units > 1 and not placement_refusal(base.engine.name, base.model):
        extras = [-base.model.experts % layout.units + each * layout.units for each in (0, 1, 2)]
        values["redundant"] = [each for each in extras if each <= base.model.experts]
    return values | ({"overlap": [True]} if layout.deepep else {})
