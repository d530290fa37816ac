"""What `moesim plan` prints, draws and saves for a fleet."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from moesim.engine import Fleet
from moesim.engine.outcome import placements
from moesim.files import write_text
from moesim.plan.fleet.bench import LABEL
from moesim.plan.fleet.matching import Trial, front
from moesim.plan.fleet.search import Plan
from moesim.report.launch import Launch, launch_text, launches
from moesim.report.manifest import PAGE
from moesim.report.plans.scenario import FRONT, SEARCH, WINNER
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
NAMES = (WINNER, SEARCH, LAUNCH, *(f"{PLACEMENT}{pool}.json" for pool in ("", "-pool0", "-pool1")))
DRAWN = (f"{FRONT}.png", f"{FRONT}.pdf", PAGE)

_CAPTION = (
    "Screened fleets are estimates, put together from runs of single servers. The best of them were then run whole. "
    "`search.csv` has them all."
)


class Answer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.asked, self.best, self.base = plan, plan.question, plan.best, plan.bench.base
        self.scenario = plan.bench.scenario(self.best.design)
        self.knows_loads = bool(
            self.base.trace.file or isinstance(self.base.profile, str) or self.base.trace.synthetic.like
        )

    @cached_property
    def pools(self) -> list[Launch]:
        """A placement that was fitted to made-up routing only starts the engine's own balancing off."""
        servers = Fleet(self.plan.comparison.inputs.job(self.scenario, LABEL, 0)).servers
        return launches(self.scenario, placements(servers), PLACEMENT, learn=not self.knows_loads)

    @cached_property
    def launch(self) -> str:
        preset = presets("models").get(self.base.model.name, {})
        path = preset.get("id") or self.asked.model.removesuffix("config.json").rstrip("/")
        is_other = path.endswith(".json") or any(
            key in self.asked.changes for key in ("model.bits", "model.expert_bits")
        )
        return launch_text(self.asked.engine, self.pools, "MODEL" if is_other or not path else path)

    def describe(self) -> Iterator[str]:
        asked, plan, design = self.asked, self.plan, self.best.design
        runs = sum(each.confirmed for each in plan.trials)
        yield (
            f"{printable(self.base.model.name)} on {asked.gpus} × {printable(asked.gpu)} with {ENGINES[asked.engine]}, "
            f"{asked.prompt:,} tokens in and {asked.output:,} out."
        )
        which = "best" if plan.met else "nearest"
        tried = f"{_counted(plan.layouts, 'layout')} of a server and {_counted(runs, 'run')} of whole fleets"
        yield f"The {which}, from {tried}:"
        for pool in design.pools:
            kind = "server" if pool.role == "both" else f"{pool.role} server"
            yield f"  {_counted(pool.count * plan.copies, kind)} of {pool.layout}"
        if design.drafts:
            yield (
                f"  speculation with {_counted(design.drafts, 'draft')}: {asked.accepted(design.drafts)} "
                f"tokens a step, if each draft is accepted {asked.acceptance:.0%} of the time (--acceptance)"
            )
        row = self._row(self.best)
        yield (
            f"  {number(row['tokens_per_gpu_s'])} output tokens/s for each GPU and {number(row['tokens_per_user_s'])} "
            f"for each user, with {row['concurrency']:,} requests in flight ({number(row['requests_per_s'])} a second)"
        )
        figures = self.best.figures
        yield f"  mean TPOT {_against(figures.tpot, asked.tpot)}; p99 TTFT {_against(figures.ttft_p99, asked.ttft)}"
        yield from ["", self.launch] if plan.met else []
        yield from (f"note: {note}" for note in self.notes)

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
        if plan.met and self.best.at_random < 0.95 * self.best.figures.tokens_per_s:
            rate = number(self.best.at_random * plan.copies / (self.asked.output - 1), 2)
            notes.append(f"Arrivals at random queue more than a closed loop: allow for about {rate} requests a second.")
        if self.best.split and plan.met:
            notes.append("Put a router in front that hands each request from a prefill server to a decode server.")
        placed = plan.met and any(pool.layout.redundant is not None for pool in design.pools)
        if self.asked.engine == "vllm" and placed:
            notes.append("vLLM loads no placement file. A scenario reads one as its `placement`.")
        if not self.knows_loads:
            why = ", so the engine is told to go on balancing the experts" * placed
            notes.append(f"The routing is synthetic{why}. Give your experts' loads with --set profile=FILE.")
        return [*notes, known_error(self.scenario.model_dump(mode="json"))]

    def miss(self) -> str:
        asked, figures = self.asked, self.best.figures
        limits = (("mean TPOT", figures.tpot, asked.tpot), ("p99 TTFT", figures.ttft_p99, asked.ttft))
        passed = [f"a {name} of {_against(value, limit)}" for name, value, limit in limits if value > limit]
        cause = " and ".join(passed) or "more prompts than it can prefill"
        return f"No fleet meets the limits. The nearest is {self.best.design}, with {cause}."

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
            "notes": self.notes,
        }

    def save(self, folder: Path, home: Path, draw: bool) -> None:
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
            self._draw(folder / FRONT)

    def _row(self, trial: Trial) -> dict[str, Any]:
        figures, copies = trial.figures, self.plan.copies
        return {
            "fleet": str(trial.design),
            "confirmed": trial.confirmed,
            "meets_limits": trial.rank(self.asked)[0] <= 1,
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
        """Or all, if none is."""
        trials = self.plan.trials
        return [each for each in trials if each.figures.ttft_p99 <= self.asked.ttft] or trials

    def _draw(self, stem: Path) -> None:
        from moesim.report.page import render
        from moesim.report.plots.canvas import legend
        from moesim.report.plots.charts import Drawn, charts, describe, legend_keys
        from moesim.report.style import BOUND, COLUMN, MUTED, PALETTE, SMALL, paper, save, subplots

        def mark(trials: list[Trial], label: str, marker: str, colour: str, size: float, **look: Any) -> None:
            places = [1 / each.figures.tpot for each in trials], [self.plan.per_gpu(each) for each in trials]
            look = {"marker": marker, "color": colour, "markersize": size, "linestyle": ""} | look
            describe(axes.plot(*places, label=label, **look)[0], map(self._details, trials))

        asked, trials = self.asked, self._within_ttft()
        screened = [each for each in trials if not each.confirmed]
        with paper():
            figure, axes = subplots(size=(COLUMN, 2.6))
            mark(screened, "screened", "o", MUTED, 2, alpha=0.3, markeredgewidth=0)
            for split, name, colour, marker in (
                (True, "split", PALETTE[0], "o"),
                (False, "not split", PALETTE[2], "s"),
            ):
                if best := front([each for each in screened if each.split == split]):
                    mark(best, f"best, {name}", marker, colour, 2.5, linestyle="-")
            mark([each for each in trials if each.confirmed], "whole fleets", "o", BOUND, 3.7, mfc="none", mew=0.6)
            chosen = "winner" if self.plan.met else "nearest miss"
            mark([self.best], chosen, "*", PALETTE[1], 8)
            if asked.tpot < inf:
                axes.axvline(1 / asked.tpot, color=BOUND, linestyle=":", linewidth=1, label="limit on TPOT")
            axes.set(xlabel="Tokens a second for each user", ylabel="Output tokens a second for each GPU")
            axes.set(xlim=(0, None), ylim=(0, None))
            within = all(each.figures.ttft_p99 <= asked.ttft < inf for each in trials)
            axes.set_title(
                f"{asked.gpus} × {printable(asked.gpu)}, {asked.prompt:,} tokens in and {asked.output:,} out;\n"
                + f"p99 TTFT within {format_seconds(asked.ttft)}; " * within
                + ("recorded routing" if self.base.trace.file else "synthetic routing"),
                size=SMALL,
            )
            handles, names = axes.get_legend_handles_labels()
            legend(figure, dict(zip(names, handles, strict=True)))
            panels, keys = charts(figure), legend_keys(figure)
            drawn = Drawn(save(figure, stem).name, "What does speed for each user cost?", _CAPTION, "", panels, keys)
        synthetic, launch = "" if self.knows_loads else "synthetic routing", self.launch if self.plan.met else ""
        more = {"synthetic": synthetic, "launch": launch, "notes": self.notes[:-1]}
        page = render("fleet", next(self.describe()).rstrip("."), self._summary(), [drawn], stem.parent, **more)
        write_text(stem.with_name(PAGE), page)

    def _details(self, trial: Trial) -> str:
        row = self._row(trial)
        load = f"{row['concurrency']:,} requests in flight, p99 TTFT {format_seconds(trial.figures.ttft_p99)}"
        return "\n".join([*textwrap.wrap(row["fleet"], 45), load])

    def _summary(self) -> Summary:
        plan, asked, figures, row = self.plan, self.asked, self.best.figures, self._row(self.best)
        rates = f"{number(row['tokens_per_gpu_s'])} output tokens/s for each GPU and {number(row['tokens_per_user_s'])}"
        fleet = f"{plan.copies} copies of " * (plan.copies > 1) + str(self.best.design)
        answer = f"The best fleet gives {rates} for each user." if plan.met else self.miss()
        why = [
            f"With {row['concurrency']:,} requests in flight, its mean TPOT is {_against(figures.tpot, asked.tpot)} "
            f"and its p99 TTFT {_against(figures.ttft_p99, asked.ttft)}."
        ]
        whole = [each for each in plan.trials if each.confirmed]
        met = [each for each in whole if each.rank(asked)[0] <= 1]
        if rivals := [plan.per_gpu(each) for each in met if each.split != self.best.split]:
            kind = "does not split" if self.best.split else "splits"
            why.append(f"The best that {kind} prefill from decode gives {number(max(rivals))} for each GPU.")
        if plan.met and (faster := sum(plan.per_gpu(e) > plan.per_gpu(self.best) for e in whole if e not in met)):
            why.append(f"Of the {len(whole)} runs of whole fleets, {faster} gave more, and passed a limit.")
        runs = "Each fleet ran with one seed, so there is no interval, and the winner has no margin for error."
        return Summary(answer, [f"It is {fleet}."] * plan.met, why, [runs, self.notes[-1]])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _against(seconds: float, limit: float) -> str:
    return format_seconds(seconds) + (f" (limit {format_seconds(limit)})" if limit < inf else "")
