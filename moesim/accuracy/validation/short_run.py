"""A closed-loop benchmark's figures, from a short run of the engine on a few of the model's layers."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from moesim.engine import Job
from moesim.engine.fleet import Fleet
from moesim.engine.metrics.progress import Progress
from moesim.engine.requests import MAX_TOKENS
from moesim.policies.history import History
from moesim.scenario.schema import Policy
from moesim.system.cost_table import ONCE, SHARED, CostTable
from moesim.system.deployment import Kv, Workload, ends
from moesim.system.formulas import REACHES, reached
from moesim.system.model import Model
from moesim.system.system import System
from moesim.trace import Trace
from moesim.trace.synth import synthesise

ROUNDS = 10  # requests for each unit of concurrency, as servers are usually benchmarked
_DRAIN = 0.3  # of a request's decoding, by which a benchmark outlasts its rounds as the last requests finish
_STEPS = 16_000  # of its requests together: a small batch runs more rounds, up to this
_LAYERS, _CANDIDATES = 3, 15
_SHAPE = {"experts", "top_k", "groups", "top_groups", "hidden", "expert_hidden", "activation_size"}


class Steady(NamedTuple):
    """Of a loop that has settled, in seconds."""

    tpot: float
    ttfts: np.ndarray
    tokens_per_s: float  # in and out, over a whole benchmark


@dataclass(frozen=True)
class _Sample(System):
    """Each layer takes the time of its share of the `whole` model's, and the KV cache is the whole model's.

    On a server that only decodes, each step also stands for `stride` of them, in outputs that much shorter.
    """

    whole: Model = field(kw_only=True)
    stride: int = 1
    contexts: tuple[float, float] = (1, 1)  # the mean that decode attends to: in the benchmark, and in this run

    @property
    def _steps(self) -> int:
        return self.stride if self.role == "decode" else 1

    @property
    def repeats(self) -> float:
        return self.whole.layers / self.model.layers * self._steps

    @cached_property
    def _real(self) -> System:
        return System(**_parts(self, model=self.whole))

    @cached_property
    def reduces(self) -> float:
        return self._real.reduces

    def kv_bytes(self, tokens: np.ndarray | float) -> np.ndarray:
        return self._real.kv_bytes(tokens)

    @cached_property
    def costs(self) -> CostTable:
        real, layers = self._real.costs, self.model.layers
        parts = np.vstack([real.parts[:SHARED], real.parts[real.part_of].mean(axis=0, keepdims=True)]) * self.repeats
        parts[ONCE] = real.parts[ONCE] * self._steps
        if self._steps > 1:
            entries = [reached(real.reaches.T, context, 1.0)[0] for context in self.contexts]
            parts[..., REACHES:] *= np.repeat(entries[0] / entries[1], 2)
        experts = real.experts[real.row_of].mean(axis=0, keepdims=True) * [*[self.repeats] * 4, 1]
        return real._replace(
            parts=parts,
            part_of=np.full(layers, SHARED),
            experts=experts,
            row_of=np.zeros(layers, np.int64),
            launch=real.launch * self.repeats,
            draft_layers=real.draft_layers * layers / self.whole.layers,
        )


def _parts(system: System, **changes: Any) -> dict[str, Any]:
    return {each.name: getattr(system, each.name) for each in fields(System)} | changes


def steady(system: System, workload: Workload) -> Steady:
    """Its pools' `max_batch` are the only limit on admission, so they must allow for the KV cache."""
    concurrency, (shortest, longest) = workload.concurrency or 1, ends(workload.output_tokens or 1)
    prompt, output = float(np.mean(ends(workload.prompt_tokens or 0))), (shortest + longest) / 2
    decode = system.pools[-1]
    stride = max(shortest // (256 if concurrency <= 1024 else 64), 1) if decode.role == "decode" else 1
    enough = round(min(_STEPS * stride / output, 48) / concurrency)
    most = max(int(0.98 * MAX_TOKENS / (prompt + output / stride)), concurrency)
    changes = {
        "requests": min(min(max(enough, 2), ROUNDS) * concurrency, most),
        "output_tokens": {"min": round(shortest / stride), "max": round(longest / stride)},
        "start": "settled",
    }
    contexts = (prompt + output / 2, prompt + output / stride / 2)
    progress = _run(system, Workload.model_validate(dict(workload) | changes), stride=stride, contexts=contexts)
    tpot, ttfts = _settled_tpot(progress, decode.role) / stride, _settled_ttfts(progress)
    step = tpot * system.accepted
    overlong = (stride - 1) * step / 2 * (concurrency > decode.count)  # the wait for a decode step to end
    ttfts = np.maximum(ttfts - overlong, ttfts / 2) + system.front_end(prompt, step)
    seconds = ROUNDS * (ttfts.mean() + (output - 1) * tpot) + _DRAIN * output * tpot  # by Little's law
    return Steady(tpot, ttfts, ROUNDS * concurrency * (prompt + output) / seconds)


def _settled_tpot(progress: Progress, role: str) -> float:
    """A server that does both is settled throughout.

    A split fleet is so from when its queues have formed until the last round, whose outputs a settled run cuts short.
    """
    cut, tokens = progress.requests.under_way, slice(progress.tokens)
    first_tokens, ends_at = progress.first_token_at[cut:], progress.token_ends[tokens]
    start, end = np.sort(first_tokens)[[len(first_tokens) // 4, -max(cut, 1)]]
    inside = (start < ends_at) & (ends_at <= end)
    return float(
        progress.token_seconds[tokens].mean(where=inside if role == "decode" and inside.mean() > 0.05 else True)
    )


def _settled_ttfts(progress: Progress) -> np.ndarray:
    ttfts = (progress.first_token_at - progress.arrived_at)[progress.requests.under_way :]
    return ttfts[len(ttfts) // 2 :]


def opening_ttft(system: System, workload: Workload) -> float:
    """The mean of the benchmark's first round, whose requests all arrive together."""
    changes = {"requests": workload.concurrency, "output_tokens": 1, "start": "together"}
    progress = _run(system, workload.model_copy(update=changes))
    return float(np.mean(progress.first_token_at + system.front_end(progress.requests.prompt, 0.0)))


def _run(system: System, workload: Workload, **sampling: Any) -> Progress:
    model, hardware = system.model, system.hardware
    trace = _routing(model.experts, model.top_k, min(model.layers, _LAYERS), **model.router)
    shape = model.model_dump(include=_SHAPE, exclude_none=True)
    changes: dict[str, Any] = {
        "model": Model.model_validate(shape | {"layers": trace.layers, "expert_size": "1 MB"}),
        "hardware": hardware.model_copy(update={"gpu": [hardware.gpu[0].model_copy(update={"memory": 2**50})]}),
        "kv": Kv(paged=False),
    }
    sample = _Sample(**_parts(system, **changes), whole=model, **sampling)
    choices = Policy.model_validate({"balancer": "round-robin"}).choices
    fleet = Fleet(Job(sample, workload, trace, History.profile(trace), choices))
    for _ in fleet.routers():  # to the end, without the figures that `run` would add up
        pass
    return fleet.progress


@lru_cache(maxsize=32)
def _routing(experts: int, top_k: int, layers: int, **router: Any) -> Trace:
    """Synthetic routing of that many layers, which are at even quantiles of a model's by their skew."""
    trace = synthesise(_CANDIDATES, experts, top_k, 256, np.repeat([512, 0], [16, 240]), 16, **router)
    skew = [np.square(np.bincount(ids.ravel())).sum() for ids in trace.ids[trace.decode].transpose(1, 0, 2)]
    kept = np.argsort(skew)[(2 * np.arange(layers) + 1) * _CANDIDATES // (2 * layers)]
    return replace(trace, ids=np.ascontiguousarray(trace.ids[:, kept]), profile=np.zeros(trace.requests, bool))
