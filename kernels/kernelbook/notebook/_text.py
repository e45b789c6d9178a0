"""Prose and tables whose numbers come from results."""

import inspect
import math
from collections.abc import Iterable, Sequence

from IPython.display import Markdown, display

from kernelbook.bench import Record, is_stale
from kernelbook.notebook._markdown import literal, table_cell

_LIBRARIES = {"triton": "Triton", "liger_kernel": "Liger", "peft": "PEFT", "unsloth": "Unsloth"}


def say(markdown: str) -> None:
    """Shows Markdown as the cell's output. Its common indent is removed.

    Pass any text that is not Markdown, such as a name, through `literal`.
    """
    output = Markdown()  # given the text here, it would take it for a file or a URL if it could
    output.data = inspect.cleandoc(markdown)
    display(output)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Shows a table. Its cells are text, but for `code`, maths, links, and emphasis with stars.

    Maths has no space just inside its dollars, and no letter or digit just outside them. A cell
    that has been through `literal` is all text.
    """
    lines = [header, ["---"] * len(header), *rows]
    say("\n".join(f"| {' | '.join(map(table_cell, line))} |" for line in lines))


def _scaled(value: float, units: Sequence[str], step: int) -> str:
    if math.isnan(value):
        return "(not measured)"
    power = 0
    while value >= step and power < len(units) - 1:
        value, power = value / step, power + 1
    digits = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return f"{digits}\N{NO-BREAK SPACE}{units[power]}"


def duration(ms: float) -> str:
    """A time as text, in µs, ms or s."""
    return _scaled(ms * 1e3, ["µs", "ms", "s"], 1000)


def rate(bytes_per_second: float) -> str:
    """A bandwidth as text, in GB/s or TB/s."""
    return _scaled(bytes_per_second / 1e9, ["GB/s", "TB/s"], 1000)


def tflops(flops_per_second: float) -> str:
    """A speed as text, in TFLOP/s."""
    return _scaled(flops_per_second / 1e12, ["TFLOP/s"], 1000)


def size(n_bytes: float) -> str:
    """A size as text, in bytes, KiB, MiB or GiB."""
    return _scaled(n_bytes, ["bytes", "KiB", "MiB", "GiB"], 1024)


def provenance(record: Record) -> str:
    """Where and when a record was measured, and whether its code has changed since."""
    versions = ", ".join(
        f"{_LIBRARIES.get(name, name)} {version.split('+')[0]}"
        for name, version in record.versions.items()
    )
    text = (
        f"{'Measured' if record.live else 'Recorded'} on {record.gpu}, {record.date} ({versions})."
    )
    return f"{text} STALE: the code has changed since." if is_stale(record) else text


def caption(record: Record) -> None:
    """Says where the numbers in a table or a quoted report came from."""
    say(f"<small>{literal(provenance(record))}</small>")
