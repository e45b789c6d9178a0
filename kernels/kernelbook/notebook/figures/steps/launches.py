"""A recorded step's timeline: when the host launched each kernel, and when the GPU ran it."""

from typing import Any

from kernelbook.bench import Record
from kernelbook.bench.cases.step_timeline import unpack
from kernelbook.notebook._style import BLUE, GREEN, GREY, ORANGE, PINK, PURPLE
from kernelbook.notebook._text import provenance
from kernelbook.notebook.figures._explorer import show_explorer

_COLOURS = {
    "matrix products": BLUE,
    "attention": ORANGE,
    "norms, RoPE and SwiGLU": GREEN,
    "loss": PINK,
    "AdamW": PURPLE,
    "the rest": GREY,
}


def _one_layer(kernels: list[dict[str, Any]]) -> list[int]:
    """The time from one layer's attention to the next's, once the forward pass is under way."""
    attention = [kernel for kernel in kernels if kernel["kind"] == "attention"]
    starts = [kernel["start"] for kernel in attention if kernel["name"] == attention[0]["name"]]
    return starts[:4][-2:]


def _for_the_script(timeline: dict[str, Any]) -> dict[str, Any]:
    kernels, shape = unpack(timeline), timeline["shape"]
    names = list(dict.fromkeys((kernel["name"], kernel["kind"]) for kernel in kernels))
    return {
        "step": timeline["step"],
        "batch": f"{shape['batch']} \N{MULTIPLICATION SIGN} {shape['length']}",
        "layer": _one_layer(kernels),
        "names": names,
        "kernels": [
            [names.index((k["name"], k["kind"])), k["launch"], k["start"], k["duration"]]
            for k in kernels
        ],
    }


def explore_timeline(record: Record) -> None:
    """A profiler's view of each step in the result of the "train-timeline" benchmark."""
    if record.name != "train-timeline":
        raise ValueError(f"record must be of 'train-timeline', got one of {record.name!r}")
    data = {"colours": _COLOURS, "timelines": list(map(_for_the_script, record.data["timelines"]))}
    caption = (
        "One training step, under torch's profiler. When you zoom in, a line joins each launch to "
        "the start of its kernel: the flatter the line, the longer the wait. Copies and fills of "
        f"memory count as kernels. {provenance(record)}"
    )
    show_explorer(__file__, data, caption)
