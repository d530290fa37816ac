"""A training run from start to report, and the same run under every router."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from moesim.errors import InputError
from moesim.files import file_contains, write_text
from moesim.folder import Folder
from moesim.models.bayes.checkpoint import (
    KEY,
    Checkpoint,
    Header,
    Model,
    load_checkpoint,
    model_mapping,
    save_checkpoint,
)
from moesim.models.bayes.config import ROUTERS, Config
from moesim.models.bayes.image_task import ImageTask
from moesim.models.bayes.metrics import balance, uncertainty
from moesim.models.bayes.router import bayesian_routers
from moesim.models.bayes.speed import measure_speed
from moesim.models.bayes.training import FINAL, UNFINISHED, Course, Progress, fit, fit_posteriors, load_task
from moesim.models.device import describe_device, pick_device
from moesim.tables import write_table
from moesim.trace.file import trace_digest

if TYPE_CHECKING:
    from moesim.models.bayes.machine import Machine

REPORT = "metrics.json"
COMPARISON = "routers.csv"
_OF_A_RUN = [FINAL, UNFINISHED, REPORT]


def train(
    config: Config, data: Path, out: Path, device: str, force: bool, progress: Progress, minutes: float = math.inf
) -> pd.DataFrame:
    """Write `out`'s checkpoint and report. The table has a row for each figure and a column for each split.

    After `minutes` it saves and stops, and the table is empty.
    """
    until = time.monotonic() + 60 * minutes
    with _opened(out, config, data, _OF_A_RUN) as folder:
        if folder.holds(FINAL) and not (force or folder.holds(UNFINISHED) or folder.unfinished(FINAL)):
            raise InputError(f"{out / FINAL} holds a finished run. Choose another --out, or add --force to replace it.")
        where = pick_device(device)
        machine = _machine(config)
        run = _run(Course(config, load_task(config, data, where), where, progress, machine, until), data, folder, force)
    return pd.DataFrame(run.header.metrics)


def compare_routers(
    config: Config, data: Path, out: Path, device: str, force: bool, progress: Progress
) -> pd.DataFrame:
    """Train each router in a folder of its own, on the same batches, and tabulate the test split, a column each."""
    if config.machine or config.init or config.model.kind == "adapter":
        raise InputError("--compare trains every router from scratch, with no `machine`, `init` or adapter.")
    variants = {r: config.model_copy(update={"model": config.model.model_copy(update={"router": r})}) for r in ROUTERS}
    with _opened(out, config, data, [COMPARISON]) as folder, ExitStack() as held:
        if folder.holds(COMPARISON) and not force:
            raise InputError(f"{out / COMPARISON} exists. Choose another --out, or pass --force to replace it.")
        parts = {r: held.enter_context(_opened(out / r, each, data, _OF_A_RUN)) for r, each in variants.items()}
        where = pick_device(device)
        task = load_task(config, data, where)
        runs = [_run(Course(each, task, where, progress), data, parts[r], force) for r, each in variants.items()]
        speeds = measure_speed([run.model for run in runs], task.probe())
        table = pd.DataFrame(
            {"router": router, "params": sum(p.numel() for p in run.model.parameters())}
            | run.header.metrics["test"]
            | speed
            for router, run, speed in zip(ROUTERS, runs, speeds, strict=True)
        )
        with folder.staging() as stage:
            write_table(table, stage / COMPARISON)
    return table.set_index("router").T


@contextmanager
def _opened(out: Path, config: Config, data: Path, names: list[str]) -> Iterator[Folder]:
    def recognise(path: Path) -> Iterator[Path]:
        marks = {FINAL: KEY, UNFINISHED: KEY, REPORT: '"trained_on"', COMPARISON: "router,params,"}
        return (path / name for name, mark in marks.items() if file_contains(path / name, mark.encode()))

    with Folder.open(out, "training", recognise, (config, data.resolve())) as folder:
        folder.require(names)
        yield folder
        folder.finish()


def _machine(config: Config) -> "Machine | None":
    if not config.machine:
        return None
    from moesim.models.bayes.machine import Machine  # the engine is slow to load

    return Machine.of(Path(config.machine.scenario))


def _header(course: Course, data: Path) -> Header:
    """The fingerprint is also that of the machine and of the first weights, since the header has only their names."""
    config, about = course.config, dict(course.task.about)
    if beyond := (course.machine.description if course.machine else "") + (config.init and trace_digest(config.init)):
        about["fingerprint"] += sha256(beyond.encode()).hexdigest()
    named = config.with_paths(lambda _key, path: Path(path).name)
    return Header(config=named, data=data.resolve().name, devices=[describe_device(course.device)], **about)


def _run(course: Course, data: Path, folder: Folder, force: bool) -> Checkpoint:
    config, device, header = course.config, course.device, _header(course, data)
    final, unfinished = folder.path / FINAL, folder.path / UNFINISHED
    # Even `force` keeps what this very command finished before it was interrupted.
    may_reuse = final.exists() and (not force or folder.unfinished(FINAL) == folder.work)
    if unfinished.exists():
        if not _is_same_run(unfinished, header, force):
            folder.remove([UNFINISHED])
            folder.require([UNFINISHED])  # one that was changed by hand is still there
    elif may_reuse and _is_same_run(final, header, force):
        return load_checkpoint(final, device)
    try:
        model, header = fit(header, course, folder)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"The model and a batch of {config.train.batch} do not fit {device}. Lower train.batch."
        ) from error
    if header.step < config.train.steps:
        return Checkpoint(model, header, {})
    return _finish(model, header, course, folder)


def _finish(model: Model, header: Header, course: Course, folder: Folder) -> Checkpoint:
    with torch.no_grad():
        for value in model.parameters():
            value.copy_(value.half())  # the figures are those of the weights as they are saved
        if isinstance(course.task, ImageTask):
            course.task.calibrate(model)
    for split in ("validation", "test"):
        metrics, routings = course.evaluate(model, split, thorough=True)
        header.metrics[split] = metrics | balance(routings) | uncertainty(bayesian_routers(model), routings)
    report = {"model": model_mapping(model), "trained_on": header.devices, **header.metrics}
    posteriors = fit_posteriors(model, course)
    with folder.staging(last=FINAL) as stage:
        save_checkpoint(stage / FINAL, model, header, posteriors=posteriors)
        write_text(stage / REPORT, json.dumps(report, indent=2) + "\n")
    folder.remove([UNFINISHED])
    return Checkpoint(model, header, {}, posteriors)


def _is_same_run(path: Path, wanted: Header, force: bool) -> bool:
    """A file that is damaged, or from another run, is refused unless `force` lets it be replaced."""
    try:
        found = load_checkpoint(path).header
        theirs, ours = _settings(found), _settings(wanted)
        changes = [
            f"{key} {theirs.get(key)}, not {ours[key]}" for key in ("model.kind", *ours) if theirs.get(key) != ours[key]
        ]
        if changes or found.fingerprint != wanted.fingerprint:
            cause = changes[0] if changes else "other data, or another machine or `init`"
            raise InputError(
                f"{path} is from a run with {cause}. Choose another --out, or pass --force to start again."
            )
    except InputError:
        if force:
            return False
        raise
    return True


def _settings(header: Header) -> dict[str, Any]:
    """What decides a run's result, by dotted key."""
    return (
        pd.json_normalize(header.config.model_dump(exclude={"data": True, "train": {"save_every"}})).iloc[0].to_dict()
    )
