"""Runs a design in the engine, for no longer than it is worth."""

import gc
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import numpy as np

from moesim.engine import Fleet
from moesim.engine.requests import MAX_TOKENS
from moesim.errors import Infeasible
from moesim.plan.fleet.layouts import Design, Layout, Role, one_server
from moesim.plan.fleet.question import Question
from moesim.scenario import Scenario
from moesim.scenario.inputs import Inputs
from moesim.system.ledger import if_resident
from moesim.system.servers import sites_of
from moesim.system.startup import obstacles
from moesim.system.support import DEEPEP_MOST_TOKENS

LABEL = "winner"
_HELD = 0.75  # of an output, by the mean request of a paged cache: a half, and room for chance
# What a run costs us, in decode tokens of one layer. It is counted, not timed, so that a plan is the same everywhere.
_STEP_WORK, _PROMPT_WORK = 8.0, 0.01  # a GPU's step; a token of a prompt
_ENOUGH_REQUESTS, _ENOUGH_ROUNDS = 400, 4


@dataclass(frozen=True)
class Figures:
    """Seconds. TPOT is the mean."""

    tokens_per_s: float = 0.0
    tpot: float = inf
    ttft: float = inf
    ttft_p99: float = inf
    seconds: float = 0.0
    requests: int = 0  # of the workload
    whole: bool = True  # else the run was stopped once it had gone for `seconds`


@dataclass(frozen=True)
class Bench:
    question: Question
    base: Scenario

    def accepted(self, drafts: int) -> float:
        """At the engine's own acceptance, which is the one that its measured errors hold for."""
        return round(self.base.engine.accepted(drafts), 2)

    def sections(self, design: Design, **workload: Any) -> dict[str, Any]:
        """Those of a scenario that the design sets. Wider servers come first, so that none straddles a node."""
        asked, node = self.question, self.base.hardware.gpus
        servers = [pool.written(self.base) for pool in sorted(design.pools, key=lambda pool: -pool.layout.gpus)]
        if len(servers) == 1:
            servers[0]["role"] = "both"
        usual = {"concurrency": design.concurrency, "prompt_tokens": asked.prompt, "output_tokens": asked.output}
        drafts = {"speculation": {"drafts": design.drafts, "accepted": self.accepted(design.drafts)}}
        return {
            "hardware": {"nodes": -(-design.gpus // node), "gpus": node},
            "servers": servers,
            **(drafts if design.drafts else {}),
            "workload": usual | workload,
            "policies": {LABEL: {}},
        }

    def scenario(self, design: Design, **workload: Any) -> Scenario:
        base, sections = self.base, self.sections(design, **workload)
        kept = {key: getattr(base, key) for key in ("model", "engine", "trace", "profile", "costs")}
        sizes = {key: f"{size} B" for key, size in base.budget if size and key in ("gpu", "kv")}
        hardware = base.hardware.model_copy(update=sections["hardware"])
        return Scenario.model_validate(kept | sections | {"hardware": hardware, "budget": sizes})

    def room(self, layout: Layout, role: Role) -> int:
        """The requests that an attention group can hold; none, if the model does not fit or would not start."""
        asked, system = self.question, self.scenario(one_server(layout, role, 1)).system
        if obstacles(system, [layout.redundant]):
            return 0
        output = asked.output * (role != "prefill")
        fit = inf
        for stage in (share.system for share in sites_of(system)[0].stages):
            if not (ledger := if_resident(stage, float(stage.kv_bytes(asked.prompt + output)), layout.redundant or 0)):
                return 0
            fit = min(fit, ledger.kv.min() / max(float(stage.kv_bytes(asked.prompt + _HELD * output)), 1.0))
        return int(min(fit, DEEPEP_MOST_TOKENS // (1 + layout.drafts * (role != "prefill"))))

    def run(self, design: Design, inputs: Inputs, steps: int = 0, **workload: Any) -> Figures:
        """To its end, or until a server that decodes has done that many `steps`."""
        gc.collect(1)  # the last run is a cycle that holds large arrays
        try:
            fleet = Fleet(inputs.job(self.scenario(design, **workload), LABEL, 0))
            if any(stage.ledger.offloads for stage in fleet.stages):
                return Figures()
            if steps:
                return _begun(fleet, steps)
            row = fleet.run().figures
        except Infeasible:
            return Figures()
        tpot, ttft, p99 = (row[f"{name}_ms"] / 1e3 for name in ("tpot_mean", "ttft_mean", "ttft_p99"))
        return Figures(row["tokens_per_s"], tpot, ttft, p99, row["total_s"], fleet.job.workload.requests or 0)

    def serve(self, design: Design, inputs: Inputs, work: float, arrivals: float = inf) -> Figures:
        """The question's closed loop: whole rounds of it if `work` allows, else its start, or its first `arrivals`."""
        asked, count, pool = self.question, design.concurrency, design.pools[-1]
        accepted, stages = self.accepted(design.drafts), pool.layout.pipeline
        first, chunks = design.pools[0].layout, asked.prompt / design.pools[0].layout.chunk
        a_prompt = asked.prompt * prompt_work(first) + chunks * _STEP_WORK * first.gpus
        prompts, busy = count * accepted / asked.output * a_prompt, min(count, pool.count) * pool.layout.gpus
        each_step = self.base.model.layers * (count * (1 + design.drafts) + _STEP_WORK * busy + prompts)
        a_round = asked.output / accepted
        steps = min(work / each_step, max(arrivals / count * a_round, 24))
        rounds = min(int(steps / a_round), max(ceil(_ENOUGH_REQUESTS / count), _ENOUGH_ROUNDS))
        rounds = min(rounds, MAX_TOKENS // (count * (asked.prompt + asked.output)))
        loop = {"requests": count * max(rounds, 1), "start": "settled"}
        return self.run(design, inputs, 0 if rounds else ceil(max(steps, 8, 2 * chunks)) * stages, **loop)


def prompt_work(layout: Layout) -> float:
    """For each token. With replicas, a chunk is no longer counted as the difference of two running totals."""
    return 1.0 if layout.redundant else _PROMPT_WORK


def _begun(fleet: Fleet, steps: int) -> Figures:
    """A request that still waits for its first token counts with the wait so far, where that is the longer."""
    progress, env = fleet.progress, fleet.env
    paused = next(each for each in fleet.servers if not each.scheduler.hands_over).between_steps(steps)
    while progress.unfinished and not paused.processed and env.peek() < inf:
        env.step()
    new, now = slice(fleet.requests.under_way, None), float(progress.token_ends[: progress.tokens].max(initial=0))
    if not now:
        return Figures()
    arrived, first, system = progress.arrived_at[new], progress.first_token_at[new], fleet.job.system
    waits, ended = np.fmin(first, now) - arrived, np.isfinite(first)
    ttft = float(waits[ended].mean()) if ended.any() else 0.0
    known = waits[ended | ((waits > ttft) & (arrived > 0))]  # a closed loop's later requests are all due at zero
    p99 = float(np.percentile(known, 99)) if len(known) else 0.0
    tpot = float(progress.token_seconds[: progress.tokens].mean())
    step = tpot * system.accepted
    front = float(system.front_end(float(fleet.requests.prompt[-1]), step))
    requests = fleet.job.workload.requests or 0
    return Figures(progress.tokens / now, tpot, ttft + front, p99 + front, now, requests, whole=False)
