"""Plots of benchmark results."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullFormatter, NullLocator

from kernelbook.bench import BENCHMARKS, Point, Record, Timing, recorded
from kernelbook.notebook._style import PALETTE, look_of, show_figure
from kernelbook.notebook._text import provenance

_INK = "#010203"  # becomes the page's text colour
_STYLE = {
    **dict.fromkeys(
        [
            "text.color",
            "axes.labelcolor",
            "axes.edgecolor",
            "xtick.color",
            "ytick.color",
            "grid.color",
        ],
        _INK,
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
_WIDTH = 6.0  # inches: narrow enough that the labels stay legible on a phone
_AXIS_LABELS = {
    "n": "elements",
    "cols": "row length",
    "vocab": "vocabulary size",
    "M": "M (rows of the product)",
    "N": "N (columns of the product)",
    "K": "K (length of each dot product)",
    "length": "sequence length (tokens)",
    "window": "window (keys that a query sees)",
    "documents": "documents in the batch",
    "dim": "head size",
    "batch": "sequences in the batch",
    "page": "tokens in a page",
    "kv_heads": "key heads",
    "rank": "rank of the adapter",
    "unit": "rows of the smallest expert",
}


@dataclass(frozen=True)
class _Quantity:
    label: str
    value: Callable[[Point, str], float]
    limit: Callable[[Record, Point], float] | None = None
    limit_label: str = ""


_QUANTITIES = {
    "bandwidth": _Quantity(
        "effective bandwidth (GB/s)",
        lambda point, name: point.bytes_per_second(name) / 1e9,
        lambda record, point: record.copy_bytes_per_second / 1e9,
        "a plain copy",
    ),
    "flops": _Quantity(
        "TFLOP/s",
        lambda point, name: point.flops_per_second(name) / 1e12,
        lambda record, point: record.matmul_flops_per_second / 1e12,
        "a large 16-bit cuBLAS matmul",
    ),
    "time": _Quantity(
        "time (µs)",
        lambda point, name: point.ms(name) * 1e3,
        lambda record, point: record.floor_ms(point) * 1e3,
        "the roofline's floor",
    ),
    "memory": _Quantity(
        "peak memory beyond the inputs (GiB)", lambda p, name: p.peak_bytes(name) / 2**30
    ),
}

_MILLISECONDS = _Quantity("time (ms)", Point.ms, Record.floor_ms, _QUANTITIES["time"].limit_label)


def _share(record: Record, against: str | None) -> _Quantity:
    if against is not None and against not in record.roles:
        raise ValueError(f"{record.name} has no contender {against!r}; it has {list(record.roles)}")
    peers = [name for name, role in record.roles.items() if role == "peer"]
    if against is None and not peers:
        raise ValueError(f"{record.name} has no peers, so name a contender with against=")
    rivals = peers if against is None else [against]
    rival = rivals[0] if len(rivals) == 1 else "the fastest peer"

    def percent(point: Point, name: str) -> float:
        times = [ms for ms in map(point.ms, rivals) if not math.isnan(ms)]
        return 100 * min(times, default=math.nan) / point.ms(name)

    return _Quantity(f"speed (% of {rival})", percent, lambda *_: 100, f"as fast as {rival}")


def _quantity(record: Record, y: str, against: str | None) -> _Quantity:
    if y == "share":
        return _share(record, against)
    if y not in _QUANTITIES:
        raise ValueError(f"y must be one of {[*_QUANTITIES, 'share']}, got {y!r}")
    if against is not None:
        raise ValueError(f"against goes only with y='share', got y={y!r}")
    return _QUANTITIES[y]


def _contenders(record: Record, only: Sequence[str] | None) -> list[str]:
    if not record.points:
        raise ValueError(f"{record.name} has no contenders to plot; its result is in .data")
    if only is None:
        return list(record.roles)
    if unknown := [name for name in only if name not in record.roles]:
        raise ValueError(f"{record.name} has no contenders {unknown}; it has {list(record.roles)}")
    return [*only, *(name for name, role in record.roles.items() if role == "yours")]


def _short(number: float) -> str:
    for unit, suffix in ((2**20, "M"), (2**10, "K")):
        if number >= unit and number % unit == 0:
            return f"{number // unit:.0f}{suffix}"
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _number(value: float) -> str:
    if math.isnan(value):
        return "not run"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else "0"


def _title(record: Record) -> str:
    return BENCHMARKS[record.name].title if record.name in BENCHMARKS else record.name


def _shape_text(points: Sequence[Point]) -> str:
    """The dimensions that all these points share."""
    shared = {k: v for k, v in points[0].shape.items() if all(p.shape[k] == v for p in points)}
    return ", ".join(f"{name} = {value:,}" for name, value in shared.items())


def _detail(timing: Timing) -> str:
    if timing.status == "inaccurate":
        return " by this benchmark's check, but timed"
    return f" ({timing.note})" if timing.note else ""


def _problems(record: Record, points: Sequence[Point], name: str) -> Iterator[str]:
    """Why a contender lacks points or should be doubted, and where its line has gaps."""
    places: dict[str, list[str]] = {}
    for point in points:
        timing = point.timings.get(name, Timing("not run"))
        if timing.status != "ok":
            problem = timing.status + _detail(timing)
            places.setdefault(problem, []).append(_short(point.shape[record.axis]))
        elif timing.clock != "graph" and any(t.clock == "graph" for t in point.timings.values()):
            places["timed outside a graph, which adds some microseconds"] = []
    for problem, xs in places.items():
        is_gap = problem.startswith(("not run", "out of memory")) and len(xs) < len(points)
        where = f" at {record.axis} = {', '.join(xs)}" if is_gap else ""
        yield f"{name}: {problem}{where}."


def _caption(record: Record, points: Sequence[Point], names: Sequence[str]) -> str:
    problems = {problem for name in names for problem in _problems(record, points, name)}
    shape = _shape_text(points)
    dtype = "fp16" if record.in_fp16 else getattr(BENCHMARKS.get(record.name), "dtype", "bf16")
    setting = f"{dtype}, {shape}." if shape else f"{dtype}."
    return " ".join([setting, provenance(record), *sorted(problems)])


@contextlib.contextmanager
def _any_script() -> Iterator[None]:
    """The browser draws the text, so it does not matter which letters matplotlib's font has."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing|Matplotlib currently does not")
        yield


