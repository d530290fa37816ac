"""What every layout of measurements provides: its columns, a prediction for a row, and the constants behind that."""

from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from moesim.errors import InputError, suggest
from moesim.scenario.messages import explain
from moesim.system.spec import Presets

T = TypeVar("T")
FOLDER = "(folder)"  # a column for where each row's file lies, which is not for output
_BITS = {"bf16": 16, "fp16": 16, "bfloat16": 16, "float16": 16, "fp8": 8, "int4": 4.125, "mxfp4": 4.25, "nvfp4": 4.5}
_NAMES = (
    "gpu",
    "engine",
    "weights",
    "kv_cache",
    "collective",
    "attention_parallel",
    "experts_parallel",
    "prefill_attention_parallel",
    "prefill_experts_parallel",
    "dispatch",
    "average",
    "speculation",
    "test",
)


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

    @field_validator(*_NAMES, mode="before", check_fields=False)
    @classmethod
    def _any_case(cls, name: Any) -> Any:
        return str(name).lower()

    @classmethod
    def columns(cls) -> dict[str, type]:
        kinds, fields = {"string": str, "number": float}, cls.model_json_schema()["properties"]
        types = {name: field.get("anyOf", [field])[0].get("type") for name, field in fields.items() if name != FOLDER}
        return {name: kinds.get(each, int) for name, each in types.items()}


class Layout:
    """An instance predicts with one set of presets, and remembers the work that rows share."""

    title: ClassVar[str]
    row: ClassVar[type[Row]]
    figure: ClassVar[str] = "ms"  # the X of its `measured_X` and `predicted_X`
    unit: ClassVar[str]  # what is held out whole
    held_together: ClassVar[tuple[str, ...]]  # the columns that name one such unit
    shown_by: ClassVar[tuple[str, ...]]  # the columns by which errors are summarised, if the table has them
    is_slow: ClassVar[bool] = False  # so a fit measures its slopes only once
    also: ClassVar[tuple[str, ...]] = ()  # each X of `other`, for a table with `measured_X`

    def __init__(self, presets: Presets | None = None) -> None:
        self.presets = presets or {}
        self._known: dict[Hashable, Any] = {}

    def seconds(self, row: Any) -> float:
        """Raises InputError or ValidationError with the reason if there is no prediction."""
        raise NotImplementedError

    def other(self, row: Any, name: str) -> float:
        """One of `also`, for a row that has `seconds`."""
        raise NotImplementedError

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
        """The table with `predicted_ms`, or else the `reason` why there is none."""
        rows = table.to_dict("records")
        seconds, reasons = zip(*(attempt(partial(self._from_cells, cells)) for cells in rows), strict=True)
        others = {
            f"predicted_{name}": [
                np.nan if reason else self.other(self.parse(cells), name)
                for cells, reason in zip(rows, reasons, strict=True)
            ]
            for name in self.also
            if f"measured_{name}" in table
        }
        return table.assign(**others, predicted_ms=1e3 * np.array(seconds), reason=reasons)

    def _from_cells(self, cells: dict[str, Any]) -> float:
        return self.seconds(self.parse(cells))


def attempt(predict: Callable[[], T]) -> tuple[T | float, str]:
    """A prediction and no reason; or NaN and the reason."""
    try:
        return predict(), ""
    except ValidationError as error:
        place, cause = explain(error, Row, None)
        column = "".join(f"{part}: " for part in place[:1])
        return np.nan, column + ("The cell is empty. Fill it." if error.errors()[0]["type"] == "missing" else cause)
    except InputError as error:
        return np.nan, str(error)
