"""Cuts a system into servers, and each server into stages. A stage is a system of its own: some layers on some GPUs."""

from dataclasses import dataclass, replace
from itertools import pairwise

from moesim.errors import Infeasible, InputError
from moesim.system.deployment import Budget, Pool, Workload, amount_bytes
from moesim.system.model import Model
from moesim.system.system import System

_UNSCHEDULED = {"step": 0.0, "request": 0.0}  # only the first stage schedules a step
_SAME_IN_EACH_STAGE = (
    *("name", "family", "experts", "top_k", "groups", "top_groups", "hidden", "integer_weights"),
    *("expert_params", "expert_matrices", "expert_hidden", "bits", "expert_bits", "embedding_bits", "head_bits"),
)


@dataclass(frozen=True)
class StageSite:
    """One stage's GPUs and MoE layers, as the whole system numbers them."""

    system: System
    gpus: range
    layers: range
    whole: System
    before: range = range(0)  # the GPUs of the stage that hands it each step


@dataclass(frozen=True)
class Site:
    """One server's place in the system."""

    pool: Pool
    pool_number: int
    stages: list[StageSite]

    def workload(self, whole: Workload) -> Workload:
        """With its own limits on a batch."""
        limits = {key: getattr(self.pool, key) for key in ("max_batch", "max_batch_tokens")}
        return whole.model_copy(update={key: limit for key, limit in limits.items() if limit})

    def places(self, whole: Workload) -> int:
        """For requests that run together."""
        return self.workload(whole).max_batch * self.stages[0].system.groups


def sites_of(system: System) -> list[Site]:
    """The servers take the GPUs in order."""
    pools = system.pools or (Pool(parallel=system.parallel, budget=system.budget),)
    roles = {pool.role for pool in pools}
    if roles not in ({"both"}, {"prefill", "decode"}):
        raise InputError(
            "servers: Give both `prefill` and `decode` servers, or only servers that do `both`. "
            "For decode alone, set `workload.prefilled`."
        )
    sites, first = [], 0
    for number, (pool, size) in enumerate(zip(pools, _sizes(pools, system.gpus), strict=True)):
        for _ in range(pool.count):
            sites.append(Site(pool, number, _stages(system, pool, range(first, first + size))))
            first += size
    return sites


def _sizes(pools: tuple[Pool, ...], gpus: int) -> list[int]:
    """The GPUs of each pool's servers."""
    left = gpus - sum(pool.count * (pool.gpus or 0) for pool in pools)
    unnamed = sum(pool.count for pool in pools if not pool.gpus)
    if left < unnamed:
        raise Infeasible(
            f"The servers need {gpus - left + unnamed:,} GPUs, and the hardware has {gpus}. Raise `hardware.nodes`."
        )
    if unnamed and left % unnamed:
        raise Infeasible(f"{unnamed} servers cannot share {left} GPUs equally. Give their `gpus`.")
    return [pool.gpus or left // unnamed for pool in pools]


def _stages(whole: System, pool: Pool, gpus: range) -> list[StageSite]:
    def on(gpus: range, **changes: object) -> System:
        links = whole.topology.part(gpus)
        own = {"parallel": pool.parallel, "budget": pool.budget, "role": pool.role, "pools": ()} | changes
        return replace(whole, hardware=links.hardware, links=links, **own)  # type: ignore[arg-type]

    server, count, layers = on(gpus), pool.parallel.pipeline, whole.model.layers
    if count == 1:
        return [StageSite(server, gpus, range(layers), whole)]
    if count > layers:
        raise Infeasible(f"parallel.pipeline is {count}, but the model has only {layers} MoE layers.")
    stages, size = list[StageSite](), len(gpus) // count
    for index, ends in enumerate(pairwise(layers * stage // count for stage in range(count + 1))):
        own, span = gpus[index * size : (index + 1) * size], range(*ends)
        system = on(
            own,
            model=_layers_of(whole.model, span),
            parallel=pool.parallel.model_copy(update={"pipeline": 1}),
            budget=_in_bytes(pool.budget, whole.model),
            engine=whole.engine.model_copy(update=_UNSCHEDULED if index else {}),
            is_last_stage=index == count - 1,
        )
        stages.append(StageSite(system, own, span, whole, stages[-1].gpus if stages else range(0)))
    return stages


def _in_bytes(budget: Budget, model: Model) -> Budget:
    """A share is of the whole model's experts, and a stage's own model has only some."""
    amounts = {key: amount for key in ("experts", "host") if (amount := getattr(budget, key)) is not None}
    return budget.model_copy(update={key: f"{amount_bytes(amount, model)} B" for key, amount in amounts.items()})


def _layers_of(model: Model, layers: range) -> Model:
    """Each MoE layer takes the others before it. The first takes the embedding, and the last all that follows it."""
    ends, last = [0, *(index + 1 for index in model.moe_layer_ids[:-1]), len(model.stack)], layers.stop == model.layers
    stack = model.stack[ends[layers.start] : ends[layers.stop]]
    names = {layer: f"kind{number}" for number, layer in enumerate(dict.fromkeys(stack))}
    return Model(
        **{field: getattr(model, field) for field in _SAME_IN_EACH_STAGE},
        layers=len(layers),
        kinds={name: layer for layer, name in names.items()},
        order=" ".join(names[layer] for layer in stack),
        expert_size=[f"{size} B" for size in model.expert_bytes[layers.start : layers.stop]],
        activation_size=None if model.activation_size is None else f"{model.activation_size} B",
        embedding_params=model.embedding_params * (layers.start == 0),
        head_params=model.head_params * last,
        rest=model.rest * last,
    )
