"""The figures of a whole training step. tests/site drives the timeline in a browser."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import pytest
import torch

from kernelbook import bench
from kernelbook import notebook as nb
from kernelbook.bench.cases._trace import KINDS
from kernelbook.bench.cases.step_timeline import unpack


def test_the_timeline_is_given_every_kernel_and_a_colour_for_each_kind(shown):
    record = bench.recorded("train-timeline")
    html = shown(nb.explore_timeline, record)
    assert f"Recorded on {record.gpu}" in html
    data = json.loads(re.search(r'"\), (\{.*\})\);\}\)\(\);</script>$', html)[1])
    assert set(data["colours"]) == set(KINDS)
    for given, recorded in zip(data["timelines"], record.data["timelines"], strict=True):
        kernels = unpack(recorded)
        assert [[*given["names"][number], *times] for number, *times in given["kernels"]] == [
            [k["name"], k["kind"], k["launch"], k["start"], k["duration"]] for k in kernels
        ]
        first, last = given["layer"]
        kinds = [k["kind"] for k in kernels if first <= k["start"] < last]
        assert (kinds.count("attention"), kinds.count("matrix products")) == (1, 7)


def test_the_clocks_give_each_run_s_means_and_both_limits(shown):
    record = dataclasses.replace(bench.recorded("train-clocks"), gpu="</svg><b> $5 & $10")
    figure = ElementTree.fromstring(shown(nb.plot_clocks, record).replace("xlink:", ""))
    texts, alt = [text.text for text in figure.iter("text")], figure[0].get("aria-label")
    for name, run in record.data["runs"].items():
        mhz, ms = f"{run['mhz']:,}", f"{run['kernels_ms']['matrix products']:.0f}"
        assert f"{name}: {mhz} MHz, {run['watts']} W, {ms} ms" in alt
        assert {mhz, ms} <= set(texts)
    assert f"dashed: highest clock, {record.data['highest_mhz']:,} MHz" in texts
    assert f"dashed: power limit, {record.data['limit_watts']:.0f} W" in texts
    assert f"Recorded on {record.gpu}" in figure.find("figcaption").text


def test_unpadding_keeps_the_tokens_whose_next_has_a_label(shown):
    lengths, unlabelled = [7, 3, 4, 1, 2], [3, 0, 4, 0, 1]
    places = torch.arange(max(lengths))
    real = places < torch.tensor(lengths)[:, None]
    labelled = real & (places >= torch.tensor(unlabelled)[:, None])
    kept = torch.nn.functional.pad(labelled[:, 1:], (0, 1))[real]

    svg, _ = ElementTree.fromstring(shown(nb.draw_unpadding, lengths, unlabelled))
    rows = {}
    for box in svg.iter("rect"):
        rows.setdefault(float(box.get("y")), []).append((box.get("x"), box.get("fill")))
    *padded, packed, last, _key = (rows[y] for y in sorted(rows))
    assert [[fill != "none" for _, fill in row] for row in padded] == real.tolist()
    assert [box in last for box in packed] == kept.tolist()
    counts = re.findall(r"(\d+) tokens", " ".join(text.text for text in svg.iter("text")))
    assert list(map(int, counts)) == [real.numel(), real.sum(), kept.sum()]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: nb.explore_timeline(bench.recorded("add")), "must be of 'train-timeline'"),
        (lambda: nb.plot_clocks(bench.recorded("add")), "must be of 'train-clocks'"),
        (lambda: nb.draw_unpadding([], []), "1 to 8 lengths"),
        (lambda: nb.draw_unpadding([3, 2], [1]), "a count for each of 2 rows"),
        (lambda: nb.draw_unpadding([3, 0], [1, 0]), r"lengths\[1\] must be between 1"),
        (lambda: nb.draw_unpadding([3], [4]), r"unlabelled\[0\] must be between 0 and 3"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
