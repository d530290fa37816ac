"""Files of real arrivals. A number is a time only if something says its unit, since a guess can be 1,000× off."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from moesim.engine.requests import Schedule
from moesim.errors import InputError, located
from moesim.system.deployment import CLOCK_UNITS, MAX_REQUEST_TOKENS, MAX_REQUESTS
from moesim.tables import HEADER_LINES, Column, key, open_table, read_table, to_numbers
from moesim.text import open_text
from moesim.units import format_span

MAX_BYTES = 1_000_000_000
_TOO_LONG = f"{{}} is past the limit of {MAX_REQUESTS:,} requests or {MAX_BYTES:,} bytes. Keep a part of it."
_LENGTHS = {
    "prompt_tokens": Column(
        int, ("ContextTokens", "input_length", "input_toks", "input_tokens", "Request tokens", "num_prefill_tokens")
    ),
    "output_tokens": Column(
        int, ("GeneratedTokens", "output_length", "output_toks", "Response tokens", "num_decode_tokens")
    ),
}
_TIMES = ("arrival", "arrival_time", "arrived_at", "timestamp", "time")
_SPELLINGS = {"s": ("s", "sec", "seconds"), "ms": ("ms", "milliseconds"), "us": ("us", "μs"), "ns": ("ns",)}
_UNIT_OF = {  # by the key of a column's name, the most telling first
    **{key(name + spelling): unit for name in _TIMES for unit in _SPELLINGS for spelling in _SPELLINGS[unit]},
    "seconds": "s",
    **dict.fromkeys(map(key, _TIMES)),
}
# Dates that cannot be misread though their year is last: 16.11.2023, 16 Nov 2023, Thu, Nov 16, 2023
_YEAR_LAST = (
    r"(\d\d?\.(0?\d|1[0-2])\.|([A-Za-z]{3},? )?(\d\d?[ -][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[ -])\d{4}"
    r",? [\d:.]+( [AP]M| UTC| GMT| [-+]\d{4})?"
)
_BLOCK_TOKENS = (512, *(2**power for power in range(15)))  # Mooncake's first
_MOONCAKE = {"timestamp", "inputlength", "outputlength"}
_UNIX_SECONDS, _SPREADSHEET_DAYS = (1.4e9, 2.2e9), (41_700, 51_000)  # 2014 to 2039
_MOST_PER_SECOND = 500  # a long file that is denser than this in Mooncake's milliseconds is more likely in seconds


def read_arrivals(path: Path, unit: str | None = None) -> Schedule:
    """`unit` is that of times that are numbers. Dates need none."""
    if _is_too_long(path):  # a week of Azure's is gigabytes, so this comes before parsing
        raise InputError(_TOO_LONG.format(path))
    known = {*_UNIT_OF, *(key(each) for name, column in _LENGTHS.items() for each in (name, *column.aliases))}
    header = {key(name): name for name in open_table(path, lambda name: key(name) in known).names}
    name = next((header[each] for each in _UNIT_OF if each in header), None)
    if name is None:
        raise InputError(f"{path}: there is no column of times. Add `timestamp` for dates, or `arrival_s` for seconds.")
    table = read_table(path, {name: Column(str), **_LENGTHS, "hash_ids": Column(object, optional=True)})
    if len(table) > MAX_REQUESTS:
        raise InputError(_TOO_LONG.format(path))
    if (moments := _dates(table[name], compact=not unit)) is not None:
        seconds = (moments - moments.min()).dt.total_seconds()
    else:
        with located(path):
            times = to_numbers(table[name])
        _refuse(path, ~np.isfinite(times), "the time is not finite")
        seconds = (times - times.min()) * CLOCK_UNITS[unit or _unit(path, name, times, header.keys() >= _MOONCAKE)]
    lengths = table[list(_LENGTHS)]
    _refuse(
        path,
        seconds.isna(),
        "the time must be a date with its year first, such as 2023-11-16 18:17:03.97",
        "Give the whole column that form",
    )
    _refuse(
        path, ((lengths < 0) | (lengths > MAX_REQUEST_TOKENS)).any(axis=1), "a length is negative or past the limit"
    )
    _refuse(path, (lengths == 0).all(axis=1), "the request has no tokens")
    order = seconds.to_numpy().argsort(kind="stable")
    prompts, outputs = lengths.to_numpy(np.int64)[order].T
    blocks = _blocks(path, table["hash_ids"].iloc[order], prompts) if "hash_ids" in table else (None, 0)
    return Schedule(seconds.to_numpy(float)[order], prompts, outputs, *blocks)


def _is_too_long(path: Path) -> bool:
    size = lines = 0
    with open_text(path) as file:
        while size <= MAX_BYTES and (block := file.read(1 << 23)):
            size, lines = size + len(block), lines + block.count("\n")
    return size > MAX_BYTES or lines > MAX_REQUESTS + HEADER_LINES


def _blocks(path: Path, cells: pd.Series, prompts: np.ndarray) -> tuple[list[list[str]] | None, int]:
    """Each prompt's hashes, and the tokens that one stands for: the power of two that fits their number."""
    hashes = [re.findall(r"[-.\w]+", str(cell)) for cell in cells.fillna("")]
    counts = np.array([len(each) for each in hashes])
    if not counts.any():
        return None, 0
    misfits = {
        size: (counts > 0) & (counts != prompts // size) & (counts != -(-prompts // size)) for size in _BLOCK_TOKENS
    }
    size = min(misfits, key=lambda each: misfits[each].sum())
    _refuse(path, pd.Series(misfits[size], cells.index), f"`hash_ids` must have one id for each {size} prompt tokens")
    return hashes, size


def unix_unit(times: pd.Series) -> str | None:
    """The unit in which all these numbers are Unix times of our era, if there is one."""
    units = ("s", "ms", "us", "ns")
    return next((unit for unit in units if (times * CLOCK_UNITS[unit]).between(*_UNIX_SECONDS).all()), None)


def _dates(cells: pd.Series, compact: bool) -> pd.Series | None:
    """None if the cells are numbers. With `compact`, digits that all spell a date and time are one: 20231106233000."""
    if compact and cells.str.fullmatch(r"20\d{10}(\d\d(\.?\d+)?)?").all():
        text = cells.str[:8] + "T" + cells.str[8:].str.replace(r"^(\d{6})\.?(\d)", r"\1.\2", regex=True)
        moments = pd.to_datetime(text, format="ISO8601", errors="coerce")
        return moments if moments.notna().all() else None
    if cells.str.fullmatch(_YEAR_LAST).all():
        return pd.to_datetime(cells, format="mixed", dayfirst=True, errors="coerce", utc=True)
    if not cells.head(100).str.contains(r"\d[-/:T]\d").any():
        return None
    zones = cells.str.extract(r"(?<=\d) ?([A-Z]{3,5})$", expand=False)
    if zones.nunique(dropna=False) == 1 and zones.notna().all():  # only differences count, so one zone is as another
        cells = cells.str.replace(r" ?[A-Z]+$", "", regex=True)
    cells = cells.str.replace(r" ?(UTC|GMT)", "", regex=True).str.replace(r"(:\d\d),", r"\1.", regex=True)
    return pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)


