"""The errors of the measured servers that are most like a system. `benchmarks/servers.py` writes their table."""

import csv
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from moesim.system.servers import sites_of
from moesim.system.system import System

TABLE = "known_errors.csv"
_WORDS = {"family": "model family", "gpu": "GPU", "engine": "engine", "layout": "layout"}
# TPOT's median error with no row of that family, architecture or engine in the fit, as in docs/findings/accuracy.md.
_UNSEEN = {"family": "7 to 16%", "gpu": "7 to 41%", "engine": "10 to 16%"}
_SPLIT = "Over all split fleets, time to first token has had a median error of 49%, or 63% with data-parallel decode."


class Kind(NamedTuple):
    family: str
    gpu: str
    engine: str
    layout: str

    @classmethod
    def of(cls, system: System) -> "Kind":
        """The layout is that of the servers that decode."""
        site = next(site for site in sites_of(system) if site.pool.role != "prefill")
        attention = "data" if site.stages[0].system.groups > 1 else "tensor"
        layout = f"{'split ' * (site.pool.role == 'decode')}{'pipelined ' * (len(site.stages) > 1)}{attention}-parallel"
        return cls(system.model.family, system.hardware.gpu[0].name, system.engine.name, layout)


def nearest_errors(system: System) -> Iterator[str]:
    """Sentences on whether such a system was validated, and with what error."""
    kind, stack, table = Kind.of(system), system.hardware.gpu[0].stack.name, _table()

    def likeness(row: dict[str, str]) -> tuple[float, int]:
        same = sum(row[name] == value for name, value in kind._asdict().items())
        return same + 0.5 * (row["stack"] == stack), int(row["rows"])

    row = max(table, key=likeness)
    if differs := [name for name, value in kind._asdict().items() if row[name] != value]:
        unseen = [name for name in differs if all(each[name] != getattr(kind, name) for each in table)]
        lacks = f"no measured server has its {' or '.join(_WORDS[name] for name in unseen)}"
        lacks = lacks if unseen else "few measured servers, or none, have its family, GPU, engine and layout together"
        others = [f"{_UNSEEN[name]} for an unseen {_WORDS[name]}" for name in unseen if name in _UNSEEN]
        guide = f" TPOT's median error has been {', and '.join(others)}." if others else ""
        yield f"This is outside what was validated, so expect more error: {lacks}.{guide}"
    which = "the most similar" if differs else "such"
    yield (
        f"On {row['rows']} measurements of {which} real servers ({row['family']} on "
        f"{row['gpu']} with {row['engine']}, {row['layout']}), each left out of the fit, the median error is "
        f"{row['tpot']}% for time per output token and {row['ttft']}% for time to first token."
    )
    if "layout" in differs and kind.layout.startswith("split"):
        yield _SPLIT


@cache
def _table() -> list[dict[str, str]]:
    return list(csv.DictReader(files(__package__).joinpath(TABLE).read_text(encoding="utf-8").splitlines()))
