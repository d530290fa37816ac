"""Screens every layout, refines the promising ones, and confirms the best fleets against the limits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import sqrt
from typing import Any

import numpy as np

from moesim.engine.requests import MAX_TOKENS
from moesim.errors import InputError
from moesim.plan.fleet import matching
from moesim.plan.fleet.bench import Bench
from moesim.plan.fleet.layouts import SIZES, Layout, plain_layouts
from moesim.plan.fleet.matching import Trial
from moesim.plan.fleet.question import Question
from moesim.plan.fleet.screening import Curve, Prefill, Screen
from moesim.scenario import Comparison
from moesim.scenario.inputs import Inputs
from moesim.study.workers import Workers
from moesim.units import format_size

_WIDEST = 9  # times the smallest server that holds the model
_MIXED_LAYOUTS, _FINALISTS = 5, 4
_CONTENDS = 0.75  # the share of the best estimate that earns the other kind of fleet a confirmation
_TUNING_WORK, _FINAL_WORK = 2.5e7, 1e8  # see `Bench.serve`
_TRIES, _TRIES_TO_MEET = 4, 9
_CLOSE = 1.03  # concurrencies


@dataclass(frozen=True)
class Plan:
    bench: Bench
    comparison: Comparison  # that every fleet starts from
    copies: int  # of the fleet that was simulated
    layouts: int  # of one server, that were screened
    trials: list[Trial]
    best: Trial  # the winner, or else the nearest

    @property
    def question(self) -> Question:
        return self.bench.question

    @property
    def met(self) -> bool:
        return self.best.meets(self.question)

    def per_gpu(self, trial: Trial) -> float:
        """Output tokens a second. GPUs that it leaves idle count too."""
        return trial.figures.tokens_per_s * self.copies / self.question.gpus

    @property
    def sections(self) -> dict[str, Any]:
        return self.bench.sections(self.best.design, requests=self.best.figures.requests, start="settled")


class Search:
    def __init__(self, question: Question, workers: Workers) -> None:
        self.asked, self._workers, self.comparison = question, workers, question.load()
        self.bench = Bench(question, self.comparison.runs[0].scenario)
        self.screen, self.layouts = Screen(self.bench, self.comparison.inputs), self._layouts()
        self.gpus = question.simulated_gpus(self.bench.base, self.layouts[0].gpus)

    def run(self, on_task: Callable[[], None] = lambda: None) -> Plan:
        self._on_task = on_task
        prefills, decodes = self._screen()
        refined = self._refine(prefills, decodes)
        screened = list(self._fleets([*refined, *decodes]))
        finalists = self._finalists(screened) if screened else []
        if not (tuned := self._each([(_tune, each, _TUNING_WORK, _TRIES) for each in finalists])):
            raise self._no_room()
        bests = sorted((min(runs, key=self._rank) for runs in tuned), key=self._rank)[:2]
        longer = [*chain(*self._each([(_tune, each, _FINAL_WORK, 2) for each in bests]))]
        copies, layouts = self.asked.gpus // self.gpus, {each.layout for each in chain(prefills, decodes, refined)}
        trials, best = [*chain(*tuned), *longer, *screened], min(longer or bests, key=self._rank)
        return Plan(self.bench, self.comparison, copies, len(layouts), trials, best)

    def _screen(self) -> tuple[list[Prefill], list[Curve]]:
        layouts = [each for each in self.layouts if each.gpus <= self.gpus]
        self.screen.prefill(layouts[0])  # reads the files, and compiles the engine once for all workers
        found = self._each([(kind, each) for kind in (Screen.prefill, Screen.decode) for each in layouts])
        return [each for each in found if isinstance(each, Prefill)], [e for e in found if isinstance(e, Curve)]

    def _refine(self, prefills: list[Prefill], decodes: list[Curve]) -> list[Prefill | Curve]:
        calls: list[Any] = [(Screen.refined, "both", each) for each in self._to_mix(prefills, decodes)]
        calls += [(Screen.refined_prefill, each) for each in self._to_prefill(prefills)]
        calls += [(Screen.refined, "decode", each.layout) for each in self._to_decode(decodes)]
        return [*chain(*self._each(calls))]

    def _each(self, calls: list[Any]) -> list[Any]:
        """Each call is a function of a Screen, and its other arguments. Results keep their order, less empty ones."""
        tasks = {str(n): partial(_call, self.bench, function, rest) for n, (function, *rest) in enumerate(calls)}
        done = {}
        for name, result in self._workers.do(tasks, self.comparison.inputs):
            done[name] = result
            self._on_task()
        return [done[name] for name in tasks if done[name]]

    def _rank(self, trial: Trial) -> tuple[float, float]:
        return trial.rank(self.asked)

    def _layouts(self) -> list[Layout]:
        """Those that hold the model and a request, and would start."""
        found: list[Layout] = []
        for size in sorted(size for size in {*SIZES, self.asked.gpus} if size <= min(self.asked.gpus, SIZES[-1])):
            if not found or size <= _WIDEST * found[0].gpus:
                found += [each for each in plain_layouts(self.bench.base, size) if self.bench.room(each, "both")]
        if not found:
            raise self._no_room()
        return found

    def _no_room(self) -> InputError:
        base, asked = self.bench.base, self.asked
        weights = base.model.shared_bytes + base.model.routed_bytes
        kv = base.model.held_bytes(asked.prompt + asked.output)
        return InputError(
            f"No server of up to {min(asked.gpus, SIZES[-1])} GPUs holds the model and would start. Its weights take "
            f"{format_size(weights)} and a request's KV cache {format_size(float(kv))}, and each GPU has "
            f"{format_size(base.budget.gpu or 0)} for them. Raise --gpus, name a larger GPU, or --set model.bits."
        )

    def _to_prefill(self, found: list[Prefill]) -> list[Prefill]:
        """The most efficient; those with time to spare for a queue; the smallest; and the quickest."""
        found = [each for each in found if each.layout.gpus < self.gpus]
        found.sort(key=lambda each: (max(each.ttft / self.asked.ttft, 1), -each.capacity / each.layout.gpus))
        spare = [each for each in found if each.ttft < self.asked.ttft / 3]
        smallest, quickest = (sorted(found, key=key) for key in (lambda e: e.layout.gpus, lambda e: e.ttft))
        return list(dict.fromkeys([*found[:3], *spare[:2], *smallest[:1], *quickest[: not spare]]))

    def _to_decode(self, found: list[Curve]) -> list[Curve]:
        """The best of each size, the next best two of any, and the quickest."""
        found = sorted((each for each in found if each.layout.gpus < self.gpus), key=self.screen.rank)
        of_each_size = {each.layout.gpus: each for each in reversed(found)}
        quickest = sorted(found, key=lambda each: min(point.tpot for point in each.points.values()))
        return list({each.layout: each for each in [*of_each_size.values(), *found[:3], *quickest[:1]]}.values())

    def _to_mix(self, prefills: list[Prefill], decodes: list[Curve]) -> list[Layout]:
        """Prompts stall data-parallel groups more than the estimate knows, so those with one group get their turn."""
        fed = {each.layout: each for each in prefills}
        curves = [each for each in decodes if each.layout in fed]

        def promise(curve: Curve) -> tuple[float, float]:
            miss, rate = matching.shared_rate(self.asked, fed[curve.layout], curve)
            return miss, rate * (self.gpus - self.gpus % curve.layout.gpus)

        layouts = [each.layout for each in sorted(curves, key=promise)]
        single = [each for each in layouts if each.groups == 1]
        of_each_size = {each.gpus: each for each in reversed(layouts) if each.groups > 1}.values()
        several = sorted(of_each_size, key=layouts.index)
        return list(dict.fromkeys([*single[:3], *several[:2], *layouts]))[:_MIXED_LAYOUTS]

    def _fleets(self, servers: list[Prefill | Curve]) -> Iterator[Trial]:
        prefills = [each for each in servers if isinstance(each, Prefill)]
        curves = {(each.layout, each.role): each for each in servers if isinstance(each, Curve)}.values()
        for curve in curves:
            yield from matching.mixed(curve, self.gpus) if curve.role == "both" else ()
        decodes = [each for each in curves if each.role == "decode"]
        for prefill in prefills:
            drafting = self.bench.room(replace(prefill.layout, drafts=1), "prefill")  # it holds the draft layer too
            for curve in decodes:
                if places := min(drafting, prefill.places) if curve.layout.drafts else prefill.places:
                    yield from matching.split(self.asked, replace(prefill, places=places), curve, self.gpus)

    def _finalists(self, screened: list[Trial]) -> list[Trial]:
        """The best, of different parallelism or sizes; and the best of the other kind of fleet, if that is near."""
        distinct: dict[Any, Trial] = {}
        for trial in sorted(screened, key=lambda each: (*self._rank(each), each.figures.tpot)):
            shape = tuple((pool.count, pool.layout.gpus, pool.layout.attention) for pool in trial.design.pools)
            distinct.setdefault(shape, trial)
        best, *others = distinct.values()
        near = [
            each
            for each in others
            if self._rank(each)[0] * _CONTENDS <= self._rank(best)[0]
            and (self._rank(best)[0] > 1 or each.figures.tokens_per_s >= _CONTENDS * best.figures.tokens_per_s)
        ]
        rival = [each for each in near if each.split != best.split][:1]
        return list(dict.fromkeys([best, *rival, *near, *others[:1]]))[:_FINALISTS]


def _call(bench: Bench, function: Callable[..., Any], arguments: Sequence[Any], inputs: Inputs) -> Any:
    return function(Screen(bench, inputs), *arguments)


def _tune(screen: Screen, trial: Trial, work: float, tries: int) -> list[Trial]:
    """Runs of the whole fleet that close in on the most requests in flight within the limits."""
    asked, pool, done = screen.bench.question, trial.design.pools[-1], list[Trial]()
    in_prefill = trial.split * trial.figures.ttft / trial.figures.tpot / asked.output  # for each that decodes
    places = pool.count * pool.layout.groups * trial.room * (1 + in_prefill)
    low, high = 0, int(min(places, MAX_TOKENS / (asked.prompt + asked.output))) + 1  # within the limits, and not
    count = min(trial.design.concurrency, high - 1)
    while low * _CLOSE < count < high and len(done) < (tries if low else _TRIES_TO_MEET):
        design = trial.design.with_concurrency(count, trial.room)
        if not (figures := screen.bench.serve(design, screen.inputs, work)).tokens_per_s:
            break
        done.append(last := replace(trial, design=design, figures=figures, confirmed=True))
        low, high = (count, high) if last.limit_ratio(asked) <= 1 else (low, count)
        count = min(int(count * _step(asked, last)), high - 1) or 1
        if low and high <= design.concurrency * 1.5 and not low * _CLOSE < count < high / _CLOSE:
            count = round(sqrt(low * high))
    return done


def _step(asked: Question, trial: Trial) -> float:
    """What to multiply its concurrency by. TPOT rises more slowly than the batch, and TTFT much faster."""
    figures = trial.figures
    by_tpot = np.clip((asked.tpot / figures.tpot) ** 1.6, 0.25, 1.4)
    by_ttft = np.clip((asked.ttft / max(figures.ttft_p99, 1e-9)) ** 0.4, 0.25, 1.3)
    return 0.985 * float(min(by_tpot, by_ttft, trial.capacity / figures.tokens_per_s))
