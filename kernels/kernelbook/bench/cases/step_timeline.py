"""Every kernel of a training step, with when the host launched it and when the GPU ran it."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from kernelbook.bench._case import Probe
from kernelbook.bench.cases import _training
from kernelbook.bench.cases._trace import Kernel, kind_of, short_name, trace
from kernelbook.bench.cases.full_training import LARGE, SMALL


def pack(kernels: list[Kernel]) -> dict[str, Any]:
    """Columns of small integers, as text: a record would give each number of a list its own line.

    Each time is in whole microseconds since the one before. `unpack` reads it.
    """
    # A kernel whose launch went unseen cannot have been launched after it started.
    origin = min(min(k.start, k.start if k.launch is None else k.launch) for k in kernels)
    names: dict[tuple[str, str], int] = {}
    rows, last_end, last_launch = [], 0, 0
    for kernel in kernels:
        number = names.setdefault((short_name(kernel.name), kind_of(kernel.name)), len(names))
        start, end = round(kernel.start - origin), round(kernel.start - origin + kernel.duration)
        launch = last_launch if kernel.launch is None else round(kernel.launch - origin)
        since = "-" if kernel.launch is None else launch - last_launch
        rows.append((number, start - last_end, end - start, since))
        last_end, last_launch = end, launch
    columns = [" ".join(map(str, column)) for column in zip(*rows, strict=True)]
    return {
        "names": [name for name, _ in names],
        "kinds": [kind for _, kind in names],
        **dict(zip(("kernel", "idle_us", "busy_us", "launch_us"), columns, strict=True)),
    }


def unpack(timeline: dict[str, Any]) -> list[dict[str, Any]]:
    """Each kernel's name, kind, start, duration and launch, in microseconds from the first launch.

    The launch is None if the profiler did not see it.
    """
    columns = (timeline[key].split() for key in ("kernel", "idle_us", "busy_us", "launch_us"))
    kernels, end, launch = [], 0, 0
    for number, idle, busy, since in zip(*columns, strict=True):
        start = end + int(idle)
        end, launch = start + int(busy), launch + (0 if since == "-" else int(since))
        kernels.append(
            {
                "name": timeline["names"][int(number)],
                "kind": timeline["kinds"][int(number)],
                "start": start,
                "duration": end - start,
                "launch": None if since == "-" else launch,
            }
        )
    return kernels


def wall_ms(step: Callable[[], Any]) -> float:
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3


def _timelines() -> dict[str, Any]:
    _, llama, optimizer = _training.text_inputs(**SMALL)
    steps = {"stock": _training.stock_step, "ours": _training.patched_step}
    timelines = []
    for shape, name in itertools.product((SMALL, LARGE), steps):
        batch = _training.text_batch(shape["batch"], shape["length"], shape["vocab"])
        step = functools.partial(steps[name], batch, llama, optimizer)
        step()
        trace(step)  # the profiler is slow to start
        # The profiler slows the host, so the step's true time is taken without it.
        ms = statistics.median(wall_ms(step) for _ in range(3))
        timelines.append({"step": name, "shape": shape, "ms": round(ms, 3), **pack(trace(step))})
    return {"timelines": timelines}


BENCHMARKS = [Probe(name="train-timeline", title="A training step's timeline", function=_timelines)]
