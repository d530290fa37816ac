"""Predictions beside measurements, and the errors between them. Nothing here fits."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moesim.accuracy.validation import published, request_log
from moesim.accuracy.validation.base import FOLDER
from moesim.accuracy.validation.reading import read_measurements, unread_columns
from moesim.errors import InputError
from moesim.scenario.own_presets import read_presets


@dataclass(frozen=True)
class Validation:
    """`table` has every row that was read, by its line, with `measured_X`, `predicted_X` and `reason`."""

    title: str
    table: pd.DataFrame
    by: tuple[str, ...]  # the columns that group its rows
    averages: bool = False  # whether the mean of a group's times means anything
    also: tuple[str, ...] = ()  # each other X that has `measured_X` and `predicted_X`
    unread: tuple[str, ...] = ()  # the file's columns that no prediction heeds
    figure: str = "ms"  # that X

    def errors(self, stage: str = "predicted", figure: str = "") -> pd.Series:
        """Signed percentages; NaN where either figure is missing."""
        measured, predicted = (self.table[f"{each}_{figure or self.figure}"] for each in ("measured", stage))
        return 100 * (predicted / measured.where(np.isfinite(measured) & (measured > 0)) - 1)

    def other_errors(self) -> dict[str, pd.Series]:
        """Of the other figures that were both measured and predicted."""
        errors = {name: self.errors(figure=name).dropna() for name in self.also}
        return {name: each for name, each in errors.items() if len(each)}

    def bands(self) -> pd.DataFrame:
        """For each of llama.cpp's tests, in percent: the median error, its bias, and the rows that the band holds."""
        table = self.compared()
        held = table[f"measured_{self.figure}"].between(table[f"low_{self.figure}"], table[f"high_{self.figure}"])
        tests = table.assign(size=table["error"].abs(), held=100.0 * held).groupby(table["test"].str.lower())
        return tests.agg(median=("size", "median"), bias=("error", "median"), held=("held", "mean"))

    @property
    def is_published(self) -> bool:
        """Only then are `family`, `sweep`, `setting` and `is_fitted` our columns, and not a user's."""
        return self.title == published.TITLE

    def compared(self, stage: str = "predicted") -> pd.DataFrame:
        """The rows that test the model, with their `error` and `group`. A row that chose a constant does not."""
        table = self.table.assign(error=self.errors(stage), group=self.groups).dropna(subset="error")
        return table[~table["is_fitted"]] if self.is_published else table

    def summary(self, stage: str = "predicted") -> pd.DataFrame:
        """Absolute errors in percent, by group and in all."""
        table = self.compared(stage)
        table = table.assign(error=table["error"].abs())
        if not self.averages:
            totals = table["family"] if self.is_published else "rows"
            table = pd.concat([table, table.assign(group="all " + totals)])
        groups = table.groupby("group", sort=False)
        summary = groups["error"].agg(rows="size", median="median", mean="mean", worst="max")
        if self.averages:
            measured, predicted = groups["measured_ms"].mean(), groups[f"{stage}_ms"].mean()
            summary = summary.assign(measured=measured, predicted=predicted, bias=100 * (predicted / measured - 1))
        return summary

    @property
    def groups(self) -> pd.Series:
        names = self.table.filter(self.by).astype(str)
        if "model" in names:  # a path ends with the model's name
            names["model"] = names["model"].str.replace(r"^.*[/\\](?!config.json$|$)", "", regex=True)
        return pd.Series([" ".join(map(str, row)) for row in names.to_numpy()], self.table.index)


def validate(
    path: Path | None = None,
    presets: Path | None = None,
    scenario: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Validation:
    """Predict a file of measurements, or the bundled ones. A log of requests needs the `scenario` of its server.

    `overrides` are keys of that scenario, or else columns that every row takes.
    """
    own = read_presets(presets) if presets else {}
    read = read_measurements(path, {} if scenario else overrides or {}) if path else None
    if path and not read:
        if not scenario:
            raise InputError(
                f"{path} is a log of requests, which does not say what served them. "
                "Add --scenario FILE, with the server's `model`, `hardware` and `workload.max_batch`."
            )
        changes = {**(overrides or {}), **({"presets": presets.absolute()} if presets else {})}
        return Validation(request_log.TITLE, request_log.predict_log(path, scenario, changes), ("figure",), True)
    if scenario or (overrides and not read):
        raise InputError("--scenario is for a log of requests, and --set for a file. To change a GPU, use --presets.")
    if read:
        layout, rows = read
        table = layout(own).predict(rows).drop(columns=FOLDER)
        also, unread = (name for name in layout.also if f"measured_{name}" in table), unread_columns(rows, layout)
        return Validation(layout.title, table, layout.shown_by, False, tuple(also), tuple(unread), layout.figure)
    return Validation(published.TITLE, published.predict_published(presets), ("sweep",))
