"""A Sphinx extension that makes a page of each file in `kernelbook.ops`, with an anchor for each
definition, and links from the names in it. The directive `shipped-kernels` lists the kernels."""

import ast
import functools
import html
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

_INDEX = "book/appendices/source"
_NAME = re.compile(r'<span class="n[a-z]?">(\w+)</span>')


@functools.cache
def _shipped() -> Any:
    """Loaded by its path: importing the package would change what the notebooks inherit."""
    package: Any = importlib.util.find_spec("kernelbook")
    path = Path(package.origin).parent / "notebook" / "shipped.py"
    spec: Any = importlib.util.spec_from_file_location("shipped", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _address(page: str, target: str) -> str:
    return os.path.relpath(f"{target}.html", Path(page).parent)


def _link(page: str, definition: Any, label: str) -> str:
    return f'<a href="{_address(page, f"book/{definition.page}")}#{definition.name}">{label}</a>'


def _kernel_links(page: str, definitions: Any) -> str:
    return ", ".join(_link(page, d, f"<code>{d.name}</code>") for d in definitions if d.is_kernel)


def _by_file() -> Iterator[tuple[str, list[Any]]]:
    for file, group in itertools.groupby(_shipped().definitions(), lambda d: d.file):
        yield file, list(group)


class _Kernels(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        self.env.note_reread()
        page, items = self.env.docname, []
        for file, definitions in _by_file():
            kernels = _kernel_links(page, definitions)
            link = f'<a href="{_address(page, f"book/{definitions[0].page}")}">{file}</a>'
            items.append(f"<li>{link}{kernels and ': '}{kernels}</li>")
        return [nodes.raw("", f'<ul class="kb-files">{"".join(items)}</ul>', format="html")]


def _code(app: Sphinx, text: str) -> str:
    highlighted = app.builder.highlighter.highlight_block(text, "python")  # type: ignore[attr-defined]
    return f'<div class="highlight-python notranslate">{highlighted}</div>'


def _section(app: Sphinx, page: str, definitions: list[Any], text: str) -> str:
    targets = {use.spelling: use.target for d in definitions for use in d.uses}

    def linked(match: re.Match[str]) -> str:
        target = targets.get(match[1])
        is_ours = isinstance(target, _shipped().Definition) and target not in definitions
        return _link(page, target, match[0]) if is_ours else match[0]

    anchors = "".join(f'<div class="kb-anchor" id="{d.name}"></div>' for d in definitions)
    return anchors + _NAME.sub(linked, _code(app, text))


def _start(lines: list[str], definition: Any) -> int:
    """A comment that heads a group of definitions goes with the first of them."""
    start = definition.first_line - 1
    while start and lines[start - 1][:1] in ("", "#"):
        start -= 1
    return start


def _body(app: Sphinx, page: str, file: str, definitions: list[Any]) -> str:
    path = Path(_shipped().__file__).parent.parent / "ops" / file
    lines = path.read_text(encoding="utf-8").splitlines()
    runs: list[list[Any]] = []  # a function or a class, or the statements between two
    for definition in definitions:
        if not runs or hasattr(definition.node, "body") or hasattr(runs[-1][0].node, "body"):
            runs.append([])
        runs[-1].append(definition)
    starts = [0, *(_start(lines, run[0]) for run in runs), len(lines)]
    texts = ["\n".join(lines[start:stop]).strip() for start, stop in itertools.pairwise(starts)]
    sections = (_section(app, page, run, t) for run, t in zip([[], *runs], texts, strict=True))
    kernels = _kernel_links(page, definitions)
    title = html.escape(f"ops/{file}").replace("/", "/<wbr>")
    return (
        f'<section class="kb-source"><h1>{title}</h1>'
        f'<p>One file of <a href="{_address(page, _INDEX)}">the source</a>. '
        f"{kernels and f'Its kernels: {kernels}.'}</p>{''.join(sections)}</section>"
    )


def _pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    if _INDEX in app.env.found_docs:
        for file, definitions in _by_file():
            page = f"book/{definitions[0].page}"
            context = {"title": f"ops/{file}", "body": _body(app, page, file, definitions)}
            yield page, context, "page.html"


def search_entries(app: Sphinx) -> Iterator[dict[str, str]]:
    """A result for each kernel, in the form that section_search.py writes."""
    for kernel in _shipped().definitions() if _INDEX in app.env.found_docs else []:
        if kernel.is_kernel:
            yield {
                "address": f"book/{kernel.page}.html#{kernel.name}",
                "page": f"The source: ops/{kernel.file}",
                "title": kernel.name,
                "text": " ".join((ast.get_docstring(kernel.node) or "").split()),
            }


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("shipped-kernels", _Kernels)
    app.connect("html-collect-pages", _pages)
    app.add_css_file("source.css")
    return {"parallel_read_safe": True}
