"""The layouts that vLLM and SGLang refuse as they start, each with its mend.

The rules are those of vLLM 0.36 (`config/model.py`, `config/vllm.py`, `fused_moe/layer.py`) and of SGLang 1.0.1
(`arg_groups/`, `fused_moe_triton/layer.py`, `disaggregation/common/conn.py`), and of both engines' model files.
"""

from collections.abc import Callable, Iterator, Sequence

from moesim.system.model import Model
from moesim.system.servers import Site, sites_of
from moesim.system.system import System

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


def obstacles(system: System, redundant: Sequence[int | None], engine: str = "") -> list[str]:
    """A sentence for each reason why `engine`, by default the system's, would not start.

    Each pool has that many `redundant` experts; or None, if the engine lays its experts out itself.
    """
    if (engine := engine or system.engine.name) not in ENGINES:
        return []
    own, sites = _vllm if engine == "vllm" else _sglang, {each.pool_number: each for each in sites_of(system)}
    return [
        f"{ENGINES[engine]} would not start {f'`servers.{number}`' if system.pools else 'this'}: {cause}"
        for number, site in sites.items()
        for cause in (*_slices(system.model, site), *own(system, site, redundant[number]))
    ]


def _slices(model: Model, site: Site) -> Iterator[str]:
    parallel, gpus = site.pool.parallel, site.stages[0].system.gpus
    if heads := _uncut_heads(model, parallel.attention):
        sizes = _sizes(gpus, lambda size: not _uncut_heads(model, size))
        yield (
            f"{heads} cannot be sliced over {parallel.attention} GPUs. "
            f"Choose another group size: set `parallel.attention` to {sizes}, or change the number of GPUs."
        )
    width = model.expert_params / model.expert_matrices / (model.expert_hidden or model.hidden or float("inf"))
    if width % parallel.experts and width.is_integer():
        sizes = _sizes(gpus, lambda size: not width % size)
        yield (
            f"an expert's width of {width:,.0f} cannot be sliced over {parallel.experts} GPUs. "
            f"Set `parallel.experts` to {sizes}."
        )


def _uncut_heads(model: Model, size: int) -> str:
    """The heads that a group of that many GPUs cannot share. KV heads are copied, if they divide the GPUs."""
    if model.heads % size:
        return f"{model.heads} attention heads"
    for mixer in (layer.mixer for layer in model.stack):
        if uneven := [each.parts for each in mixer.attention if each.parts % size and size % each.parts]:
            return f"{uneven[0]} KV heads"
        if mixer.state.parts > 1 and mixer.state.parts % size:
            return f"{mixer.state.parts} recurrent heads"
    return ""


def _sizes(gpus: int, serves: Callable[[int], bool]) -> str:
    return " or ".join([str(size) for size in range(1, gpus + 1) if not gpus % size and serves(size)][-3:])


def _uneven(experts: int, redundant: int, units: int) -> Iterator[str]:
    if missing := -(experts + redundant) % units:
        slots = f"{experts} experts" + f" and {redundant} redundant ones" * bool(redundant)
        wanted = redundant + missing
        yield (
            f"{slots} cannot be dealt evenly to {units} ranks. Use {wanted} redundant expert{'s' * (wanted > 1)}: "
            f"`placement: {{name: eplb, redundant: {wanted}}}`."
        )


def _vllm(system: System, site: Site, redundant: int | None) -> Iterator[str]:
    parallel, stage = site.pool.parallel, site.stages[0].system
    if 1 < parallel.experts < stage.gpus:
        yield f"it slices each expert over all GPUs or over none. Set `parallel.experts` to 1 or {stage.gpus}."
    elif redundant is not None:  # without EPLB, ranks may differ by one expert
        yield from _uneven(system.model.experts, redundant, stage.units)
    if not parallel.overlap:
        return
    if parallel.pipeline > 1 or system.model.state_bytes:
        where = "in a pipeline" if parallel.pipeline > 1 else "with recurrent layers"
        yield f"it cannot overlap half batches {where}. Remove `parallel.overlap`."
    elif not (stage.groups == stage.units == 1 < stage.gpus or stage.has_all_to_all):
        yield (
            "it overlaps half batches only with DeepEP between several attention groups, or with one group and sliced "
            "experts. Change `parallel`, or remove its `overlap`."
        )


def _sglang(system: System, site: Site, redundant: int | None) -> Iterator[str]:
    parallel, stage = site.pool.parallel, site.stages[0].system
    yield from _uneven(system.model.experts, redundant or 0, stage.units)
    if parallel.overlap and stage.groups == 1:
        yield "it overlaps half batches only between several attention groups. Remove `parallel.overlap`."
    if parallel.pipeline == 1 or site.pool.role == "prefill":
        return
    if system.speculation:
        yield "only a prefill server may both speculate and be a pipeline. Remove `speculation` or `parallel.pipeline`."
    if any(pool.role == "prefill" and pool.parallel.pipeline != parallel.pipeline for pool in system.pools):
        yield "a decode server has one stage, or as many as each prefill server. Change `parallel.pipeline`."
