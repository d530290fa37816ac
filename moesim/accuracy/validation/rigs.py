"""Fitting the machines that llama.cpp ran on. A rig keeps its runs and their usual times, for `predict` to weigh."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from moesim.accuracy.validation.comparison import Validation
from moesim.accuracy.validation.llama_runs import Case, LlamaRuns, rig_name
from moesim.errors import InputError
from moesim.plan.one_machine.machine import FIGURES, Machine
from moesim.plan.one_machine.prediction import predict, setup_of, usual_times
from moesim.system.llama_cpp import MAX_RUNS, Measured, Rig
from moesim.system.spec import Presets

_MEASURED = "measured_tokens_per_s"


@dataclass(frozen=True)
class RigFit:
    presets: dict[str, dict[str, dict[str, Any]]]  # those that it began with, and the rigs over them
    ratios: dict[str, dict[str, float]]  # by rig and test: the measured speed over the usual one
    validation: Validation  # with the stages `before`, `predicted`, and `held_out` from the rig's other runs
    unit: str = "run of a test"


def fit_rigs(table: pd.DataFrame, presets: Presets, source: str, fresh: bool = False) -> RigFit:
    """A rig that `presets` has keeps its earlier runs, unless the fit is `fresh`."""
    layout = LlamaRuns(presets)
    table = layout.predict(table)
    cases = dict[str, list[tuple[int, Case, float]]]()
    for place, cells in enumerate(table.to_dict("records")):
        if not cells["reason"] and 0 < cells[_MEASURED] < np.inf:
            case = layout.case(row := layout.parse(cells))
            cases.setdefault(rig_name(row, case.machine), []).append((place, case, cells[_MEASURED]))
    if not cases:
        reason = next(filter(None, table["reason"]), f"Each row needs a `{_MEASURED}` above zero.")
        raise InputError(f"{source}: no row can be fitted. {reason}")
    fitted = {kind: {name: dict(each) for name, each in named.items()} for kind, named in presets.items()}
    held_out, ratios = np.full(len(table), np.nan), dict[str, dict[str, float]]()
    for name, rows in cases.items():
        known = name in presets.get("rigs", {}) and not fresh
        rig = Rig.model_validate(name, context=presets) if known else _described([each[1].machine for each in rows])
        runs = [_measured(case, rig, rate) for _, case, rate in rows]
        if len(kept := [*(each for each in rig.runs if each not in runs), *runs]) > MAX_RUNS:
            raise InputError(f"{source}: '{name}' has {len(kept)} runs, and the limit is {MAX_RUNS}. Keep fewer.")
        rig = rig.model_copy(update={"runs": kept, "source": f"Fitted to {source}."})
        fitted.setdefault("rigs", {})[name] = rig.model_dump(exclude_defaults=True, exclude={"name"})
        held_out[[place for place, *_ in rows]] = [
            _without(run, case, rig) for run, (_, case, _) in zip(runs, rows, strict=True)
        ]
        tests = sorted({each.test for each in kept})
        ratios[name] = {
            test: geometric_mean(sum(e.usual) / e.seconds for e in kept if e.test == test) for test in tests
        }
    table = table.assign(before_tokens_per_s=table["predicted_tokens_per_s"], held_out_tokens_per_s=held_out)
    validation = Validation(layout.title, LlamaRuns(fitted).predict(table), layout.shown_by, figure=layout.figure)
    return RigFit(fitted, ratios, validation)


def _described(machines: list[Machine]) -> Rig:
    """The machine with the most GPUs stands for them all. Each figure comes from one that states it, if any does."""
    largest = max(machines, key=lambda each: len(each.gpus))
    stating = {name: next((e for e in machines if name not in e.assumed), largest) for name in FIGURES}
    return Rig.model_construct(
        gpus=[gpu.name for gpu in largest.gpus],
        backend=largest.backend.name,
        build=max(each.build for each in machines),
        assumed=[name for name, each in stating.items() if name in each.assumed],
        **{name: getattr(each, name) for name, each in stating.items()},
    )


def _measured(case: Case, rig: Rig, rate: float) -> Measured:
    file, machine, flags, run = case
    usual = [float(f"{each:.5g}") for each in usual_times(file, machine.measured_as(rig), flags, run)]
    return Measured(
        test=run.test, setup=setup_of(file, machine), seconds=float(f"{run.tokens / rate:.5g}"), usual=usual
    )


def _without(run: Measured, case: Case, rig: Rig) -> float:
    if not (others := [each for each in rig.runs if each is not run and each.test == run.test]):
        return np.nan
    machine = case.machine.measured_as(rig.model_copy(update={"runs": others}))
    return predict(case.file, machine, case.flags, case.run).rate
