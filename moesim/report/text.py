"""Users' text and our numbers, made fit to show."""

import math
import re
from collections.abc import Container, Sequence
from pathlib import PurePath

from rich.cells import cell_len

from moesim.privacy import without_paths

CAUSE_NAMES = {
    "shared": "shared layers",
    "router": "router",
    "offload": "offload checks",
    "policy": "policies' decisions",
    "dispatch": "token sorting",
    "expert": "experts",
    "comm": "all-to-all",
    "transfer": "waiting for weights",
    "sync": "waiting for other GPUs",
    "idle": "idle",
}
_FILE = re.compile(r".+\.(safetensors|npy|npz|json|jsonl|csv|yaml)", re.IGNORECASE)


def printable(text: object) -> str:
    """Control characters are spelled out, so that a label cannot move a cursor or break a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def short_values(values: Sequence[str]) -> dict[str, str]:
    """How each of a key's swept values is shown: a file by its stem, if that tells them apart."""
    short = {value: PurePath(value).stem if _FILE.fullmatch(value) else _grouped(value) for value in values}
    distinct = len(set(short.values())) == len(short)
    return dict(zip(short, map(printable, short.values() if distinct else without_paths([*short])), strict=True))


def _grouped(value: str) -> str:
    """YAML reads 1e6 as 1000000.0."""
    return f"{int(float(value)):,}" if re.fullmatch(r"\d{5,15}(\.0)?", value) else value


def compact_counts(text: str) -> str:
    """With each long round count, such as 2,000,000, as 2M."""
    return re.sub(r"(?<=\d)(,000){1,3}(?![,.]?\d)", lambda zeros: "kMB"[len(zeros[0]) // 4 - 1], text)


def number(value: float, digits: int = 3) -> str:
    """With at least that many significant digits and no exponent; a dash if it is unknown."""
    if not math.isfinite(value):
        return "–"
    decimals = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def listed(names: Sequence[str], joined_by: str = "and") -> str:
    """Up to three by name."""
    shown = [*names[:2], f"{len(names) - 2} others"] if len(names) > 3 else names
    return f" {joined_by} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """A table's lines. The columns in `left` are set to the left, and the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, column: int) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column in left else gap + cell

    return ["   ".join(map(padded, row, range(len(row)))).rstrip() for row in rows]


def factor(value: float) -> str:
    return f"{value:.2f}×" if math.isfinite(value) else "–"


def percent(share: float) -> str:
    return f"{share:.1%}" if math.isfinite(share) else "–"
