"""What `moesim plan` prints, draws and saves for a fleet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from moesim.engine import Fleet
from moesim.engine.outcome import placements
from moesim.errors import Taken
from moesim.files import write_text
from moesim.folder import Folder
from moesim.plan.fleet.bench import LABEL
from moesim.plan.fleet.matching import Trial, front
from moesim.plan.fleet.search import Plan
from moesim.report.launch import Launch, launch_text, launches
from moesim.report.manifest import FRONT, PAGE, SEARCH, WINNER
from moesim.report.publish import write_compact
from moesim.report.summary import Summary
from moesim.report.text import number, printable
from moesim.scenario.origin import portable
from moesim.study.trust import known_error
from moesim.system.spec import presets
from moesim.system.startup import ENGINES
from moesim.tables import write_table
from moesim.units import format_seconds

LAUNCH, PLACEMENT = "launch.txt", "placement"
_NAMES = (WINNER, SEARCH, LAUNCH, *(f"{PLACEMENT}{pool}.json" for pool in ("", "-pool0", "-pool1")))
_DRAWN = (f"{FRONT}.png", f"{FRONT}.pdf", PAGE)
_NO_MARGIN = "Each fleet ran once, so there is no interval, and the search leaves no margin below the limits."


@contextmanager
def plan_folder(path: Path, force: bool, draw: bool) -> Iterator[Folder]:
    with Folder.open(path, "fleet", lambda _: ()) as folder:
        if any(map(folder.holds, folder.names)) and not force:
            raise Taken(f"{path} already holds a plan. Choose another folder, or add --force to replace it.")
        folder.require(_NAMES + _DRAWN * draw)
        yield folder


class Answer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.asked, self.best, self.base = plan, plan.question, plan.best, plan.bench.base
        self.scenario = plan.bench.scenario(self.best.design)
        trace = self.base.trace
        self.knows_loads = bool(trace.file or trace.synthetic.like or isinstance(self.base.profile, str))

    @cached_property
    def pools(self) -> list[Launch]:
        """A placement that was fitted to made-up routing only starts the engine's own balancing off."""
        servers = Fleet(self.plan.comparison.inputs.job(self.scenario, LABEL, 0)).servers
        return launches(self.scenario, placements(servers), PLACEMENT, learn=not self.knows_loads)

    @cached_property
    def launch(self) -> str:
        preset = presets("models").get(self.base.model.name, {})
        path = preset.get("id") or self.asked.model.removesuffix("config.json").rstrip("/")
        is_other = path.endswith(".json") or self.asked.changes.keys() & {"model.bits", "model.expert_bits"}
        return launch_text(self.asked.engine, self.pools, "MODEL" if is_other or not path else path)

    @property
    def title(self) -> str:
        asked = self.asked
        fleet = f"{asked.gpus} × {printable(asked.gpu)} with {ENGINES[asked.engine]}"
        return f"{printable(self.base.model.name)} on {fleet}, {asked.prompt:,} tokens in and {asked.output:,} out"

    def describe(self) -> Iterator[str]:
        plan = self.plan
        runs = _counted(sum(each.confirmed for each in plan.trials), "run")
        tried = f"{_counted(plan.layouts, 'layout')} of a server and {runs} of whole fleets"
        yield f"{self.title}."
        yield f"The {'best' if plan.met else 'nearest'}, from {tried}:"
        yield from (f"  {part}" for part in self._parts())
        row = self._row(self.best)
        load = f"{row['concurrency']:,} requests in flight ({number(row['requests_per_s'])} a second)"
        yield f"  {self._rates()}, with {load}"
        yield from (f"  {latency}" for latency in self._latencies())
        yield from ["", self.launch] if plan.met else []
        yield f"trust: {' '.join(self.trust)}"
        yield from (f"note: {note}" for note in self.notes)

    def _parts(self) -> Iterator[str]:
        """Its pools, and its speculation."""
        plan, design = self.plan, self.best.design
        for pool in design.pools:
            kind = "server" if pool.role == "both" else f"{pool.role} server"
            yield f"{_counted(pool.count * plan.copies, kind)} of {pool.layout}"
        if design.drafts:
            yield (
                f"speculation with {_counted(design.drafts, 'draft')}: {plan.bench.accepted(design.drafts)} "
                f"tokens a step, if each draft is accepted {self.base.engine.acceptance:.0%} of the time (--acceptance)"
            )

    @cached_property
    def trust(self) -> list[str]:
        return [_NO_MARGIN, known_error(self.scenario.model_dump(mode="json"))]

    @cached_property
    def notes(self) -> list[str]:
        plan, design, notes = self.plan, self.best.design, []
        if idle := self.asked.gpus - plan.copies * design.gpus:
            notes.append(f"{idle} of the GPUs stay idle, and count in the tokens for each GPU.")
        if plan.copies > 1:
            notes.append(f"The fleet is {plan.copies} copies of one of {design.gpus} GPUs, which the files describe.")
        if not self.best.figures.whole:
            notes.append(
                f"The figures are of the first {format_seconds(self.best.figures.seconds)} of the winner's run."
            )
        if plan.met and self.best.poisson_capacity < 0.95 * self.best.figures.tokens_per_s:
            rate = number(self.best.poisson_capacity * plan.copies / (self.asked.output - 1), 2)
            notes.append(f"Arrivals at random queue more than a closed loop: allow for about {rate} requests a second.")
        if self.best.split and plan.met:
            notes.append("Put a router in front that hands each request from a prefill server to a decode server.")
        placed = plan.met and any(pool.layout.redundant is not None for pool in design.pools)
        if self.asked.engine == "vllm" and placed:
            notes.append("vLLM loads no placement file. A scenario reads one as its `placement`.")
        if not self.knows_loads:
            why = ", so the engine is told to go on balancing the experts" * placed
            notes.append(f"The routing is synthetic{why}. Give your experts' loads with --set profile=FILE.")
        return notes

    def miss(self) -> str:
        passed = [f"a {words}" for words, is_past in self._latencies().items() if is_past]
        cause = " and ".join(passed) or "more prompts than it can prefill"
        return f"No fleet meets the limits. The nearest is {self.best.design}, with {cause}."

    def _rates(self) -> str:
        per_gpu, per_user = number(self.plan.per_gpu(self.best)), number(1 / self.best.figures.tpot)
        return f"{per_gpu} output tokens/s for each GPU and {per_user} for each user"

    def _latencies(self) -> dict[str, bool]:
        """Each in words, and whether it is past its limit."""
        asked, figures = self.asked, self.best.figures
        limits = (
            ("mean time per output token (TPOT)", figures.tpot, asked.tpot),
            ("p99 time to first token (TTFT)", figures.ttft_p99, asked.ttft),
        )
        return {f"{name} of {_against(seconds, limit)}": seconds > limit for name, seconds, limit in limits}

    def as_json(self, folder: Path) -> dict[str, Any]:
        plan, design = self.plan, self.best.design
        servers = [
            {"role": pool.role, "count": pool.count * plan.copies, "max_batch": pool.batch, **asdict(pool.layout)}
            for pool in design.pools
        ]
        return {
            **self._row(self.best),
            "engine": self.asked.engine,
            "servers": servers,
            "speculation": self.scenario.speculation and self.scenario.speculation.model_dump(),
            "commands": [line for line in self.launch.splitlines() if line[0] != "#"] if plan.met else [],
            "placements": [str(folder / pool.file) for pool in self.pools] if plan.met else [],
            "scenario": str(folder / WINNER) if plan.met else None,
            "front": [self._row(each) for each in front(self._within_ttft())],
            "notes": [*self.notes, self.trust[-1]],
        }

    def save(self, folder: Folder, draw: bool) -> list[str]:
        """In place of any earlier plan. It returns the files' names."""
        with folder.staging() as stage:
            self._write(stage, folder.path, draw)
            written = sorted(path.name for path in stage.iterdir())
        folder.remove(name for name in folder.names if name not in written)
        return written

    def _write(self, folder: Path, home: Path, draw: bool) -> None:
        """Into `folder`, whose files will move to `home`."""
        plan = self.plan
        if plan.met:
            written, sections = plan.comparison.written, plan.sections
            winner = {key: value for key, value in written.items() if value} | sections
            winner["hardware"] = written["hardware"] | sections["hardware"]
            write_text(folder / WINNER, yaml.safe_dump(portable(winner, home), sort_keys=False, allow_unicode=True))
            write_text(folder / LAUNCH, self.launch)
            for pool in self.pools:
                write_compact(folder / pool.file, pool.location)
        trials = sorted(plan.trials, key=lambda each: (each != self.best, not each.confirmed, each.rank(self.asked)))
        write_table(pd.DataFrame(map(self._row, trials)).drop_duplicates(), folder / SEARCH)
        if draw:
            self._write_page(folder)

    def _row(self, trial: Trial) -> dict[str, Any]:
        figures, copies = trial.figures, self.plan.copies
        return {
            "fleet": str(trial.design),
            "confirmed": trial.confirmed,
            "meets_limits": trial.meets(self.asked),
            "gpus": trial.design.gpus * copies,
            "concurrency": trial.design.concurrency * copies,
            "requests_per_s": figures.tokens_per_s * copies / (self.asked.output - 1),
            "tokens_per_gpu_s": self.plan.per_gpu(trial),
            "tokens_per_user_s": 1 / figures.tpot,
            "tpot_mean_ms": 1e3 * figures.tpot,
            "ttft_mean_ms": 1e3 * figures.ttft,
            "ttft_p99_ms": 1e3 * figures.ttft_p99,
        }

    def _within_ttft(self) -> list[Trial]:
        """The trials within the limit on TTFT; or all, if none is."""
        trials = self.plan.trials
        return [each for each in trials if each.figures.ttft_p99 <= self.asked.ttft] or trials

    def _write_page(self, folder: Path) -> None:
        from moesim.report.page import render
        from moesim.report.plans.front import draw_fleets

        figure, launch = draw_fleets(self.plan, self._within_ttft(), folder), self.launch if self.plan.met else ""
        more = {"synthetic": "" if self.knows_loads else "synthetic routing", "launch": launch, "notes": self.notes}
        write_text(folder / PAGE, render("fleet", self.title, self._summary(), [figure], folder, **more))

    def _summary(self) -> Summary:
        plan, design = self.plan, self.best.design
        answer = f"The best fleet gives {self._rates()}." if plan.met else self.miss()
        latencies = " and a ".join(self._latencies())
        why = [f"With {design.concurrency * plan.copies:,} requests in flight, it has a {latencies}."]
        whole = [each for each in plan.trials if each.confirmed]
        met = [each for each in whole if each.meets(self.asked)]
        if rivals := [plan.per_gpu(each) for each in met if each.split != self.best.split]:
            kind = "does not split" if self.best.split else "splits"
            why.append(f"The best that {kind} prefill from decode gives {number(max(rivals))} for each GPU.")
        if plan.met and (faster := sum(plan.per_gpu(e) > plan.per_gpu(self.best) for e in whole if e not in met)):
            why.append(f"Of the {len(whole)} runs of whole fleets, {faster} gave more, but broke a limit.")
        return Summary(answer, [f"It has {'; and '.join(self._parts())}."] * plan.met, why, self.trust)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _against(seconds: float, limit: float) -> str:
    return format_seconds(seconds) + (f" (limit {format_seconds(limit)})" if limit < inf else "")
