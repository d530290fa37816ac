"""The one look of moesim's figures, and the one way to save them.

with paper():
    figure, axes = subplots()
    axes.plot(budgets, times)
    save(figure, folder / "latency")
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from moesim.files import atomic

# Okabe and Ito's colours for colour-blind readers, with the palest last, then three darker ones.
PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#332288", "#882255", "#999933", "#F0E442"),
)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "p", "h")  # tell series apart in black and white
HATCHES = ("", "/////", "....", "xxxxx", "|||||", "\\" * 5, "-----", "//", "++++", "\\" * 2)  # and a bar's parts
BOUND = "#333333"  # for clairvoyant bounds and ideal lines, drawn dashed
MUTED = "#8C8C8C"  # for what a series is compared with
COLUMN, PAGE_WIDTH = 3.25, 6.75  # inches: one column of a paper, and both. ICML's, which fit ACM's and IEEE's
SMALL, NORMAL = 8, 9  # points

# Both come with matplotlib, so figures are the same everywhere. The first is a Times, as papers are set in, and takes a
# third as long to embed.
_FONTS = ("STIXGeneral", "DejaVu Sans")
_FALLBACKS = (  # for Chinese, Japanese and Korean, which they lack: those of Linux, macOS and Windows
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans SC", "Noto Sans JP", "Noto Sans KR", "Source Han Sans SC"),
    *("WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback", "IPAexGothic", "IPAGothic", "NanumGothic"),
    *("Arial Unicode MS", "PingFang SC", "Hiragino Sans GB", "Hiragino Sans", "Apple SD Gothic Neo"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
)
_DEFAULTS: Any = {key: value for key, value in mpl.rcParamsDefault.items() if key.startswith(("figure.", "savefig."))}
_RC: Any = {
    **dict.fromkeys(("font.size", "axes.labelsize", "axes.titlesize", "figure.titlesize"), NORMAL),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), SMALL),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2),
    **dict.fromkeys(("xtick.minor.size", "ytick.minor.size"), 1),
    "axes.labelpad": 2,
    "axes.titlepad": 4,
    "axes.titley": 1.0,  # or each drawing measures all the ticks again, to place it
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
    "figure.dpi": 300,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.5,
    "hatch.linewidth": 0.4,
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a label such as $a$ is the user's text
    "text.usetex": False,
}


@contextmanager
def paper() -> Iterator[None]:
    """Draw and save inside this, as a `with` block or as `@paper()`. The caller's own settings come back after."""
    installed = set(fontManager.get_font_names())
    fonts = [*_FONTS, *(name for name in _FALLBACKS if name in installed)]
    with mpl.rc_context(_DEFAULTS | _RC | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page and the terminal have the label in full
        yield


def subplots(rows: int = 1, columns: int = 1, size: tuple[float, float] = (COLUMN, 2.4), **options: Any) -> Any:
    """A figure and its axes, like pyplot's, but needing no display and no closing."""
    figure = Figure(figsize=size, layout="constrained")
    FigureCanvasAgg(figure)
    return figure, figure.subplots(rows, columns, **options)


def colours(labels: Iterable[str]) -> dict[str, str]:
    """A colour for each distinct label, in order of appearance."""
    return dict(zip(dict.fromkeys(labels), cycle(PALETTE)))


def markers(labels: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(labels), cycle(MARKERS)))


def save(figure: Figure, stem: Path) -> Path:
    """Write `stem.png` and `stem.pdf`, each whole or not at all, and return the first."""
    with paper():
        _plain_log_ticks(figure)
        for text in figure.findobj(Text):
            text.set_linespacing(1.15)  # the font's own leaves room for tall formulas
        if layout := figure.get_layout_engine():  # once, or each format would draw it twice
            layout.execute(figure)
            figure.set_layout_engine(None)
        for kind, metadata in (("pdf", {"CreationDate": None}), ("png", None)):  # undated, so reruns are identical
            path = stem.with_name(f"{stem.name}.{kind}")
            with atomic(path) as scratch:
                figure.savefig(scratch, format=kind, metadata=metadata)
    return path


def _plain_log_ticks(figure: Figure) -> None:
    """Matplotlib writes logarithmic ticks as mathtext, which is switched off here."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() not in ("log", "symlog"):
            continue
        axis.set_minor_formatter(NullFormatter())
        if type(axis.get_major_formatter()).__name__.startswith("LogFormatter"):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
            low, high = sorted(axis.get_view_interval())
            if type(axis.get_major_locator()) is LogLocator and high < 100 * low:
                axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
