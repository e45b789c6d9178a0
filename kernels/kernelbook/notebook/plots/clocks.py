"""Why the same matrix products take longer in a faster step: the GPU's clock and its power."""

from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelbook.bench import Record
from kernelbook.notebook._style import BLUE, ORANGE, SKY
from kernelbook.notebook._text import provenance
from kernelbook.notebook.plots._canvas import INK, STYLE, number, show_plot

_LOOKS = {"stock": (ORANGE, "s"), "ours": (BLUE, "o")}


def _readings(axes: Axes, runs: dict[str, Any], sensor: str, limit: float, words: str) -> None:
    for name, (colour, marker) in _LOOKS.items():
        samples = runs[name]["samples"]
        axes.plot(
            [ms / 1e3 for ms in samples["ms"]], samples[sensor], color=colour, linewidth=1.3,
            drawstyle="steps-post", marker=marker, markersize=5, markevery=(2, 20), label=name,
        )  # fmt: skip
    axes.axhline(limit, color=INK, linestyle="--", linewidth=1)
    axes.set_title(f"dashed: {words}", loc="right", fontsize=11, fontweight="normal", pad=3)
    axes.margins(x=0, y=0.1)
    axes.locator_params(nbins=4)
    axes.yaxis.set_major_formatter("{x:,.0f}")


def _means(axes: Axes, values: dict[str, float], title: str) -> None:
    colours = [_LOOKS[name][0] if name in _LOOKS else SKY for name in values]
    names = [name.replace(" between", "\nbetween") for name in values]
    bars = axes.barh(names, list(values.values()), 0.62, color=colours)
    axes.bar_label(bars, list(map(number, values.values())), padding=3)
    axes.set(xlim=(0, 1.6 * max(values.values())), xticks=[])
    axes.set_title(title, loc="left", fontsize=11, fontweight="normal")
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


@matplotlib.rc_context(STYLE)  # type: ignore[arg-type]
def plot_clocks(record: Record) -> None:
    """The record of "train-clocks": readings over time, above the means of every run."""
    if record.name != "train-clocks":
        raise ValueError(f"record must be of 'train-clocks', got one of {record.name!r}")
    runs, shape = record.data["runs"], record.data["shape"]
    highest = f"highest clock, {record.data['highest_mhz']:,} MHz"
    limit = f"power limit, {record.data['limit_watts']:,.0f} W"
    figure = Figure(figsize=(6, 6.8))
    figure.suptitle("A lower clock, and slower products", fontsize=12, fontweight="bold")
    grid = figure.add_gridspec(2, 1, height_ratios=[5, 3])
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])

    clock, power = above.subplots(2, sharex=True)
    _readings(clock, runs, "mhz", record.data["highest_mhz"], highest)
    _readings(power, runs, "watts", record.data["limit_watts"], limit)
    clock.set(ylabel="SM clock (MHz)")
    clock.tick_params(labelbottom=True)
    power.set(xlabel="time (s)", ylabel="power (W)", xlim=(0, None))
    above.align_ylabels()
    above.legend(handles=clock.lines[: len(_LOOKS)], loc="outside upper center", ncols=2)

    mhz = {name: runs[name]["mhz"] for name in sorted(runs, key=lambda name: -runs[name]["mhz"])}
    ms = {name: runs[name]["kernels_ms"]["matrix products"] for name in mhz}
    left, right = below.subplots(1, 2, sharey=True)
    _means(left, mhz, "mean clock\n(MHz)")
    _means(right, ms, "matrix\nproducts (ms)")
    left.invert_yaxis()

    alt = f"SM clock and power over time, with the {highest}, and the {limit}. " + " ".join(
        f"{name}: {mhz[name]:,} MHz, {runs[name]['watts']:,} W, "
        f"{number(ms[name])} ms in matrix products."
        for name in mhz
    )
    caption = (
        f"Steps of {shape['batch']} \N{MULTIPLICATION SIGN} {shape['length']} tokens, one after "
        "another. The lines are single readings, and the bars are means over the second half of "
        "each run, with the products' time for one step. The two idle runs are our step with "
        f"pauses put in, to bring it near the stock step's pace. {provenance(record)}"
    )
    show_plot(figure, alt, caption)
