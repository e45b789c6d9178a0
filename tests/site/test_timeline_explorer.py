"""A training step's timeline in headless Chromium, alone on a blank page."""

import dataclasses
import statistics

import pytest

from kernelbook import bench
from kernelbook import notebook as nb
from kernelbook.bench.cases._trace import Kernel
from kernelbook.bench.cases.step_timeline import pack, unpack
from tests.site import test_figures

browser, expect, show = test_figures.browser, test_figures.expect, test_figures.show
shell, shown = test_figures.shell, test_figures.shown


def _readout(figure):
    """The window's kernels, the percentage of it that is busy, and its median wait in µs."""
    kernels, busy, wait = figure.locator(".verdict b").all_inner_texts()
    digits, unit = wait.split()
    microseconds = float(digits) * {"µs": 1, "ms": 1e3}[unit]
    return int(kernels.split()[0].replace(",", "")), int(busy[:-1]), microseconds


def _place(figure, share, y):
    """Where on the screen a share of a lane is, at this height in the drawing."""
    frame = figure.locator("> svg").bounding_box()
    scale = frame["width"] / 420
    return frame["x"] + (50 + 368 * share) * scale, frame["y"] + y * scale


def test_it_opens_on_gaps_and_a_large_batch_fills_them(show):
    figure = show(nb.explore_timeline, bench.recorded("train-timeline"))
    expect(figure.locator("[aria-pressed=true]")).to_have_text(["stock", "1 \u00d7 512"])
    kernels, busy, wait = _readout(figure)
    assert busy < 50
    assert wait < 50
    assert figure.locator("[data-waits]").get_attribute("d").count("M") >= kernels - 1 > 20
    figure.get_by_role("button", name="2048").press("Enter")
    _, busy, wait = _readout(figure)
    assert busy > 95
    assert wait > 1000
    assert figure.locator(":is(button, input):not([data-lm-suppress-shortcuts])").count() == 0


def test_the_readout_of_a_whole_step_is_the_record_s(show):
    record = bench.recorded("train-timeline")
    figure = show(nb.explore_timeline, record)
    figure.locator("[name=zoom]").press("Home")
    for timeline in record.data["timelines"]:
        figure.get_by_role("button", name=timeline["step"]).press("Enter")
        figure.get_by_role("button", name=str(timeline["shape"]["length"])).press("Space")
        kernels = unpack(timeline)
        end = max(k["start"] + k["duration"] for k in kernels)
        waits = [k["start"] - k["launch"] for k in kernels if k["launch"] is not None]
        assert _readout(figure) == (
            len(kernels),
            round(100 * sum(k["duration"] for k in kernels) / end),
            pytest.approx(statistics.median(waits), rel=0.006),
        )


def test_the_pointer_and_the_keyboard_move_the_window_and_choose_kernels(show):
    kernels = [
        Kernel("attention", 100, 200, 0),
        Kernel("other", 500, 100, 50),
        Kernel("attention", 1100, 200, 1000),
        Kernel("gemm", 9000, 1000, None),
    ]
    timeline = {"step": "<i>mine</i>", "shape": {"batch": 1, "length": 2}, **pack(kernels)}
    timeline["names"][1] = name = "</script><b>a & b"
    record = dataclasses.replace(bench.recorded("train-timeline"), data={"timelines": [timeline]})
    figure = show(nb.explore_timeline, record)
    mouse, said = figure.page.mouse, figure.locator(".kb-kernel")
    expect(figure.get_by_role("button").first).to_have_text("<i>mine</i>")
    assert _readout(figure) == (2, 30, 275)

    mouse.move(*_place(figure, 0.6, 245))
    expect(said).to_have_text(f"{name} (the rest) ran for 100 µs, after 450 µs in the queue.")
    mouse.click(*_place(figure, 0.9, 150))  # a launch whose kernel starts after the window
    expect(said).to_have_text("attention (attention) ran for 200 µs, after 100 µs in the queue.")
    figure.get_by_role("button", name="Next kernel").press("Enter")
    expect(said).to_contain_text("ran for 1 ms. The profiler missed its launch.")
    expect(figure.get_by_role("button", name="Next")).to_have_attribute("aria-disabled", "true")
    expect(figure.locator(".verdict b")).to_have_text(["1 kernel", "50%"])

    mouse.move(*_place(figure, 0.9, 60))
    mouse.down()
    mouse.move(*_place(figure, 0.5, 200))  # a drag may stray from the overview
    mouse.up()
    mouse.move(*_place(figure, 0.1, 60))
    expect(figure.locator("[name=place]")).to_have_attribute("aria-valuetext", "4.5\u00a0ms")
    expect(figure.locator(".verdict b")).to_have_text(["0 kernels", "0%"])
    figure.locator("[name=place]").press("End")
    expect(figure.locator(".verdict b")).to_have_text(["1 kernel", "100%"])
    figure.locator("[name=zoom]").press("ArrowLeft")
    assert "a window of 2\u00a0ms" in figure.locator("> svg").get_attribute("aria-label")
