"""The kernel on the page is the kernel that ships."""

import ast
import json
import re

import pytest

import kernelbook
from kernelbook import notebook as nb
from kernelbook.notebook import _whole, shipped
from tests.helpers import ROOT

KERNELS = [d for d in shipped.definitions() if d.is_kernel]


def _calls_in_chapters():
    for path in (ROOT / "book").glob("[0-9]*/*.ipynb"):
        for cell in json.loads(path.read_text())["cells"]:
            source = "".join(cell["source"])
            if cell["cell_type"] == "code" and "nb.show_whole(" in source:
                for node in ast.walk(ast.parse(source)):
                    if isinstance(node, ast.Call) and ast.unparse(node.func) == "nb.show_whole":
                        yield [ast.unparse(a).strip("'").split(".")[-1] for a in node.args]


@pytest.fixture
def page(monkeypatch):
    def show(*things):
        outputs = []
        monkeypatch.setattr(_whole, "display", outputs.append)
        nb.show_whole(*things)
        return outputs[0].data

    return show


def test_the_map_has_every_kernel_and_every_op():
    text = "\n".join(p.read_text() for p in (ROOT / "kernels/kernelbook/ops").rglob("*.py"))
    assert sorted(k.name for k in KERNELS) == sorted(re.findall(r"def (_\w+_kernel)\(", text))
    homes = {
        name: getattr(getattr(kernelbook, name), "__module__", "") for name in kernelbook.__all__
    }
    assert set(shipped.ops()) == {n for n, home in homes.items() if ".ops." in home}


def test_a_chapter_shows_or_links_to_every_kernel():
    covered = set()
    for names in _calls_in_chapters():
        covered.update(*_whole.shown_and_named(*names))
    assert [k.name for k in KERNELS if k not in covered] == []


def test_each_kernel_comes_with_every_helper_that_it_calls(page):
    helpers = {d.name for d in shipped.definitions() if re.search(r"@\w+\.jit", d.source)}
    for kernel in KERNELS:
        text = page(kernel.name)
        assert _whole.without_tool_comments(kernel.source) in text
        code = text.partition("<summary>Launched by")[0]
        called = helpers.intersection(re.findall(r"(?<!\w)(?<!l\.)(\w+)\(", code))
        assert {name for name in called if f"def {name}(" not in code} == set(), kernel.name


def test_an_op_its_kernel_and_a_name_all_serve(page):
    from kernelbook.ops.rope import _rope_kernel

    assert page(_rope_kernel) == page("_rope_kernel")
    assert "`nb.edit(kernelbook.rope)`" in page(kernelbook.rope)
    assert '`nb.edit("_normed_rope_kernel")`' in page("_normed_rope_kernel")  # it is not exported


def test_only_the_site_has_links(page, monkeypatch):
    monkeypatch.delenv("KERNELBOOK_STATIC_SITE", raising=False)
    assert "href" not in page(kernelbook.rms_norm)
    monkeypatch.setenv("KERNELBOOK_STATIC_SITE", "1")
    assert 'href="../source/_wide_norm.html#_wide_norm_kernel"' in page(kernelbook.rms_norm)


@pytest.mark.parametrize(
    ("thing", "error", "message"),
    [
        ("_rop_kernel", ValueError, "Did you mean '_rope_kernel'"),
        ("_launch", ValueError, "Several files .* 'rope._launch'"),
        (kernelbook.reference.rope, TypeError, "one of kernelbook's ops"),
        (None, TypeError, "got NoneType"),
    ],
)
def test_anything_else_is_refused(thing, error, message):
    with pytest.raises(error, match=message):
        nb.show_whole(thing)