def _legend(figure: Figure, entries: Sequence[tuple[Any, str]], ncols: int) -> None:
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
        _legend(figure, entries, ncols - 1)


def _in_the_pages_style(tag: re.Match[str]) -> str:
    styled = re.sub(r"font-family: [^;\"]*", "font-family: sans-serif", tag[0])
    return styled.replace(_INK, "currentColor")


def _show(figure: Figure, alt: str, caption: str) -> None:
    buffer = io.StringIO()
    with _any_script():
        figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    body = buffer.getvalue().split("</metadata>")[1].rsplit("</svg>", 1)[0]
    body = re.sub(r"<style.*?</style>", "", body, flags=re.DOTALL)  # it would style the whole page
    width, height = figure.get_size_inches() * 72
    show_figure(re.sub("<[^>]*>", _in_the_pages_style, body), width, height, alt, caption)


def _new_axes(title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height))
    figure.suptitle(title, fontsize=12, fontweight="bold")
    return figure, figure.add_subplot()


def _axis_label(record: Record) -> str:
    shapes = [point.shape for point in record.points]
    if record.axis == "M" and all(s["M"] == s.get("N") == s.get("K") for s in shapes):
        return "M = N = K"
    if record.axis == "N" and "M" not in shapes[0]:
        return "N (rows of the weight)"
    return _AXIS_LABELS.get(record.axis, record.axis)


def _mark_sweep(axes: Axes, xs: Sequence[int], log: bool) -> None:
    """Labels the measured sizes, but for any that would touch a neighbour."""
    place: Callable[[float], float] = math.log if log else float
    room = (place(max(xs)) - place(min(xs))) / (12 if log else 8)
    ticks: list[int] = []
    for x in sorted(xs, key=lambda x: log and x.bit_count() > 1):  # powers of two first
        if all(abs(place(x) - place(tick)) > room for tick in ticks):
            ticks.append(x)
    if log:
        axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(ticks), [_short(x) if log else f"{x:,}" for x in sorted(ticks)])
    axes.xaxis.set_minor_locator(NullLocator() if log else FixedLocator(xs))


