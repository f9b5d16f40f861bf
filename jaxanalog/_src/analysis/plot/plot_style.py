"""The colours, line styles and labelling that all figures share."""

from typing import TypedDict

from matplotlib.axes import Axes

from jaxanalog._src.base import checks
from jaxanalog._src.base.text_table import printable

BLUE, RED, GREEN, ORANGE, PURPLE, SKY, BLACK = COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000"),
)
"""The colours of Okabe and Ito, which colour-blind readers can tell apart."""
_LINES, _MARKERS = ("-", "--", "-.", ":"), "os^Dv"


def axes(ax: Axes | None) -> Axes:
    """Return the user's axes, or those of a new figure."""
    if ax is not None:
        return checks.instance("ax", ax, kind=Axes, example="matplotlib's axes, or None")
    from matplotlib import pyplot  # It chooses a back end, which a caller with axes does not need.

    return pyplot.subplots(figsize=(6, 3.8), layout="constrained")[1]


class LineStyle(TypedDict):
    """Keyword arguments for one of matplotlib's lines."""

    color: str
    linestyle: str


def series(number: int) -> LineStyle:
    """Return the style of a line, which differs from its neighbours' in more than its colour."""
    return {"color": COLORS[number % len(COLORS)], "linestyle": _LINES[number % len(_LINES)]}


def marker(number: int) -> str:
    """Return the marker of a line, which differs from its neighbours'."""
    return _MARKERS[number % len(_MARKERS)]


def plain(text: object) -> str:
    """Return text that matplotlib takes neither for mathematics nor for a hidden label."""
    shown = printable(str(text)).replace("$", r"\$")
    return " " * shown.startswith("_") + shown


def finished(ax: Axes, x: str, y: str, title: str | None = None) -> Axes:
    """Label the axes, and add a legend if anything has a label."""
    ax.set(xlabel=plain(x), ylabel=plain(y))
    if title:
        ax.set_title(plain(title), fontsize="medium")
    ax.grid(alpha=0.3)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax
