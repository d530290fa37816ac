"""Which column of a home-made table is which, and the ids and weights in its cells."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from moesim.errors import InputError, suggest
from moesim.tables import Column, Table, key, open_table, refuse
from moesim.trace.importers.evidence import names_twice
from moesim.trace.importers.roles import ROLES, by_role, role_of, without_reprs
from moesim.trace.trace import MAX_EXPERTS, MAX_TOP_K, NO_EXPERT

_NUMBERED = re.compile(  # such as expert_0, top1, layer3 and l3_e0
    r"(?:(?:l|layer)[\W_]*(?P<layer>[0-9]{1,4}))?[\W_]*"
    r"(?:(?:e|k|exp|top|topk|slot|expert|expert.?id|top.?k.?id)?[\W_]*(?P<slot>[0-9]{1,3}))?(?:[\W_]*(?:experts?|ids?))?",
    re.IGNORECASE,
)
_BREAK = -(2**40)  # parts the lists, so that a whole column is parsed in one call
_SEPARATORS = str.maketrans(dict.fromkeys("[](){},;|'", " "))
_INNER_BREAK = re.compile(r"\]\s*,?\s*\[")


class UnknownColumns(InputError):
    """No column is known to hold experts."""


@dataclass(frozen=True)
class Columns:
    table: Table
    names: dict[str, str]  # for each role that has a column
    numbered: dict[str, tuple[int | None, int | None]]  # columns of ids that are named for a layer, a slot or both
    given: Mapping[str, str]  # by the user

    @classmethod
    def find(cls, path: Path, given: Mapping[str, str]) -> Self:
        for role in given.keys() - ROLES.keys():
            raise InputError(f"--column: '{role}' is not a role. {suggest(role, ROLES)}")
        named = set(map(key, given.values()))
        table = open_table(path, lambda name: bool(role_of(name) or key(name) in named or _place(name)))
        names = by_role(table.names, given)
        for name in (name for role, name in given.items() if name and role not in names):
            raise InputError(f"--column: there is no column '{name}'. {suggest(name, table.names[:50])}")
        places = {} if "experts" in names else {name: _place(name) for name in table.names}
        numbered = {name: place for name, place in places.items() if place and name not in names.values()}
        if "experts" not in names and not numbered:
            raise UnknownColumns
        if (
            len(set(numbered.values())) < len(numbered)
            or len({(a is None, b is None) for a, b in numbered.values()}) > 1
        ):
            raise InputError(f"the columns {', '.join(numbered)[:200]} clash. Name each like 'layer0_expert0'.")
        return cls(table, names, numbered, given)

    def fit(self, records: Iterable[Any]) -> bool:
        """Whether JSON records are all rows of one token, with no more nesting than a list for each layer."""
        deepest = 1 if "layer" in self.names or self.numbered else 2
        names, count = {key(name) for name in self.numbered or [self.names["experts"]]}, 0
        depths, lengths = set[float](), set[int]()
        for record in records:
            cells = [cell for name, cell in record.items() if key(name) in names] if isinstance(record, dict) else []
            if not cells or (depth := max(map(_depth, cells))) > deepest:
                return False
            depths.add(depth)
            if depth == 2:
                lengths.add(len(cells[0]))
            elif isinstance(cells[0], list) and len(cells[0]) >= 4 and names_twice(cells[0]):
                return False
            count += 1
        return len(depths) == 1 >= len(lengths) and (count > 1 or not self.numbered)

    @property
    def wanted(self) -> dict[str, Column]:
        """What to ask the table for, by the file's own names."""
        kinds = {"request": Column(str), "weights": Column(object, optional=True)}
        wanted = {name: kinds.get(role, Column(object)) for role, name in self.names.items()}
        return wanted | dict.fromkeys(self.numbered, Column(object, optional=True))

    @property
    def note(self) -> str:
        """Which columns were read and which were not, since one with an unusual name may matter."""
        used = [f"{role}={name}" for role, name in sorted(self.names.items())]
        used += [f"experts in {len(self.numbered)} columns"] * bool(self.numbered)
        others = ", ".join(name for name in self.table.names if name and name not in self.wanted)[:200]
        mend = f" Not read: {others}. If one gives the request, token or layer, name it with --column."
        return f"Columns read: {', '.join(used)}.{mend if others else ''}"

    def numbers(
        self, rows: pd.DataFrame, role: str, convert: Callable[[Any], int | None], absent: int = 0
    ) -> np.ndarray:
        """A role's column as numbers, converting each distinct cell once."""
        if role not in self.names:
            return np.full(len(rows), absent)
        cells = rows[self.names[role]]
        codes, distinct = pd.factorize(cells.astype(str) if cells.dtype == object else cells)
        numbers = np.array([-1 if (n := convert(cell)) is None else n for cell in distinct.tolist()], np.int64)[codes]
        refuse(numbers < 0, cells, f"is not a {role}. Mend it, or name the right column with --column {role}=NAME")
        return numbers

    def ids(self, rows: pd.DataFrame) -> dict[int | None, np.ndarray]:
        """`[rows, k]` for each layer that a row holds. The layer is None if a row holds just one."""
        if not self.numbered:
            return lists(rows[self.names["experts"]], int)
        layers = dict[int | None, list[np.ndarray]]()
        for name, (layer, _) in sorted(self.numbered.items(), key=lambda item: (item[1][0] or 0, item[1][1] or 0)):
            layers.setdefault(layer, []).extend(lists(rows[name], int).values())
        return {layer: np.hstack(slots) for layer, slots in layers.items()}


