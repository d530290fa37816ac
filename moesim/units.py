"""Quantities at the edge. Inside moesim everything is seconds and bytes."""

import math
import re
from collections.abc import Mapping

from moesim.errors import InputError

_DECIMAL = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}

SIZES = {
    prefix + unit: scale * size
    for prefix, scale in (_DECIMAL | _BINARY).items()
    for unit, size in {"B": 1.0, "b": 0.125, "bit": 0.125}.items()
}
RATES = {unit + per: size for unit, size in SIZES.items() for per in ("/s", "ps")}
TIMES = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
FLOPS = {prefix + unit: scale for prefix, scale in _DECIMAL.items() for unit in ("FLOP/s", "FLOPS")}
FREQUENCIES = {"/s": 1.0, "/min": 1 / 60, "/h": 1 / 3600}
SHARES = {"%": 0.01}

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*")


def parse(value: object, units: Mapping[str, float], example: str) -> float:
    """Read a number with one of `units`. Letter case counts: `GB` is eight times `Gb`."""
    match = _QUANTITY.fullmatch(str(value))
    if not match:
        raise InputError(f"'{value}' is not a quantity. Write a number and a unit, such as '{example}'.")
    number, unit = float(match[1]), "".join(match[2].split())
    if not unit:
        raise InputError(f"'{value}' has no unit. Write it like '{example}'.")
    if unit[0] == ",":
        raise InputError(f"'{value}' has a comma. Write decimals with a point, and no thousands separator.")
    if unit not in units:
        same_letters = [f"'{each}'" for each in units if each.lower() == unit.lower()]
        mend = f"Letter case counts: write {' or '.join(same_letters)}." if same_letters else ""
        raise InputError(f"'{value}' has the wrong unit. {mend or f'Write it like {example!r}.'}")
    quantity = number * units[unit]
    if quantity < 0 or not math.isfinite(quantity):
        raise InputError(f"'{value}' must be finite and not negative.")
    return quantity


def size(value: object) -> int:
    """Bytes."""
    if (count := round(parse(value, SIZES, "24 GiB"))) > SIZES["PB"]:
        raise InputError(f"'{value}' is past the limit of 1 PB. Check its unit.")
    return count


def seconds(value: object) -> float:
    return parse(value, TIMES, "5 us")


def format_size(count: float) -> str:
    return _format(count, {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1.0})


def format_seconds(duration: float) -> str:
    return _format(duration, {"s": 1.0, "ms": 1e-3, "µs": 1e-6})


def format_span(duration: float) -> str:
    """For a stretch of the clock or the calendar."""
    return (
        _format(duration, {"days": 86_400.0, "h": 3600.0, "min": 60.0}) if duration >= 120 else format_seconds(duration)
    )


def _format(quantity: float, units: Mapping[str, float]) -> str:
    unit = next((unit for unit, scale in units.items() if abs(quantity) >= scale), list(units)[-1])
    return f"{quantity / units[unit]:.4g} {unit}"
