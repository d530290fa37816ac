"""Runs a comparison with the real model in the loop, and adds each policy's quality to its results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from moesim.engine import Job, Outcome, check_needs, simulate
from moesim.errors import Infeasible, InputError
from moesim.folder import Folder
from moesim.privacy import shareable
from moesim.quality.lockstep import CORRECT, EXPERTS, KL, LOSS, LiveShard, Scorer
from moesim.quality.model import LoadedModel
from moesim.quality.shards import join, replayed_requests, split
from moesim.scenario import load_scenario
from moesim.scenario.inputs import Inputs
from moesim.study.plugins import Plugin, blamed_on
from moesim.study.record import Record
from moesim.study.results import Results
from moesim.study.sweep import Task, run_comparison
from moesim.trace import Provenance, Trace, save_trace
from moesim.trace.file import trace_digest

DATA_TRACE = "scored-data.safetensors"
_SEQUENCES_AT_ONCE = 128  # enough to keep a CPU's matrix units busy; each holds a KV cache


@dataclass(frozen=True)
class QualityOptions:
    """How quality is measured. The model is by default the one that the trace names."""

    model: str | None = None
    data: Path | None = None  # to score in place of the trace's own tokens
    passages: int = 64  # of that data, half of them for the profile
    shards: int | None = None
    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False

    def model_for(self, trace: Trace) -> str:
        made_by = trace.provenance
        if not self.model and (made_by.synthetic or not made_by.model or "training" in made_by.notes):
            raise InputError(
                "The trace names no model that can be loaded. Add --model with a Hugging Face id, a folder, or the "
                "checkpoint that `moesim train` wrote."
            )
        return self.model or made_by.model


def measure_quality(
    scenario: str | Path | Mapping[str, Any],
    folder: Folder,
    options: QualityOptions,
    overrides: Mapping[str, Any] | None = None,
    *,
    plugins: Sequence[Plugin] = (),
    on_percent: Callable[[], None] = lambda: None,
) -> Results:
    """As `run_comparison`. `on_percent` is called as the model gets through each hundredth of its tokens."""
    comparison = load_scenario(scenario, overrides)
    first = comparison.runs[0]
    executor = _ModelExecutor(
        options, comparison.inputs.job(first.scenario, first.label, first.seed).trace, plugins, on_percent
    )
    if options.data:
        if not options.data.exists():
            raise InputError(f"There is no {options.data}. Give --data a text file, or a checkpoint's data folder.")
        scored = executor.loaded.capture(options.data, options.passages)
        with folder.staging() as stage:
            about = Provenance(**shareable(asdict(scored.provenance)))
            save_trace(replace(scored, provenance=about), stage / DATA_TRACE)
        comparison = load_scenario(scenario, {**(overrides or {}), "trace": str((folder.path / DATA_TRACE).absolute())})
    return run_comparison(comparison, folder, plugins=plugins, executor=executor)


@dataclass
class _Run:
    """One run. A lossy one is live; any other replays the trace, and has the exact model's quality."""

    tasks: dict[str, Task]  # by name: a sweep over one policy's options repeats the other policies' runs
    shards: list[Job]
    live: list[LiveShard] = field(default_factory=list)
    failure: Infeasible | None = None

    @property
    def lossy(self) -> bool:
        return any(choice.make().lossy for choice in self.shards[0].choices.values())

    @property
    def sequences(self) -> int:
        return len(self.shards) * (self.shards[0].workload.concurrency or 1) * self.lossy


