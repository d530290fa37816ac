"""Predicted against measured, as a figure and as text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from moesim.accuracy.validation.comparison import Fit, Validation
from moesim.accuracy.validation.rigs import TESTS
from moesim.report.style import BOUND, MUTED, PAGE_WIDTH, colours, markers, paper, save, subplots
from moesim.report.text import printable

BAND = 10  # percent
_LISTED = 20  # reasons
_LEGEND = 16  # groups
_UNITS = {"ms": "ms", "tokens_per_s": "tokens/s"}


@paper()
def draw_accuracy(validation: Validation, stem: Path) -> Path | None:
    """The times on the left and their errors on the right; None if no row has both times."""
    table = validation.compared()
    if table.empty:
        return None
    table = table.assign(group=table["group"].map(lambda group: printable(group)[:48]))
    figure, (times, errors) = subplots(1, 2, (PAGE_WIDTH, 3.7))
    colour, marker, size = colours(table["group"]), markers(table["group"]), 14 if len(table) < 300 else 5
    dots, unit = [], _UNITS[validation.figure]
    measured, predicted = f"measured_{validation.figure}", f"predicted_{validation.figure}"
    for group, rows in table.groupby("group", sort=False):
        look = {"color": colour[group], "marker": marker[group], "s": size, "alpha": 0.75, "linewidths": 0}
        dots.append(times.scatter(rows[measured], rows[predicted], **look))
        errors.scatter(rows[measured], rows["error"], **look)
    both = table[[measured, predicted]].to_numpy()
    ends = np.array([both.min() / 1.5, both.max() * 1.5])
    times.plot(ends, ends, "--", color=BOUND, linewidth=0.8, zorder=0)
    times.set(
        xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel=f"Measured ({unit})", ylabel=f"Predicted ({unit})"
    )
    times.set_title(validation.title)
    errors.axhspan(-BAND, BAND, color=MUTED, alpha=0.15, linewidth=0, zorder=0)
    errors.axhline(0, linestyle="--", color=BOUND, linewidth=0.8, zorder=0)
    errors.set(xscale="log", xlim=ends, xlabel=f"Measured ({unit})", ylabel="Error (%)", title=f"The band is ±{BAND}%")
    if len(dots) <= _LEGEND:
        columns = 2 if max(map(len, colour)) > 34 else 3
        figure.legend(dots, list(colour), loc="outside lower center", ncols=columns, markerscale=(20 / size) ** 0.5)
    return save(figure, stem)


def validation_lines(validation: Validation) -> Iterator[str]:
    yield f"{validation.title}: absolute error of each prediction"
    yield _text(validation.summary())
    if validation.is_published:
        fitted = validation.table["is_fitted"].sum()
        yield f"Left out above and in the plot: {fitted} rows that each set one constant of their sweep."
    for name, errors in validation.other_errors().items():
        yield f"{name}: median {errors.abs().median():.1f}%, and {errors.median():+.1f}% with its sign"
    if validation.has_band:
        for test, (median, bias, held) in validation.bands().iterrows():
            yield f"{TESTS[test]}: median {median:.1f}%, and {bias:+.1f}% with its sign; its band holds {held:.0f}%"
    if validation.ignored:
        yield printable(f"No prediction reads these columns: {', '.join(validation.ignored)}.")
    if not validation.averages and len(errors := validation.compared()["error"]) > 1:
        yield (
            f"Half of the {len(errors):,} predictions are within {errors.abs().median():.1f}% of what was measured. "
            f"{(errors > 0).sum():,} are too high, and {(errors < 0).sum():,} too low."
        )
    yield from _left_out(validation)


def fit_lines(fit: Fit) -> Iterator[str]:
    validation = fit.validation
    yield from (printable(f"{name}: {', '.join(found)}") for name, found in fit.found.items())
    stages = {"before": "before", "fitted": "predicted", "held out": "held_out"}
    summaries = {stage: validation.summary(column) for stage, column in stages.items()}
    yield f"\n{validation.title}: absolute error of each prediction"
    yield _text(pd.concat({stage: each.iloc[:, 1:] for stage, each in summaries.items() if len(each)}, axis=1))
    if summaries["held out"].empty:
        yield f"Nothing could be held out: the file has only one {fit.unit}."
    else:
        yield f"Held out: each {fit.unit} is predicted by a fit that did not see it."
    yield from _left_out(validation)


def _text(summary: pd.DataFrame) -> str:
    if summary.empty:
        return "No row has both a measured and a predicted time."
    formats = {"rows": "{}", "measured": "{:,.4g} ms", "predicted": "{:,.4g} ms", "bias": "{:+.1f}%"}
    cells = summary.apply(lambda column: column.map(formats.get(column.name, "{:.1f}%").format, "ignore")).fillna("–")
    names = {"measured": "measured mean", "predicted": "predicted mean", "bias": "error of the mean"}
    return cells.rename(index=printable, columns=names).rename_axis(None).to_string()


def _left_out(validation: Validation) -> Iterator[str]:
    table = validation.table
    unmeasured = validation.errors().isna() & (table["reason"] == "")
    reasons = table["reason"].mask(unmeasured, "There is no measured time above zero to compare with.")
    lines = "line " + table.index.astype(str)
    places = table["sweep"] + ", " + table["setting"] if validation.is_published else lines
    listed = pd.DataFrame({"reason": reasons, "place": places})[reasons != ""].groupby("reason", sort=False)["place"]
    if listed.ngroups:
        yield f"\n{(reasons != '').sum()} of {len(table)} rows have no error figure:"
    for reason, where in list(listed)[:_LISTED]:
        named = 1 if validation.is_published else 4  # those have long names
        more = f" (and {len(where) - named} more)" * (len(where) > named)
        yield printable(f"  {'; '.join(where[:named])}{more}: {reason}")
    if listed.ngroups > _LISTED:
        yield f"  and for {listed.ngroups - _LISTED} more reasons."
