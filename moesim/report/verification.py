"""What `moesim calibrate` and `moesim verify` print."""

from collections.abc import Iterator
from itertools import islice
from statistics import median

from moesim.accuracy.execution.calibration import ENGINE, MACHINE, Calibration
from moesim.accuracy.verify import TPOT, Check, Verification
from moesim.report.ranking import marked
from moesim.report.text import aligned, number, percent, printable
from moesim.units import format_seconds

_BUSY = 0.05  # of the time spent waiting for a core
_HEADINGS = (
    ["", "TPOT", "TPOT", "", "rank", "rank", "hits", "hits"],
    ["  policy", "measured", "predicted", "error", "meas.", "pred.", "meas.", "pred."],
)


def calibration_lines(calibration: Calibration) -> Iterator[str]:
    presets, timings = calibration.presets, calibration.timings
    gpu, link, engine = presets["gpus"][MACHINE], presets["links"][MACHINE], presets["engines"][ENGINE]
    yield f"Measured on {printable(gpu['name'])}"
    yield f"  matrix rate   {gpu['flops']}"
    yield f"  memory rate   {gpu['bandwidth']}"
    yield f"  copies        {link['bandwidth']} after {link['latency']}: {format_seconds(timings.copy)} an expert"
    yield f"  bookkeeping   {engine['offload']} a layer"
    yield ""
    yield f"One expert in the {engine['name']}"
    times = {tokens: (seconds, calibration.fitted[tokens]) for tokens, seconds in timings.expert.items()}
    rows = ([str(tokens), *map(format_seconds, both)] for tokens, both in times.items())
    yield from aligned([["  tokens", "measured", "fitted"], *rows], left=())
    yield from _busy(timings.disturbed)


def verification_lines(verification: Verification) -> Iterator[str]:
    hardware, ran = verification.hardware, verification.ran
    way = "from a file to RAM" if hardware.unified else "from pinned host memory"
    origin = f"in {verification.calibration}" if verification.calibration else "just before the runs"
    yield printable(f"Executed on {hardware.gpu[0].name}, with copies {way}.")
    yield printable(f"Predicted for this machine, not the scenario's, from constants measured {origin}.")
    repeats = len(ran[0].repeats)
    yield f"Mean time per output token (TPOT) in ms: the median of {repeats} repeats ± their standard deviation."
    yield ""
    places: dict[str, list[Check]] = {}
    for check in verification.checks:
        places.setdefault(_place(check, verification), []).append(check)
    rows = [_row(check, checks) for checks in places.values() for check in checks]
    lines = iter(aligned([*_HEADINGS, *rows]))
    yield from islice(lines, len(_HEADINGS))
    for place, checks in places.items():
        yield from ["", place] if place else []
        for check in checks:
            yield next(lines) + ("" if check.repeats else f"   {printable(check.predicted['status'])}")
    yield ""
    yield from _summary(verification)
    yield from _busy(verification.disturbed)


def _row(check: Check, rivals: list[Check]) -> list[str]:
    """Only its name, if it could not run."""
    if not check.repeats:
        return [f"  {_name(check)}", *[""] * (len(_HEADINGS[0]) - 1)]
    ran = [each for each in rivals if each.repeats]
    return [
        f"  {_name(check)}",
        f"{number(check.measured())} ± {number(check.noise, 2)}",
        number(check.predicted[TPOT]),
        f"{check.error:+.1%}",
        str(1 + sum(each.measured() < check.measured() for each in ran)),
        str(1 + sum(each.predicted[TPOT] < check.predicted[TPOT] for each in ran)),
        percent(check.measured("hit_rate")),
        percent(check.predicted["hit_rate"]),
    ]


def _summary(verification: Verification) -> Iterator[str]:
    def at(check: Check) -> str:
        return f" at {place}" if (place := _place(check, verification)) else ""

    worst = max(verification.ran, key=lambda check: abs(check.error))
    typical = median(abs(check.error) for check in verification.ran)
    yield f"Median error {typical:.1%}. The worst is {worst.error:+.1%}: {_name(worst)}{at(worst)}."
    pairs, clear, misranked = verification.pairs(), verification.clear_pairs(), verification.misranked()
    if pairs:
        agreed = f" The prediction has {len(clear) - len(misranked)} of them in the measured order." if clear else ""
        yield f"Pairs of policies that differ by more than their noise: {len(clear)} of {len(pairs)}.{agreed}"
    for fast, slow in misranked:
        gap = 1 - fast.measured() / slow.measured()
        yield f"  Misranked{at(fast)}: {_name(fast)} took {gap:.1%} less time than {_name(slow)}."


def _name(check: Check) -> str:
    marks = [mark for mark in ("bound", "synthetic") if check.predicted[mark]]
    return marked(printable(check.predicted["policy"]), marks)


def _place(check: Check, verification: Verification) -> str:
    seeded = len({each.point["seed"] for each in verification.checks}) > 1
    return printable(", ".join(f"{key} = {value}" for key, value in check.point.items() if seeded or key != "seed"))


def _busy(disturbed: float) -> Iterator[str]:
    if disturbed > _BUSY:
        yield f"note: Other programs had the core for {disturbed:.0%} of the time. Measure again on an idle machine."
