"""Results as every output reads them: policies ranked by time at each sweep point, with their seeds pooled."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from moesim.report.intervals import FEWEST, Blocks, Estimate, Sample, Statistic
from moesim.report.text import printable, short_values
from moesim.study import startup
from moesim.study.record import Record
from moesim.study.results import MARKS, Results
from moesim.study.trust import routing_trust

_LONG_START = re.compile(r"^(policies\..*|workload|model|hardware)\.")
_FIGURES = re.compile(r"\b\d[\d.,]*")
_TIE = 1e-9  # times that differ by a smaller share differ only by rounding


@dataclass(eq=False)
class Entry:
    """One policy at one sweep point. It is `ok` only if every seed ran: the survivors alone would flatter it."""

    label: str
    point: "Point" = field(repr=False)
    records: list[Record] = field(repr=False)
    _statistics: dict[tuple[str, str], Statistic] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return all(record.ok for record in self.records)

    @property
    def reason(self) -> str:
        failed = [record.row["status"] for record in self.records if not record.ok]
        some = f"With {len(failed)} of {len(self.records)} seeds: " if len(failed) < len(self.records) else ""
        return printable(some + failed[0]) if failed else ""

    @property
    def obstacle(self) -> str:
        """Why the scenario's engine would not start its layout."""
        return self.records[0].row.get(startup.COLUMN, "")

    @cached_property
    def marks(self) -> list[str]:
        return [mark for mark in MARKS if any(record.row.get(mark) for record in self.records)]

    @property
    def competes(self) -> bool:
        """A bound cannot be built, and a lossy policy pays in quality, so neither is given a rank."""
        return self.ok and not {"bound", "lossy"} & set(self.marks)

    @property
    def own_marks(self) -> list[str]:
        """Without `synthetic` where the whole point is, which the point's or the report's heading says."""
        return [mark for mark in self.marks if mark != "synthetic" or not self.point.synthetic]

    @property
    def name(self) -> str:
        return marked(self.label, self.own_marks)

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.name, self.point.title]))

    @property
    def gpus(self) -> int:
        return len(self.records[0].arrays["memory_bytes"])

    @property
    def scenario(self) -> dict[str, Any]:
        return self.records[0].scenario

    def choice(self, kind: str) -> dict[str, Any]:
        """The `name` and options of its policy of that kind; empty for the default."""
        return next(iter(self.scenario["policies"].values())).get(kind) or {}

    def figure(self, column: str) -> float:
        """A column of the results, as the mean over seeds; NaN if it is absent."""
        return float(np.array([record.row.get(column) for record in self.records], float).mean())

    def array(self, name: str) -> np.ndarray:
        """The mean over seeds."""
        return np.mean([record.arrays[name] for record in self.records], axis=0)

    @property
    def bottleneck(self) -> str:
        return Counter(record.row["bottleneck"] for record in self.records).most_common(1)[0][0]

    def sample(self, latency: str) -> Sample:
        """`latency` is `tpot` or `ttft`."""
        seconds, places, blocks = [], [], self.point.blocks[latency]
        for arrays in (record.arrays for record in self.records):
            seconds.append(arrays["token_seconds" if latency == "tpot" else "ttft_seconds"])
            if latency == "tpot" and not blocks.in_time:
                places.append((arrays["token_requests"] + 0.5) / len(arrays["ttft_seconds"]))
            else:
                places.append((np.arange(len(seconds[-1])) + 0.5) / max(len(seconds[-1]), 1))
        return Sample(seconds, places, blocks, fresh_seeds=not self.scenario["trace"]["file"])

    def statistic(self, which: str = "mean", latency: str = "") -> Statistic:
        """The `mean` or `p99`, in seconds, of `latency`: by default, the one that ranks."""
        key = (which, latency or self.point.latency)
        if key not in self._statistics:
            sample = self.sample(key[1])  # it is too large to keep, and slow to make twice
            self._statistics |= {("mean", key[1]): sample.mean(), ("p99", key[1]): sample.p99()}
        return self._statistics[key]

    @property
    def seconds(self) -> float:
        """What it is ranked by."""
        return self.statistic().value

    def milliseconds(self, which: str = "mean", latency: str = "") -> Estimate:
        return self.statistic(which, latency).estimate.times(1e3)

    def gain(self, other: "Entry | None" = None, which: str = "mean", latency: str = "") -> Statistic | None:
        """Its speed-up over `other`, by default the baseline; None if that could not run."""
        other = other or self.point.baseline
        return other.statistic(which, latency).over(self.statistic(which, latency)) if other.ok else None

    def speedup(self, which: str = "mean") -> Estimate:
        gain = self.gain(which=which)
        return gain.estimate if gain else Estimate(np.nan)

    def ties(self, other: "Entry", which: str = "mean") -> bool:
        """Whether their times are equal, or the interval of their ratio spans 1."""
        # In the scenario's order, so that the interval is that of the speed-up which is shown.
        first, second = (entry.statistic(which) for entry in sorted((self, other), key=self.point.entries.index))
        return math.isclose(first.value, second.value, rel_tol=_TIE) or first.over(second).estimate.spans(1)

    @cached_property
    def tied_with(self) -> list["Entry"]:
        """Of those that compete, if it does."""
        rivals = [other for other in self.point.entries if other.competes and other is not self]
        return [other for other in rivals if self.competes and self.ties(other)]

    @cached_property
    def rank(self) -> int | None:
        """One more than those that are faster and do not tie with it."""
        if not self.competes:
            return None
        faster = (other for other in self.point.entries if other.competes and other.seconds < self.seconds)
        return 1 + sum(other not in self.tied_with for other in faster)


