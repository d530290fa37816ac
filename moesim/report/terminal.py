"""The ranking, as a terminal shows it. It is plain text, so no label can be taken for markup."""

import shutil
import textwrap
from collections.abc import Iterator

from rich.cells import cell_len

from moesim.report.columns import columns, remark
from moesim.report.ranking import Entry, Ranking, marked, routing_notices, synthetic_notice
from moesim.report.summary import summarise
from moesim.study.results import Results

_GAP = "  "
_RANK = 4  # columns before a policy's name
_NAME_ROOM = 24  # figures give way until names have this much; a longer name may take a line of its own


def print_results(results: Results) -> None:
    ranking, width = Ranking(results), min(max(shutil.get_terminal_size().columns, 60), 120)
    print(*_heading(ranking, width), "", *_table(ranking, width), "", *_summary(ranking, width), sep="\n")


def _heading(ranking: Ranking, width: int) -> list[str]:
    seeds = len(ranking.entries[0].records)
    about = [f"Ranked by mean {ranking.measure} ({ranking.meaning})", f"{seeds} seeds pooled" if seeds > 1 else ""]
    ranked_by = "; ".join(filter(None, [*about, synthetic_notice(ranking.entries)]))
    return [*_wrapped(ranking.title, width), *_wrapped(f"{ranked_by}.", width)]


def _table(ranking: Ranking, width: int) -> Iterator[str]:
    headings, rows, room = _figures(ranking, width)
    yield (" " * (_RANK + room) + headings[0]).rstrip()
    yield f"{' #':<{_RANK}}{'policy':<{room}}{headings[1]}"
    for point in ranking.points:
        if point.title:
            yield ""
            yield from _wrapped(marked(point.title, point.marks), width)
        for entry, below in zip(point.ranked, [*point.ranked[1:], None], strict=True):
            start = f"{entry.rank or '-':>2}".ljust(_RANK)
            if entry.ok and cell_len(entry.name) <= room:
                yield start + entry.name + " " * (room - cell_len(entry.name)) + rows[entry]
            else:
                yield from _wrapped(entry.name, width, start)
                yield from [" " * (_RANK + room) + rows[entry]] if entry.ok else []
            if entry.ok or not below or below.reason != entry.reason:  # a shared reason is given once
                yield from _wrapped(remark(entry), width, " " * (_RANK + 2))


def _summary(ranking: Ranking, width: int) -> Iterator[str]:
    summary = summarise(ranking)
    yield from _wrapped(" ".join([summary.answer, *summary.qualifiers]), width)
    yield ""
    yield from _wrapped(" ".join(summary.why), width, "why: ")
    yield from _wrapped(" ".join(summary.trust), width, "trust: ")
    for note in [*ranking.notes, *routing_notices([entry for entry in ranking.ran if entry.figure("misses")])]:
        yield from _wrapped(note, width, "note: ")


def _wrapped(text: str, width: int, start: str = "") -> list[str]:
    return textwrap.wrap(text, width, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False)


def _figures(ranking: Ranking, width: int) -> tuple[list[str], dict[Entry, str], int]:
    """The two lines of headings and each entry's figures, in as many columns as fit; and the room left for names."""
    longest = max(len("policy"), *(cell_len(entry.name) for entry in ranking.entries))
    lines = [""] * (2 + len(ranking.ran))
    for column in columns(ranking):
        cells = [*column.heading, *map(column.cell, ranking.ran)]
        size = max(map(len, cells))
        if _RANK + min(longest, _NAME_ROOM) + len(lines[0] + _GAP) + size <= width:
            lines = [line + _GAP + cell.rjust(size) for line, cell in zip(lines, cells, strict=True)]
    rows = dict(zip(ranking.ran, lines[2:], strict=True))
    return lines[:2], rows, min(longest, width - _RANK - len(lines[0]))