def lists(cells: pd.Series, kind: type) -> dict[int | None, np.ndarray]:
    """Cells of a number, a list, or a list for each layer, as `[rows, k]` by layer. Gaps hold −1."""
    if cells.dtype.kind in "iuf":
        return {None: _checked(cells.to_numpy(na_value=NO_EXPERT)[:, None], cells, kind)}
    text = [cell if isinstance(cell, str) else str(cell) for cell in cells.to_numpy(object, na_value="")]
    layers = len(_INNER_BREAK.findall(text[0])) + 1
    if layers > 1:
        refuse(np.array([cell.count("[") != layers + 1 for cell in text]), cells, f"does not list {layers} layers")
    values = _parse(text, kind)
    ends = np.flatnonzero(values == _BREAK)
    if len(ends) != len(text) * layers:
        bad = [np.count_nonzero(_parse([cell], kind) == _BREAK) != layers for cell in text]
        refuse(np.array(bad), cells, f"is not {'whole ' * (kind is int)}numbers, alone or in a list like the first")
    counts = np.diff(ends, prepend=-1) - 1
    refuse((counts > MAX_TOP_K).reshape(len(text), layers).any(axis=1), cells, "is too long a list")
    padded = np.full((len(counts), max(1, counts.max())), NO_EXPERT, kind)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = values[values != _BREAK]
    padded = _checked(padded.reshape(len(text), -1), cells, kind).reshape(len(text), layers, -1)
    return {layer if layers > 1 else None: padded[:, layer] for layer in range(layers)}


def _depth(cell: Any) -> float:
    """Of nested lists of ids. Objects and pairs with weights are no table's cells."""
    if isinstance(cell, list):
        return 1 + max(map(_depth, (*cell[:1], *cell[-1:])), default=0)
    return np.inf if isinstance(cell, dict) or (isinstance(cell, float) and not cell.is_integer()) else 0


def _parse(text: list[str], kind: type) -> np.ndarray:
    """All the numbers, with a break after each list. Nothing, if one is not a number."""
    joined = _INNER_BREAK.sub(f" {_BREAK} ", without_reprs(f" {_BREAK} ".join([*text, ""])))
    if kind is int and "." in joined:  # pandas writes 3.0 for a column that has a gap
        joined = re.sub(r"\.0\b", "", joined)
    try:
        return np.fromstring(joined.translate(_SEPARATORS), kind, sep=" ")
    except ValueError:
        return np.zeros(0, kind)


def _checked(values: np.ndarray, cells: pd.Series, kind: type) -> np.ndarray:
    valid = (values >= NO_EXPERT) & (values < MAX_EXPERTS)
    refuse(~valid.all(axis=1), cells, f"is outside 0 to {MAX_EXPERTS - 1}")
    converted: np.ndarray = values.astype(kind)
    refuse((converted != values).any(axis=1), cells, "is not a whole number")
    return converted


def _place(name: str) -> tuple[int | None, int | None] | None:
    match = _NUMBERED.fullmatch(name)
    if not match or not name[:1].isalpha() or not any(match.groups()):
        return None
    layer, slot = (None if number is None else int(number) for number in match.groups())
    return layer, slot