@dataclass(eq=False)
class Point:
    """One combination of the swept values."""

    values: dict[str, str]  # for each swept key, as it is shown
    latency: str  # the one that ranks
    entries: list[Entry] = field(default_factory=list)  # in the scenario's order
    marks: list[str] = field(default_factory=list)  # `synthetic`, if its routing is and another point's is not

    @property
    def title(self) -> str:
        return setting(self.values)

    @property
    def baseline(self) -> Entry:
        return self.entries[0]

    @cached_property
    def ran(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.ok]

    @cached_property
    def synthetic(self) -> bool:
        return all("synthetic" in entry.marks for entry in self.entries)

    @cached_property
    def ranked(self) -> list[Entry]:
        """Those that compete, fastest first; then lossy policies; then bounds; then those that could not run."""

        def order(entry: Entry) -> tuple[bool, bool, int, float]:
            return "bound" in entry.marks, "lossy" in entry.marks, entry.rank or 0, float(f"{entry.seconds:.9e}")

        return sorted(self.ran, key=order) + [entry for entry in self.entries if not entry.ok]

    @cached_property
    def blocks(self) -> dict[str, Blocks]:
        """For each latency. All entries share those of the run that knows least, so that their draws are paired."""
        records = [record for entry in self.ran for record in entry.records]
        return {
            latency: min((_blocks(record, latency) for record in records), key=lambda each: (each.drawn, -each.pieces))
            for latency in ("tpot", "ttft")
        }


def _blocks(record: Record, latency: str) -> Blocks:
    arrays, of_tokens = record.arrays, latency == "tpot"
    requests, ends = len(arrays["ttft_seconds"]), arrays["token_ends"]
    batches = requests // max(record.row["peak_batch"], 1)
    if "routing_reuse" not in arrays:  # moesim 0.1.0 saved only whether routing was reused
        batches = 1 if any("routing was reused" in note for note in record.notes) else batches
        return Blocks.of(batches, (1, 1, requests), requests, 1, of_tokens)
    together = len(ends) / (1 + np.count_nonzero(np.diff(ends))) if len(ends) else record.row["peak_batch"]
    reuse = arrays["routing_reuse"][int(of_tokens)]
    return Blocks.of(batches, reuse, len(ends) if of_tokens else requests, max(together, 1), of_tokens)