class _ModelExecutor:
    """The `Executor` of a comparison with a real model."""

    def __init__(
        self, options: QualityOptions, trace: Trace, plugins: Sequence[Plugin], on_percent: Callable[[], None]
    ) -> None:
        self.options, self.plugins, self.on_percent = options, plugins, on_percent
        made_by, self.model = trace.provenance, options.model_for(trace)
        self.revision = made_by.revision if self.model == made_by.model else ""
        digest = trace_digest(self.model) if Path(self.model).is_file() else self.revision
        self.identity = repr((astuple(options), self.model, digest))
        self.done = self.total = 0

    @cached_property
    def loaded(self) -> LoadedModel:
        options = self.options
        return LoadedModel(self.model, options.device, options.dtype, self.revision, options.trust_remote_code)

    def __call__(self, tasks: dict[str, Task], inputs: Inputs) -> Iterator[tuple[str, Record]]:
        by_tokens: dict[tuple[Trace, bytes], list[_Run]] = {}  # runs that replay the same requests of one trace
        known: dict[str, _Run] = {}
        for name, task in tasks.items():
            if same := known.get(work := repr((task.run.spelled_out, task.run.seed))):
                same.tasks[name] = task
                continue
            try:
                job = inputs.job(task.run.scenario, task.run.label, task.run.seed)
                check_needs(job)
            except Infeasible:
                yield name, task.do(inputs)  # which records the reason
                continue
            run, requests = _Run({name: task}, split(job, self.options.shards)), replayed_requests(job)
            known[work] = run
            runs = by_tokens.setdefault((job.trace, requests.tobytes()), [])
            passes = run.lossy + (not runs)  # the first run brings the exact model's pass
            self.total += passes * int((job.trace.decode & job.trace.tokens_of(requests)).sum())
            runs.append(run)
        for (trace, requests_mask), runs in by_tokens.items():
            yield from self._score(runs, trace, np.frombuffer(requests_mask, bool), inputs)

    def _score(
        self, runs: list[_Run], trace: Trace, requests: np.ndarray, inputs: Inputs
    ) -> Iterator[tuple[str, Record]]:
        packed, targets = self.loaded.prepare(trace)
        scorer = Scorer(packed, trace, targets, requests, self._count_scored)
        for group in _groups(runs):
            with blamed_on(self.plugins):
                _drive(group, scorer)
            for run in group:
                for name, task in run.tasks.items():
                    yield name, task.do(inputs, partial(self._outcome, run, scorer))
                run.live.clear()

    def _count_scored(self, tokens: int) -> None:
        for _ in range(100 * self.done // self.total, 100 * (self.done + tokens) // self.total):
            self.on_percent()
        self.done += tokens

    def _outcome(self, run: _Run, scorer: Scorer, _job: Job) -> Outcome:
        if failure := run.failure or next((shard.failure for shard in run.live if shard.failure), None):
            raise failure
        outcome = join([shard.run.outcome() for shard in run.live] or [simulate(job) for job in run.shards])
        metrics = run.live[0].metrics if run.live else scorer.exact_metrics
        requests = np.repeat(np.arange(scorer.trace.requests), np.diff(scorer.trace.bounds))[scorer.scored]
        figures = quality_figures(metrics[scorer.scored], scorer.exact_metrics[scorer.scored], requests)
        if self.loaded.classifies:
            figures = {name: value for name, value in figures.items() if not name.startswith("perplexity")}
        shards = len(run.shards)
        if shards > 1:
            outcome.notes.append(f"{shards} identical servers shared the requests. `--shards 1` simulates one, slowly.")
        return replace(outcome, figures=outcome.figures | figures | {"lanes": shards})


def _groups(runs: list[_Run]) -> Iterator[list[_Run]]:
    """The runs in groups of about equal size. A group shares its forward passes."""
    total = sum(run.sequences for run in runs)
    size = total / max(round(total / _SEQUENCES_AT_ONCE), 1) or 1
    numbers = np.cumsum([0] + [run.sequences for run in runs])[:-1] // size
    for number in np.unique(numbers):
        yield [runs[index] for index in np.flatnonzero(numbers == number)]


def _drive(group: list[_Run], scorer: Scorer) -> None:
    for run in (run for run in group if run.lossy):
        metrics = scorer.blank_metrics()
        try:
            run.live = [LiveShard(job, metrics) for job in run.shards]
        except Infeasible as reason:
            run.failure = reason
    scorer.drive([shard for run in group for shard in run.live])


def quality_figures(metrics: np.ndarray, exact: np.ndarray, requests: np.ndarray) -> dict[str, float]:
    """From the scored tokens' metrics `[tokens, 4]` and requests. Each interval is paired with the exact model."""
    figures: dict[str, float] = {}
    for name, column in (("perplexity", LOSS), ("kl", KL), ("accuracy", CORRECT)):
        values = exact[:, column].mean() + _interval(metrics[:, column] - exact[:, column], requests)
        values = np.exp(values) if column == LOSS else values.clip(0, 1 if column == CORRECT else None)
        figures |= dict(zip((name, f"{name}_low", f"{name}_high"), values.tolist(), strict=True))
    return figures | {
        "perplexity_change": float(np.expm1((metrics - exact)[:, LOSS].mean())),
        "accuracy_change": float((metrics - exact)[:, CORRECT].mean() / (exact[:, CORRECT].mean() or np.nan)),
        "mean_k": float(metrics[:, EXPERTS].mean()),
        "scored_tokens": len(metrics),
    }


def _interval(values: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """The mean, and its 95% interval. Requests are independent, and a request's tokens are not."""
    mean, count = values.mean(), len(np.unique(requests))
    if count < 2:
        return np.array([mean, np.nan, np.nan])
    error = np.sqrt((np.bincount(requests, values - mean) ** 2).sum() * count / (count - 1)) / len(values)
    return mean + stats.t.ppf(0.975, count - 1) * error * np.array([0, -1, 1])
