"""Predicting measurements of real hardware, and fitting the presets to them."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from moesim.accuracy.validation import published, request_log
from moesim.accuracy.validation.comparison import Fit, Validation
from moesim.accuracy.validation.fitting import fit_constants
from moesim.accuracy.validation.llama_runs import LlamaRuns
from moesim.accuracy.validation.reading import PREDICTORS, read_measurements
from moesim.accuracy.validation.rigs import fit_rigs
from moesim.errors import InputError
from moesim.scenario.own_presets import read_presets


def validate(
    path: Path | None = None,
    presets: Path | None = None,
    scenario: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Validation:
    """Predict a file of measurements, or the bundled ones. A log of requests needs the `scenario` of its server.

    `overrides` are keys of that scenario, or else columns that every row takes. It never fits.
    """
    own, overrides = read_presets(presets) if presets else {}, overrides or {}
    if not path:
        if scenario or overrides:
            raise InputError("--scenario and --set are for a file of measurements. To change a GPU, use --presets.")
        return Validation(published.TITLE, published.predict_published(presets), ("sweep",))
    if read := read_measurements(path, {} if scenario else overrides):
        if scenario:
            raise InputError(f"--scenario is for a log of requests, and {path} is not one. Leave it out.")
        return Validation.of(read[0](own), read[1])
    if not scenario:
        raise InputError(
            f"{path} is a log of requests, which does not say what served them. "
            "Add --scenario FILE, with the server's `model`, `hardware` and `workload.max_batch`."
        )
    changes = {**overrides, **({"presets": presets.absolute()} if presets else {})}
    return Validation(request_log.TITLE, request_log.predict_log(path, scenario, changes), ("figure",), averages=True)


def fit_files(
    paths: list[Path], presets: Path | None = None, fresh: bool = False, given: Mapping[str, Any] | None = None
) -> Iterator[Fit]:
    """Each fit builds on those before it, and servers come after kernels and links, since their times hold those."""
    own, tables = read_presets(presets) if presets else {}, {}
    for path in paths:
        if not (read := read_measurements(path, given or {})):
            raise InputError(f"{path} is a log of requests, which cannot be fitted. Give it to `moesim validate`.")
        tables[path] = read
    for predictor in PREDICTORS:
        if alike := {path: table for path, (kind, table) in tables.items() if kind is predictor}:
            table = pd.concat(
                each.set_axis([f"{line} of {path}" for line in each.index]) for path, each in alike.items()
            )
            fit = fit_rigs if predictor is LlamaRuns else partial(fit_constants, predictor)
            result = fit(table, own, " and ".join(path.name for path in alike), fresh)
            own = result.presets
            yield result
