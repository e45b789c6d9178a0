import math
import re

import pytest

from kernelbook import bench
from kernelbook import notebook as nb
from kernelbook.notebook._style import BLUE, VERMILION, look_of
from tests.bench.records import made_up_record
from tests.notebook.made_up import made_up_sweep

CASES = [case for case in bench.BENCHMARKS.values() if isinstance(case, bench.Case)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_contenders_that_meet_have_different_colours(case):
    roles = {contender.name: contender.role for contender in case.contenders}
    record = made_up_record(roles=roles | {"mine": "yours"})
    colours = {name: look_of(record, name)[0] for name in record.roles}
    assert len(set(colours.values())) == len(colours)
    assert colours["mine"] == VERMILION
    assert all((colours[name] == BLUE) == (role == "ours") for name, role in roles.items())


def test_a_share_is_of_the_fastest_peer_even_if_it_is_not_drawn(shown):
    record = made_up_sweep("attention-causal")
    html = shown(nb.bars, record, "share", only=["ours", "flash"])
    assert "speed (% of the fastest peer): ours 150, flash 85.7" in html
    html = shown(nb.plot, record, "share", only=["ours"], against="standard")
    assert "ours: 225, 225, 225, 225, 225, not run, not run." in html


def test_a_share_needs_something_to_be_a_share_of():
    record = made_up_record(roles={"ours": "ours", "first kernel": "step"})
    with pytest.raises(ValueError, match="has no peers, so name a contender with against="):
        nb.plot(record, "share")
    with pytest.raises(ValueError, match="has no contender 'cuBLAS'"):
        nb.bars(record, "share", against="cuBLAS")
    with pytest.raises(ValueError, match="against goes only with y='share'"):
        nb.plot(record, "time", against="ours")


@pytest.mark.parametrize(("y", "log_y"), [("flops", None), ("memory", True)])
def test_the_caption_says_where_a_line_has_gaps(shown, y, log_y):
    record = made_up_sweep("attention-memory-train")
    record.at(32768).timings["standard"] = bench.Timing("out of memory")
    html = shown(nb.plot, record, y, log_y=log_y)
    assert "standard: out of memory at length = 32K." in html
    assert "Flex: not run at length = 128K." in html
    assert ">sequence length (tokens)</text>" in html


def test_the_line_that_is_named_first_is_drawn_over_the_others(shown):
    record = made_up_sweep("add")
    html = shown(nb.plot, record, only=["first kernel", "torch", "ours"])
    bottom_to_top = [look_of(record, name)[0] for name in ("torch", "first kernel", "ours")]
    assert sorted(bottom_to_top, key=html.index) == bottom_to_top


def test_a_linear_axis_tells_close_sizes_apart(shown):
    html = shown(nb.plot, made_up_sweep("matmul-vocabulary"), "flops", log_x=False)
    assert all(f">{n:,}</text>" in html for n in (50257, 50264, 50304))


@pytest.mark.parametrize("largest", [40, 95, 700, 5000])
def test_a_log_axis_has_enough_numbers_to_read_a_value_from(shown, largest):
    labels = {"title": "", "xlabel": "", "ylabel": "", "caption": ""}
    html = shown(nb.curves, [1, 2], {"line": [15, largest]}, log=True, **labels)
    numbers = [int(text.replace(",", "")) for text in re.findall(r">([\d,]+)</text>", html)]
    assert sum(15 <= number <= largest for number in numbers) >= 2


def test_tflops():
    texts = [nb.tflops(x).split() for x in (7.123e14, 1.5e15, 2.5e10)]
    assert texts == [["712", "TFLOP/s"], ["1500", "TFLOP/s"], ["0.025", "TFLOP/s"]]
    assert nb.tflops(math.nan) == "(not measured)"


def _scoreboard_row(name, ratio, **changes):
    row = {"id": name, "gpu": "Test GPU", "ratio": ratio, "stale": False, "date": "2000-01-01"}
    return row | changes


def test_the_scoreboard_shows_losses_gaps_and_stale_rows(shown):
    rows = [
        _scoreboard_row("won", 1.5),
        _scoreboard_row("lost", 0.5, stale=True, date="2000-01-02"),
        _scoreboard_row("failed", None),
    ]
    html = shown(nb.plot_scoreboard, rows)
    assert "won 1.50, lost 0.50 (stale), failed no ratio" in html
    assert "Recorded on Test GPU, 2000-01-01 to 2000-01-02." in html


@pytest.mark.parametrize("gpus", [[], ["one", "another"]])
def test_a_scoreboard_is_of_one_gpu(gpus):
    with pytest.raises(ValueError, match="from one GPU"):
        nb.plot_scoreboard([_scoreboard_row("add", 1.0, gpu=gpu) for gpu in gpus])
