"""A name or a label shows as it was written, in every figure and table."""

import dataclasses
import json
import random
import re
import warnings
from xml.etree import ElementTree

import pytest
import torch

from kernelbook import bench
from kernelbook import notebook as nb
from tests.bench.records import made_up_record

LABELS = [
    "$5 vs $10",
    "cost_$x^$",
    "_mine",
    "a|b <float> &",
    r"\$ \(x\) #010203",
    "</svg><b>",
    "font-family: x",
    "速い",
]
every_label = pytest.mark.parametrize("label", LABELS)


def record_with(label):
    timings = {"ours": bench.Timing("ok", ms=2.0), label: bench.Timing("ok", ms=3.0)}
    points = [bench.Point({"n": n}, 10**9, 10**9, timings) for n in (2**10, 2**12)]
    return made_up_record(gpu=label, roles={"ours": "ours", label: "yours"}, points=points)


def _stalls(label):
    record = dataclasses.replace(bench.recorded("cuda-softmax-ncu", gpu="H100"), gpu=label)
    nb.plot_stalls(record, {label: "naive_softmax"})


_ROW = {"ratio": 1.0, "stale": False, "date": "2000-01-01"}
# How to draw each figure, and how many of its texts then hold the label.
FIGURES = {
    "plot": (lambda x: nb.plot(record_with(x), "share", against=x), 3),
    "bars": (lambda x: nb.bars(record_with(x)), 1),
    "curves": (lambda x: nb.curves([1, 2], {x: [1, 2]}, title=x, xlabel=x, ylabel=x, caption=x), 4),
    "waterfall": (lambda x: nb.waterfall(record_with(x), "time", start=x, steps={"ours": x}), 2),
    "roofline": (lambda x: nb.plot_roofline(record_with(x)), 1),
    "stalls": (_stalls, 1),
    "scoreboard": (lambda x: nb.plot_scoreboard([_ROW | {"id": x, "gpu": x}]), 1),
    "profile": (lambda x: nb.draw_profile({x: {x: 1.0}}, x, x), 3),
    "bits": (lambda x: nb.draw_bits({x: [("sign", 8)]}, x), 1),
    "views": (lambda x: nb.draw_views({x: torch.zeros(2, 2)}, x), 1),
    "traffic": (lambda x: nb.draw_traffic({x: [("x", "add", "y")]}, x), 1),
    "timeline": (lambda x: nb.draw_timeline({"lane": [(0, 1, x)]}, x), 1),
}


@pytest.mark.parametrize("figure", FIGURES)
def test_a_figure_keeps_its_labels(shown, figure):
    draw, count = FIGURES[figure]
    label = " ".join(LABELS[2::-1]) if figure != "bits" else LABELS[0]
    _check_figure(shown(draw, label), label, count)


@every_label
def test_any_label_survives_matplotlib(shown, label):
    with warnings.catch_warnings(action="error", category=UserWarning):
        _check_figure(shown(FIGURES["curves"][0], label), label, 4)


def _check_figure(html, label, count):
    figure = ElementTree.fromstring(html.replace("xlink:", ""))
    assert sum(label in (text.text or "") for text in figure.iter("text")) >= count
    assert label in figure.find("figcaption").text
    assert "mathjax_ignore" in figure.get("class")


def test_no_axis_shows_the_source_of_maths(shown):
    lines = {"a": [1e-12, 1e12]}
    for log in (False, True):
        html = shown(
            nb.curves, [1, 1e9], lines, title="", xlabel="", ylabel="", caption="", log=log
        )
        assert "$" not in html


def test_an_interactive_figure_keeps_its_labels(shown):
    html = shown(nb.format_explorer, {LABELS[5]: torch.ones(2, 64)}, formats=["int8"])
    data = json.loads(re.search(r'"\), (\{"zooms.*\})\);\}\)', html)[1])
    assert data["weights"][0]["label"] == LABELS[5]
    assert LABELS[5] not in html


@pytest.fixture
def rendered(shown):
    """The output, by way of the site's own Markdown parser."""
    markdown_it = pytest.importorskip("markdown_it")
    plugin = pytest.importorskip("mdit_py_plugins.dollarmath").dollarmath_plugin
    parser = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).use(plugin)

    def render(function, *args):
        html = parser.render(shown(function, *args)).replace("<br>", "\n")
        return ElementTree.fromstring(f"<div>{html}</div>")

    return render


def _text(element):
    """Its text, which must have no formatting, and nothing that MathJax could pair."""
    assert all(inner.tag == "span" and not inner.attrib for inner in element)
    assert "$" not in "".join([element.text or "", *(inner.tail or "" for inner in element)])
    return "".join(element.itertext())


@pytest.mark.parametrize("label", [*LABELS, "__init__", "a*b*c", "2 * 3 * 4", "f[i](x)", "a\nb"])
def test_a_table_keeps_its_cells(rendered, label):
    table = rendered(nb.table, [label, "b"], [[label, 1]])
    cells = [*table.iter("th"), *table.iter("td")]
    assert list(map(_text, cells)) == [label, "b", label, "1"]


@pytest.mark.parametrize(
    ("cell", "html"),
    [
        ("`a | b<c>` and `$x$`", "<code>a | b&lt;c&gt;</code> and <code>$x$</code>"),
        ("**a|b**, *c*", "<strong>a|b</strong>, <em>c</em>"),
        ("**`x`**", "<strong><code>x</code></strong>"),
        ("Round $dQ$", 'Round <span class="math inline">dQ</span>'),
        ("$|x_i|$", r'<span class="math inline">\vert{}x_i\vert{}</span>'),
        ("[a_b](../c_d.ipynb#e)", '<a href="../c_d.ipynb#e">a_b</a>'),
        (r"n&nbsp;=\_", "n&#160;=_"),
    ],
)
def test_a_table_keeps_the_markdown_that_is_meant(rendered, cell, html):
    (found,) = rendered(nb.table, ["a"], [[cell]]).iter("td")
    assert ElementTree.tostring(found).decode().strip() == f"<td>{html}</td>"


def test_literal_text_is_itself_in_prose_and_in_a_table(rendered):
    draw = random.Random(0)
    pieces = [*"$\\<>&[]()|*`~_#-+:!.=1a ", "**", "__", "~~", "1. ", "&amp;", "<br>", "a\na"]
    for _ in range(400):
        text = "".join(draw.choices(pieces, k=draw.randint(1, 7))).strip() or "a"
        assert [_text(p) for p in rendered(nb.say, nb.literal(text)).findall("p")] == [text]
        assert [_text(p) for p in rendered(nb.table, [nb.literal(text)], []).iter("th")] == [text]


@pytest.mark.parametrize("text", [__file__, "http is a protocol"])
def test_prose_is_never_taken_for_a_file_or_an_address(shown, text):
    assert shown(nb.say, text) == text


@every_label
def test_a_caption_keeps_the_name_of_the_gpu(rendered, label):
    (caption,) = rendered(nb.caption, made_up_record(gpu=label)).iter("small")
    assert f"Recorded on {label}, " in _text(caption)


def test_source_with_a_fence_in_it_stays_in_its_block(rendered):
    def documented():
        """Not indented, so that it would end the block:

```
"""  # fmt: skip

    (block,) = rendered(nb.show_source, documented)
    assert "\n```\n" in block.find("code").text
