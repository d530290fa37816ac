"""Predictions beside measurements, and the errors between them: as they stand, and around a fit."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from moesim.accuracy.validation import published
from moesim.accuracy.validation.base import FOLDER, Predictor
from moesim.errors import InputError
from moesim.tables import key

_RESULTS = ("measured", "predicted", "lowtokens", "hightokens", "reason", "errorpercent")  # how such columns begin


@dataclass(frozen=True)
class Validation:
    """`table` has every row that was read, by its line, with `measured_X`, `predicted_X` and `reason`."""

    title: str
    table: pd.DataFrame
    by: tuple[str, ...]  # the columns that group its rows
    averages: bool = False  # whether the mean of a group's times means anything
    also: tuple[str, ...] = ()  # each other X that has `measured_X` and `predicted_X`
    ignored: tuple[str, ...] = ()  # the file's columns that no prediction reads
    figure: str = "ms"  # the X that is compared
    has_band: bool = False

    @classmethod
    def of(cls, predictor: Predictor, rows: pd.DataFrame) -> Self:
        read = {*predictor.row.columns(), FOLDER}
        return cls(
            predictor.title,
            predictor.predict(rows).drop(columns=FOLDER),
            predictor.shown_by,
            also=predictor.also_in(rows),
            ignored=tuple(name for name in rows if name not in read and not key(name).startswith(_RESULTS)),
            figure=predictor.figure,
            has_band=bool(predictor.band),
        )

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
            totals = table["family"] + ", in all" if self.is_published else "all rows"
            table = pd.concat([table, table.assign(group=totals)])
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


@dataclass(frozen=True)
class Fit:
    presets: dict[str, dict[str, dict[str, Any]]]  # those that it began with, and what it found over them
    found: dict[str, list[str]]  # in words, by preset
    unit: str  # what was held out whole
    validation: Validation  # with the stages `before`, `predicted`, and `held_out` from a fit without the row's unit


def fittable(table: pd.DataFrame, figure: str, source: str) -> pd.Series:
    """Whether each row of a predicted table has both figures. Some must."""
    usable = table[f"predicted_{figure}"].notna() & table[f"measured_{figure}"].between(0, np.inf, "neither")
    if not usable.any():
        reason = next(filter(None, table["reason"]), f"Each row needs a `measured_{figure}` above zero.")
        raise InputError(f"{source}: no row can be fitted. {reason}")
    return usable