class Ranking:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.title = printable(results.title)
        # A run that decodes nothing has no TPOT.
        self.latency = "tpot" if all(record.row["tokens"] for record in results.records if record.ok) else "ttft"
        self.measure = self.latency.upper()
        self.meaning = "time per output token" if self.latency == "tpot" else "time to first token"
        shown = {key: short_values([str(record.row[key]) for record in results.records]) for key in results.swept}
        grouped: dict[tuple[str, ...], dict[str, dict[int, Record]]] = {}
        for record in results.records:
            values = tuple(shown[key][str(record.row[key])] for key in results.swept)
            grouped.setdefault(values, {}).setdefault(record.row["policy"], {})[record.row["seed"]] = record
        self.points = []
        for values, policies in grouped.items():
            point = Point(dict(zip(map(printable, results.swept), values, strict=True)), self.latency)
            point.entries += [Entry(printable(label), point, [*seeds.values()]) for label, seeds in policies.items()]
            self.points.append(point)
        if not all(point.synthetic for point in self.points):
            for point in self.points:
                point.marks = ["synthetic"] * point.synthetic
        self.entries = [entry for point in self.points for entry in point.entries]
        self.ran = [entry for entry in self.entries if entry.ok]
        self.labels = list(dict.fromkeys(entry.label for entry in self.entries))

    def has(self, column: str) -> bool:
        return any(np.isfinite(entry.figure(column)) for entry in self.ran)

    @property
    def varies_batching(self) -> bool:
        """If so, TPOT alone misleads: a prompt that is held back pays in TTFT."""
        return any(entry.choice("batching") != self.ran[0].choice("batching") for entry in self.ran)

    @property
    def has_arrivals(self) -> bool:
        return any(entry.scenario["workload"]["arrivals"] for entry in self.ran)

    @cached_property
    def notes(self) -> list[str]:
        """Each once, with the policies and sweep points that it is about, unless that is all of them.

        A sweep repeats a note with other figures. Only the first of those is given.
        """
        about: dict[tuple[str, int], dict[Entry, str]] = {}
        for entry in self.entries:
            for record in entry.records:
                alike = Counter[str]()  # one run's notes all stay, even if only their figures differ
                for note in record.notes:
                    alike[words := _FIGURES.sub("", note)] += 1
                    about.setdefault((words, alike[words]), {}).setdefault(entry, printable(note))
        notes = [self._scoped(each) for each in about.values()]
        texts = (record.arrays.get("routing_reuse", np.full((2, 3), FEWEST))[1, 2] for record in self.results.records)
        if min(texts) < FEWEST and any(point.blocks[self.latency].in_time for point in self.points if point.ran):
            notes.append(
                f"Fewer than {FEWEST} of the trace's requests were replayed, so the intervals compare stretches of "
                "their tokens. Other texts may differ by more."
            )
        return notes

    def _scoped(self, notes: dict[Entry, str]) -> str:
        first = next(iter(notes.values()))
        same = [entry for entry, note in notes.items() if note == first]
        labels, points = list(by_label(same)), {entry.point for entry in same}
        scope = labels if len(labels) < len(self.labels) else []
        if len(points) < len(self.points):
            scope.append(same[0].point.title if len(points) == 1 else f"at {len(points)} sweep points")
        others = " Other runs have this note with other figures, in `results.csv`."
        return f"{', '.join(scope)}: " * bool(scope) + first + others * (len(same) < len(notes))


def by_label(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Each policy's entries, with the policies in the scenario's order."""
    grouped: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.point.entries.index(entry)):
        grouped.setdefault(entry.label, []).append(entry)
    return grouped


def marks_of(entries: Iterable[Entry]) -> list[str]:
    """Those that any of them has."""
    found = {mark for entry in entries for mark in entry.own_marks}
    return [mark for mark in MARKS if mark in found]


def marked(label: str, marks: list[str]) -> str:
    return f"{label} ({', '.join(marks)})" if marks else label


def short_keys(keys: list[str]) -> list[str]:
    """Long keys lose their start, if they can still be told apart."""
    short = [_LONG_START.sub("", key) if len(keys) > 1 or key.startswith("policies.") else key for key in keys]
    return short if len(set(short)) == len(short) else keys


def setting(values: dict[str, str]) -> str:
    """As in "concurrency = 8, experts = 25%"."""
    return ", ".join(f"{key} = {value}" for key, value in zip(short_keys([*values]), values.values(), strict=True))


def synthetic_notice(entries: list[Entry]) -> str:
    synthetic = ["synthetic" in entry.marks for entry in entries]
    return "" if not any(synthetic) else "synthetic routing" if all(synthetic) else "partly synthetic routing"


def routing_notices(entries: list[Entry]) -> list[str]:
    """What their synthetic routing is worth, and how to see what its spread does to the times."""
    origins = (routing_trust(entry.records[0].provenance) for entry in entries)
    notices = [printable(origin) for origin in dict.fromkeys(origins) if origin]
    made = [entry.scenario["trace"] for entry in entries if entry.figure("hit_rate_spread") > 0]
    if made and not any(each["file"] or each["synthetic"]["locality"] for each in made):
        notices[-1] += " To see what that does to the times, sweep `trace.locality` over [-0.7, 0, 0.7]."
    return notices
