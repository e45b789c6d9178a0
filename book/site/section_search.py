"""A Sphinx extension that searches sections, where Sphinx searches pages.

It writes out the text of every section, glossary term and API entry, and static/search.js ranks
them with MiniSearch. That needs no server, so it works on a site that is opened from a folder.
The shipped kernels are listed apart, and found only by name, so that they do not bury the chapters.
Without MiniSearch, which `make book` fetches with npm, Sphinx's own search stays.
"""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import source_pages
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

_LIBRARY = "_build/vendor/minisearch/index.js"
_ERRORS, _GLOSSARY = "book/appendices/errors", "book/appendices/glossary"
_NOT_PROSE = re.compile(r"<(svg|script|style)\b.*?</\1>|<[^>]*>", re.DOTALL)


def _has_library(app: Sphinx) -> bool:
    return (Path(app.srcdir) / _LIBRARY).exists()


def _anchor_terms(app: Sphinx, tree: nodes.document) -> None:
    """A term of the glossary is a paragraph that starts in bold."""
    if app.env.docname == _GLOSSARY:
        for term in tree.findall(nodes.strong):
            if not term.parent.astext().startswith(term.astext()) or term.parent["ids"]:
                continue
            term.parent["ids"].append(f"term-{nodes.make_id(term.astext())}")
            term.parent["term"] = term.astext().rstrip(".")


def _heading(node: nodes.Node) -> tuple[str, str] | None:
    """The anchor and the title of a node that is a result of its own."""
    if isinstance(node, nodes.section):
        return node["ids"][0], node[0].astext()
    if isinstance(node, nodes.paragraph) and "term" in node:
        return node["ids"][0], node["term"]
    if isinstance(node, addnodes.desc) and (signature := node.next_node(addnodes.desc_signature)):
        return (signature["ids"][0], signature["fullname"]) if signature["ids"] else None
    return None


def _own_text(node: nodes.Node) -> Iterator[str]:
    """What a reader sees of a node, but for its title and the results inside it."""
    if isinstance(node, nodes.raw):
        yield html.unescape(_NOT_PROSE.sub(" ", node.astext()))
    elif isinstance(node, addnodes.desc_signature):  # only it knows its brackets and commas
        yield f"{node.astext()} "
    elif isinstance(node, nodes.Element):
        # A cell's output comes in several forms, and its plain text only stands in for the others.
        children = [c for c in node if not isinstance(c, nodes.title) and not _heading(c)]
        if node.get("nb_element") == "mime_bundle" and len(children) > 1:
            children = [c for c in node if c["mime_type"] != "text/plain"]
        for child in children:
            yield from _own_text(child)
        yield "" if isinstance(node, nodes.Inline) else " "
    else:
        yield node.astext()


def _messages(section: nodes.Node) -> list[str]:
    blocks = (child for child in section.children if isinstance(child, nodes.literal_block))
    return [block.astext() for block in blocks if block.get("language") == "text"]


def _entries(app: Sphinx, page: str) -> Iterator[dict[str, Any]]:
    for node in app.env.get_doctree(page).findall(nodes.Element):
        if heading := _heading(node):
            anchor, title = heading
            yield {
                "address": f"{app.builder.get_target_uri(page)}#{anchor}",
                "page": app.env.titles[page].astext(),
                "title": title,
                "text": " ".join("".join(_own_text(node)).split()),
                "name": anchor if isinstance(node, addnodes.desc) else "",
                "messages": _messages(node) if page == _ERRORS else [],
            }


def _write_sections(app: Sphinx, error: Exception | None) -> None:
    """As a script, since a page that was opened from a folder may not fetch a file."""
    if error is None and app.builder.format == "html" and _has_library(app):
        entries = [entry for page in app.env.collect_relations() for entry in _entries(app, page)]
        kernels = list(source_pages.search_entries(app))
        script = (
            f"const SECTIONS = {json.dumps(entries)};\nconst KERNELS = {json.dumps(kernels)};\n"
        )
        (Path(app.outdir) / "sections.js").write_text(script, encoding="utf-8")


def _choose_template(app: Sphinx, page: str, *_: Any) -> str | None:
    return "search-sections.html" if page == "search" and _has_library(app) else None


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", _anchor_terms)
    app.connect("html-page-context", _choose_template)
    app.connect("build-finished", _write_sections)
    return {"parallel_read_safe": True}