def _unit(path: Path, name: str, times: pd.Series, is_mooncake: bool) -> str:
    """From the column's name, the size of Unix times, or Mooncake's layout."""
    named, unix, span = _UNIT_OF[key(name)], unix_unit(times), times.max() - times.min()
    if name.casefold().endswith(tuple(f"{each}s" for each in _TIMES)):  # `timestamps` is a plural
        named = None
    if (unit := named or unix) and unix in (None, unit):
        return unit
    is_dense = len(times) > 100 and len(times) > _MOST_PER_SECOND * span / 1000
    if not span or (not unit and is_mooncake and (times % 1 == 0).all() and times.max() < 1e10 and not is_dense):
        return "ms"
    cause = f"is named for {named}, but holds what look like Unix times in {unix}" if named else "does not say its unit"
    likely = unix or ("days" if times.between(*_SPREADSHEET_DAYS).all() else "s")
    spans = (f"{format_span(span * CLOCK_UNITS[each])} if it is {each}" for each in dict.fromkeys((likely, "s", "ms")))
    raise InputError(
        f"{path}: '{name}' {cause}. Its {len(times):,} requests span {', '.join(spans)}. Name the unit in `workload`, "
        f"as in `arrivals: {{file: FILE, unit: {likely}}}`, or add `--set workload.arrivals.unit={likely}`. "
        f"The units are {', '.join(CLOCK_UNITS)}; a spreadsheet's day numbers are days."
    )


def _refuse(path: Path, bad: pd.Series, cause: str, mend: str = "Mend or remove the row") -> None:
    if bad.any():
        raise InputError(f"{path}, line {bad.idxmax()}: {cause}. {mend}.")
