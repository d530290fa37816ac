"""What the user should know about a finished run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moesim.engine.job import Job
from moesim.engine.server import Server
from moesim.engine.stage import Stage
from moesim.system.system import System
from moesim.units import format_size, format_span


def notes_on(job: Job, servers: list[Server], figures: dict[str, Any], hints: list[str]) -> list[str]:
    stages = [(server, stage) for server in servers for stage in server.stages]
    own = [hint for _, stage in stages for gpu in stage.gpus[:1] for policy in gpu.policies for hint in policy.hints()]
    own += [hint for _, stage in stages for each in (stage.placer, stage.rerouter) if each for hint in each.hints()]
    on_stages = [note for server, stage in stages for note in _on_stage(server, stage, figures)]
    notes = [*own, *hints, *on_stages, *_on_system(job, servers, figures), *_on_workload(job, servers)]
    return list(dict.fromkeys(notes))


def _on_stage(server: Server, stage: Stage, figures: dict[str, Any]) -> Iterator[str]:
    if stage.gpus and stage.gpus[0].prefetch.fetches and not figures["prefetch_issued"]:
        yield f"prefetch `{stage.gpus[0].prefetch.name}` never issued a copy."
    if stage.gpus and stage.system.budget.experts is None:
        yield (
            f"The experts do not fit: a GPU has {format_size(stage.ledger.experts.min())} for "
            f"{format_size(stage.ledger.placed.max())} of them, so the rest stay on the host."
        )
    if stage.gpus and len(server.stages) > 1:
        yield "A pipeline's policies see none of the trace's signals."


def _unused(system: System, servers: list[Server]) -> np.ndarray:
    unused = np.ones(system.gpus, bool)
    for server in servers:
        for stage in server.stages:
            parallel = stage.system.parallel
            has_requests = server.scheduler.kv.taken.repeat(parallel.attention) > 0
            has_tokens = stage.counters.unit_tokens.repeat(parallel.experts) > 0
            unused[stage.site.gpus] = ~has_tokens & ~has_requests & stage.alive
    return np.flatnonzero(unused)


def _on_system(job: Job, servers: list[Server], figures: dict[str, Any]) -> Iterator[str]:
    system = job.system
    given = None if system.hardware.gpu else system.given
    if given and figures["cpu_experts"] and not given.cpu_expert:
        yield "`costs` has no `cpu_expert`, so experts ran on the CPU in no time. Give it one."
    if given and not (given.shared or given.expert):
        yield "`costs` has no `shared` or `expert`, and no `hardware.gpu` is named, so compute took no time."
    if figures["kv_moved_bytes"] == 0 and any(server.scheduler.hands_over for server in servers):
        yield "No KV cache was moved from prefill to decode: there are no prompts, or the model has no `kv_size`."
    if figures["preemptions"]:
        yield f"The KV cache ran out, so requests were preempted and computed again {figures['preemptions']:,} times."
    if len(unused := _unused(system, servers)):
        yield f"Nothing ran on GPU {', '.join(map(str, unused))}: no request and no token reached it."
    if figures["skipped"]:
        yield f"{figures['skipped']:,} expert calls were skipped after a failure, which changes the output."


def _on_workload(job: Job, servers: list[Server]) -> Iterator[str]:
    progress = servers[0].progress
    requests = progress.requests
    if requests.prompts.reused or requests.decodes.reused:
        yield "The workload has more tokens than the trace, so the trace's routing was reused to fill it."
    if requests.borrowed:
        yield "The trace has only one phase, so the same tokens stand for both prompts and output."
    if requests.arrival is None:
        return
    span, ends = requests.arrival[-1], progress.last_token_at
    if job.schedule:
        pace = f"span {format_span(span)}, at {len(requests) / span:,.4g} a second" if span else "all come at once"
        yield f"As they were played, the {len(requests):,} arrivals {pace}."
    unhurried = 3 * np.min(ends - progress.arrived_at) + 2 * np.percentile(ends - progress.first_token_at, 90)
    if ends.max() > 1.5 * span + unhurried:
        yield "Requests arrived faster than they were served, so TTFT is mostly the wait in a growing queue."
    elif any(server.overload.rate and server.overload.was_long for server in servers):
        yield "A long queue formed, so the rate may be unsustainable. Raise `workload.requests` to tell."