def _scale_values(axes: Axes, log: bool) -> None:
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


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def plot(
    record: Record,
    y: str = "bandwidth",
    *,
    only: Sequence[str] | None = None,
    overlay: str | None = None,
    against: str | None = None,
    log_x: bool = True,
    log_y: bool | None = None,
) -> None:
    """One line for each contender over the sweep, with the hardware's limit drawn in.

    `y` is "bandwidth", "flops", "time", "memory" or "share". A share is the time of the fastest
    peer at that point, drawn or not, or of the contender named by `against`, over each contender's.
    Only time has a logarithmic axis, unless `log_y` says otherwise. `overlay` adds, faintly, the
    record from the GPU of that name, such as "H100".
    """
    names, quantity = _contenders(record, only), _quantity(record, y, against)
    figure, axes = _new_axes(_title(record), 4.1)
    sources = [record] if overlay is None else [record, recorded(record.name, gpu=overlay)]
    entries = []
    for source in sources:
        faint = source is not record
        xs = [point.shape[source.axis] for point in source.points]
        for name in (name for name in names if name in source.roles):
            (colour, marker), ours = look_of(source, name), source.roles[name] == "ours"
            values = [quantity.value(point, name) for point in source.points]
            if not all(map(math.isnan, values)):
                (line,) = axes.plot(
                    xs, values, color=colour, marker=marker, alpha=0.35 if faint else 1,
                    linewidth=2.4 if ours else 1.5, zorder=3 if ours else 2,
                )  # fmt: skip
                entries += [] if faint else [(line, name)]

    xs = [point.shape[record.axis] for point in record.points]
    if quantity.limit:
        limits = [quantity.limit(record, point) for point in record.points]
        (line,) = axes.plot(xs, limits, color=_INK, linestyle="--", linewidth=1)
        entries.append((line, quantity.limit_label))
    _mark_sweep(axes, xs, log_x)
    _scale_values(axes, y == "time" if log_y is None else log_y)
    axis_label = _axis_label(record)
    axes.set(xlabel=axis_label, ylabel=quantity.label.replace(" beyond the inputs", ""))
    axes.grid(axis="y")
    _legend(figure, entries, ncols=3)

    alt = f"{_title(record)}: {quantity.label} against {axis_label} ({', '.join(map(_short, xs))})."
    for name in names:
        alt += f" {name}: {', '.join(_number(quantity.value(p, name)) for p in record.points)}."
    caption = _caption(record, record.points, names)
    _show(figure, alt, f"{caption} Faint lines: {provenance(sources[1])}" if overlay else caption)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def bars(
    record: Record,
    y: str = "time",
    *,
    at: int | None = None,
    only: Sequence[str] | None = None,
    against: str | None = None,
) -> None:
    """One bar for each contender at one point of the sweep: by default, the last.

    `y` and `against` are as in `plot`.
    """
    wanted, quantity = _contenders(record, only), _quantity(record, y, against)
    point = record.points[-1] if at is None else record.at(at)
    names = [name for name in wanted if name in point.timings]
    if y == "time" and any(point.ms(name) >= 100 for name in names):
        quantity = _MILLISECONDS
    values = [quantity.value(point, name) for name in names]
    labels = [
        _number(value) if not math.isnan(value) else "n/a" if point[name].ms else point[name].status
        for name, value in zip(names, values, strict=True)
    ]

    figure, axes = _new_axes(_title(record), 1.35 + 0.36 * len(names))
    lengths = [0 if math.isnan(value) else value for value in values]
    axes.barh(names, lengths, height=0.62, color=[look_of(record, name)[0] for name in names])
    # In a column of their own, where the limit's line cannot strike through them.
    values_axis = axes.secondary_yaxis("right")
    values_axis.set_ticks(range(len(names)), labels)
    values_axis.tick_params(length=0)
    values_axis.spines["right"].set_visible(False)
    if quantity.limit and not any(timing.clock == "wall" for timing in point.timings.values()):
        limit = quantity.limit(record, point)
        axes.axvline(limit, color=_INK, linestyle="--", linewidth=1, label=quantity.limit_label)
        figure.legend(loc="outside lower center")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.set_xlabel(quantity.label)
    alt = f"{_title(record)}, {quantity.label}: " + ", ".join(map("{} {}".format, names, labels))
    _show(figure, alt, _caption(record, [point], wanted))


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def curves(
    xs: Sequence[float],
    lines: Mapping[str, Sequence[float]],
    *,
    title: str,
    xlabel: str,
    ylabel: str,
    caption: str,
    log: bool = False,
) -> None:
    """Lines of anything but a benchmark, in the same style. `caption` is the alt text too."""
    figure, axes = _new_axes(title, 3.7)
    entries = []
    for index, (name, values) in enumerate(lines.items()):
        style = ["-", "--", "-.", ":"][index % 4]
        line, *_ = axes.plot(xs, values, style, color=PALETTE[index % len(PALETTE)], linewidth=2)
        entries.append((line, name))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        _scale_values(axes, log=True)
    axes.grid()
    _legend(figure, entries, ncols=3)
    _show(figure, f"{title}. {caption}", caption)
