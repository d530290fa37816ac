"""Fitting the machines that llama.cpp ran on. A rig keeps its runs and their usual times, for `predict` to weigh."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from copy import deepcopy
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from moesim.accuracy.validation.comparison import Fit, Validation, fittable
from moesim.accuracy.validation.llama_runs import Case, LlamaRuns, rig_name
from moesim.errors import InputError
from moesim.plan.one_machine.machine import FIGURES, Machine
from moesim.plan.one_machine.prediction import predict, setup_of, usual_times
from moesim.system.llama_cpp import MAX_RUNS, Measured, Rig
from moesim.system.spec import Presets

TESTS = {"pp": "prompts", "tg": "generation"}


def fit_rigs(table: pd.DataFrame, presets: Presets, source: str, fresh: bool) -> Fit:
    """A rig that `presets` has keeps its earlier runs, unless the fit is `fresh`."""
    predictor = LlamaRuns(presets)
    table, fitted, found = predictor.predict(table), dict[str, Any](deepcopy(presets)), {}
    held_out, by_rig = pd.Series(np.nan, table.index), defaultdict[str, dict[Hashable, Case]](dict)
    for line, cells in table[fittable(table, predictor.figure, source)].to_dict("index").items():
        case = predictor.case(row := predictor.parse(cells))
        by_rig[rig_name(row, case.machine)][line] = case
    for name, cases in by_rig.items():
        known = name in presets.get("rigs", {}) and not fresh
        rig = Rig.model_validate(name, context=presets) if known else _described([e.machine for e in cases.values()])
        runs = {line: _measured(case, rig, table["measured_tokens_per_s"][line]) for line, case in cases.items()}
        if len(kept := [*(each for each in rig.runs if each not in runs.values()), *runs.values()]) > MAX_RUNS:
            raise InputError(f"{source}: '{name}' has {len(kept)} runs, and the limit is {MAX_RUNS}. Keep fewer.")
        rig = rig.model_copy(update={"runs": kept, "source": f"Fitted to {source}."})
        fitted.setdefault("rigs", {})[name] = rig.model_dump(exclude_defaults=True, exclude={"name"})
        held_out[list(cases)] = [_without(runs[line], case, rig) for line, case in cases.items()]
        found[name] = list(_speeds(kept))
    table = table.assign(before_tokens_per_s=table["predicted_tokens_per_s"], held_out_tokens_per_s=held_out)
    return Fit(fitted, found, predictor.unit, Validation.of(LlamaRuns(fitted), table))


def _speeds(runs: list[Measured]) -> Iterator[str]:
    for test, name in TESTS.items():
        if ratios := [sum(each.usual) / each.seconds for each in runs if each.test == test]:
            yield f"{name} at {geometric_mean(ratios):.0%} of the usual speed"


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
