"""What each kind of measurement provides: its columns, a prediction for a row, and the constants behind that."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from moesim.errors import InputError, suggest
from moesim.scenario.messages import explain
from moesim.system.spec import Presets

T = TypeVar("T")
FOLDER = "(folder)"  # a column for where each row's file lies, which is not for output
_BITS = {"bf16": 16, "fp16": 16, "bfloat16": 16, "float16": 16, "fp8": 8, "int4": 4.125, "mxfp4": 4.25, "nvfp4": 4.5}
_AS_WRITTEN = ("model", "quant", "override_tensor", "unmodelled")  # other columns are read in any letter case


def bits_of(name: str) -> float:
    """For each value in a format, with its scales."""
    if name not in _BITS:
        raise InputError(f"There is no weight format '{name}'. {suggest(name, _BITS)}")
    return _BITS[name]


class Constant(NamedTuple):
    """One figure of one preset."""

    kind: str
    preset: str
    field: str


class Row(BaseModel):
    """The columns that a prediction may read. The measured time is not among them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    folder: Path = Field(Path(), alias=FOLDER)

    @field_validator("*", mode="before")
    @classmethod
    def _any_case(cls, cell: Any, column: ValidationInfo) -> Any:
        return cell.lower() if isinstance(cell, str) and column.field_name not in _AS_WRITTEN else cell

    @classmethod
    def columns(cls) -> dict[str, type]:
        kinds, fields = {"string": str, "number": float}, cls.model_json_schema()["properties"]
        types = {name: field.get("anyOf", [field])[0].get("type") for name, field in fields.items() if name != FOLDER}
        return {name: kinds.get(each, int) for name, each in types.items()}


class Predictor:
    """Predicts one kind of table with one set of presets, and remembers the work that its rows share."""

    title: ClassVar[str]
    row: ClassVar[type[Row]]
    figure: ClassVar[str] = "ms"  # the X of its `measured_X` and `predicted_X`
    unit: ClassVar[str]  # what is held out whole
    held_together: ClassVar[tuple[str, ...]]  # the columns that name one such unit
    shown_by: ClassVar[tuple[str, ...]]  # the columns by which errors are summarised, if the table has them
    is_slow: ClassVar[bool] = False  # so a fit measures its slopes only once
    also: ClassVar[tuple[str, ...]] = ()  # each other X that is predicted, if the table has `measured_X`
    band: ClassVar[tuple[str, ...]] = ()  # the columns for the ends of a prediction's band

    def __init__(self, presets: Presets | None = None) -> None:
        self.presets = presets or {}
        self._known: dict[Hashable, Any] = {}

    def seconds(self, row: Any) -> float:
        """Raises InputError or ValidationError with the reason if there is no prediction."""
        raise NotImplementedError

    def predictions(self, row: Any, also: Sequence[str]) -> dict[str, float]:
        """By column."""
        return {"predicted_ms": 1e3 * self.seconds(row)}

    def constants(self, row: Any) -> list[Constant]:
        """Those that such a row can be used to fit."""
        raise NotImplementedError

    def stand_in(self, row: Any) -> Any:
        """A row that is quicker to predict, and whose time depends on the constants much as this one's does."""
        return row

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def parse(self, cells: dict[str, Any]) -> Any:
        filled = {name: cells[name] for name in (*self.row.model_fields, FOLDER) if name in cells}
        return self.row.model_validate({name: cell for name, cell in filled.items() if pd.notna(cell) and cell != ""})

    def predict(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table with each row's predictions, or else the `reason` why it has none."""
        also, nothing = self.also_in(table), dict[str, float]()

        def predicted(cells: dict[str, Any]) -> dict[str, float]:
            return self.predictions(self.parse(cells), also)

        rows, reasons = zip(*(attempt(partial(predicted, e), nothing) for e in table.to_dict("records")), strict=True)
        columns = [*(f"predicted_{name}" for name in (*also, self.figure)), *self.band]
        return table.assign(**pd.DataFrame(list(rows), table.index, columns, float), reason=reasons)

    @classmethod
    def also_in(cls, table: pd.DataFrame) -> tuple[str, ...]:
        return tuple(name for name in cls.also if f"measured_{name}" in table)


def attempt(predict: Callable[[], T], nothing: T) -> tuple[T, str]:
    """A prediction and no reason; or `nothing` and the reason."""
    try:
        return predict(), ""
    except ValidationError as error:
        place, cause = explain(error, Row, None)
        column = "".join(f"{part}: " for part in place[:1])
        return nothing, column + ("The cell is empty. Fill it." if error.errors()[0]["type"] == "missing" else cause)
    except InputError as error:
        return nothing, str(error)
