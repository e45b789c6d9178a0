"""What every plot shares: its style, its axes and legend, and its way into the page."""

import contextlib
import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from kernelbook.notebook._style import TYPEFACE, drawing, for_static_site, show_with_caption

INK = "#010203"  # becomes the page's text colour
STYLE = {
    **dict.fromkeys(
        [
            "text.color",
            "axes.labelcolor",
            "axes.edgecolor",
            "xtick.color",
            "ytick.color",
            "grid.color",
        ],
        INK,
    ),
    "font.size": 11,
    "text.parse_math": False,  # a label is text, whatever dollars it has
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 12,
    "axes.titleweight": "bold",
    "grid.alpha": 0.15,
    "legend.frameon": False,
    "legend.fontsize": 10.5,
    "figure.constrained_layout.use": True,
}
_WIDTH = 6.0  # inches
_PHONE_WIDTH = 4.2  # which leaves the smallest text over 11 px on a small phone


def number(value: float) -> str:
    if math.isnan(value):
        return "not run"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else "0"


@contextlib.contextmanager
def _any_script() -> Iterator[None]:
    """The browser draws the text, so it does not matter which letters matplotlib's font has."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing|Matplotlib currently does not")
        yield


def add_legend(figure: Figure, entries: Sequence[tuple[Any, str]], ncols: int) -> None:
    """Under the plot, in as many of these columns as fit."""
    # Matplotlib leaves out a name that starts with an underscore, so the names go in afterwards.
    handles = [handle for handle, _ in entries]
    legend = figure.legend(handles, ["-"] * len(entries), loc="outside lower center", ncols=ncols)
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(str(name))
    with _any_script():
        too_wide = legend.get_window_extent().width > figure.bbox.width
    if too_wide and ncols > 1:
        legend.remove()
        add_legend(figure, entries, ncols - 1)


def _in_the_pages_style(tag: re.Match[str]) -> str:
    styled = re.sub(r"font-family: [^;\"]*", f"font-family: {TYPEFACE}", tag[0])
    return styled.replace(INK, "currentColor")


def _drawing(figure: Figure, alt: str, kind: str, pixels: int) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    body = buffer.getvalue().split("</metadata>")[1].rsplit("</svg>", 1)[0]
    body = re.sub(r"<style.*?</style>", "", body, flags=re.DOTALL)  # it would style the whole page
    body = re.sub("<[^>]*>", _in_the_pages_style, body)
    width, height = figure.get_size_inches() * 72
    return drawing(body, width, height, alt, kind=kind, pixels=pixels)


def _wrap_words(figure: Figure) -> float:
    """Breaks the long lines of text, and returns the height that this adds, in inches."""
    axes, title = figure.axes[0], textwrap.wrap(figure.get_suptitle(), 40)
    figure.suptitle("\n".join(title), fontsize=12, fontweight="bold")
    axes.set_xlabel(textwrap.fill(axes.get_xlabel(), 28 if axes.containers else 40))
    for note in axes.texts:
        note.set_text(textwrap.fill(note.get_text(), 22))
    added = 0.2 * (len(title) - 1 + axes.get_xlabel().count("\n"))
    if axes.containers:  # of bars, each of which has a name
        names = [textwrap.fill(name.get_text(), 19) for name in axes.get_yticklabels()]
        axes.set_yticks(axes.get_yticks(), names)
        n_lines = 1 + max(name.count("\n") for name in names)
        height = axes.get_position().height * figure.get_figheight()
        added += max(0, 0.21 * n_lines * len(names) - height)
    return added


def _drop_crowded_ticks(axes: Axes) -> None:
    """Of two labels that touch, keeps the shorter, which is usually the rounder number."""
    low, high = sorted(axes.get_xlim())
    ticks = zip(axes.get_xticks(), axes.get_xticklabels(), strict=True)
    labels = [text for place, text in ticks if low <= place <= high]
    taken: list[Bbox] = []
    for text in sorted(labels, key=lambda text: len(text.get_text())):
        extent = text.get_window_extent().padded(1)
        text.set_visible(not any(map(extent.overlaps, taken)))
        if text.get_visible():
            taken.append(extent)


def _lay_out_for_a_phone(figure: Figure) -> None:
    """Narrows the plot and keeps the size of its text, which shrinking the picture would not."""
    height = figure.get_figheight() + _wrap_words(figure)
    figure.set_figwidth(_PHONE_WIDTH)
    for legend in list(figure.legends):
        names = [text.get_text() for text in legend.get_texts()]
        height -= legend.get_window_extent().height / figure.dpi
        legend.remove()
        add_legend(figure, list(zip(legend.legend_handles, names, strict=True)), ncols=3)
        height += figure.legends[-1].get_window_extent().height / figure.dpi
    figure.set_figheight(height)
    if figure.axes[0].containers:
        figure.axes[0].locator_params("x", nbins=3)
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine("none")  # or saving would do that again, which is slow
    _drop_crowded_ticks(figure.axes[0])


def show_plot(figure: Figure, alt: str, caption: str) -> None:
    """The site gets a second drawing, and its style sheet shows the one that suits the screen."""
    with _any_script():
        drawings = _drawing(figure, alt, "wide", 660)
        if for_static_site():
            _lay_out_for_a_phone(figure)
            drawings += _drawing(figure, alt, "narrow", 420)
    show_with_caption(drawings, caption, pixels=660)


def new_axes(title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height))
    figure.suptitle(title, fontsize=12, fontweight="bold")
    return figure, figure.add_subplot()


def scale_values(axes: Axes, log: bool) -> None:
    plain = FuncFormatter(lambda value, _: f"{value:,.10g}")
    if log:
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        if high < 100 * low:  # too few powers of ten to read a value from
            multiples = range(2, 10) if high < 4 * low else (2, 5)
            axes.yaxis.set_minor_locator(LogLocator(subs=multiples))
            axes.yaxis.set_minor_formatter(plain)
        else:
            axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.04)
    axes.yaxis.set_major_formatter(plain)
