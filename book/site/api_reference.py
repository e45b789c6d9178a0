"""A Sphinx extension with the directive `api`, which has autodoc describe a module's public names.

    .. api:: kernelbook.bench

    .. api:: kernelbook softmax rms_norm

The first describes everything that the module exports, and the second only those names. autodoc
writes reStructuredText, so in a Markdown page the directive goes inside `{eval-rst}`.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import os
import pkgutil
import re
import textwrap
from types import ModuleType
from typing import Any, ClassVar
from unittest import mock

from docutils import nodes
from docutils.parsers.rst import directives
from markdown_it import MarkdownIt
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.docutils import SphinxDirective

# With HTML on, the <float> of a C++ template would be taken for a tag.
_MARKDOWN = MarkdownIt("commonmark", {"html": False})
_MOST_NAMES_WITHOUT_AN_INDEX = 5
_SETTINGS = {
    "autodoc_docstring_signature": False,
    "autodoc_inherit_docstrings": False,  # torch's are not Markdown
    "autodoc_member_order": "bysource",
    "autodoc_preserve_defaults": True,
    "python_maximum_signature_line_length": 80,
    "toc_object_entries": False,
}


@functools.cache
def _environment() -> dict[str, str]:
    """What importing the package makes of os.environ. The notebooks must not inherit that."""
    with mock.patch.dict(os.environ):
        importlib.import_module("kernelbook")
        return dict(os.environ)


def _exported(module: ModuleType) -> list[str]:
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
    ]


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def _render(markdown: str, folded_under: str = "") -> list[str]:
    """Markdown, as lines of reStructuredText."""
    if not markdown.strip():
        return []
    html = _MARKDOWN.render(markdown)
    html = re.sub("(?<!<pre>)<code>", '<code class="literal">', html)  # as the theme expects
    if folded_under:
        html = f"<details><summary>{folded_under}</summary>{html}</details>"
    return [".. raw:: html", "", *textwrap.indent(html, "   ").splitlines(), ""]


def _introduction(module: ModuleType) -> list[str]:
    """The module's docstring after its summary. The formatter leaves an example unindented."""
    text = (inspect.getdoc(module) or "").partition("\n\n")[2]
    if text and _is_python(text):
        return [".. code-block:: python", "", *textwrap.indent(text, "   ").splitlines(), ""]
    return _render(text)


def _constant_doc(module: ModuleType, name: str) -> str:
    """The string below the assignment, which may be in one of a package's own modules."""
    children = pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}.")
    for source in [module.__name__, *(child.name for child in children)]:
        if lines := ModuleAnalyzer.for_module(source).find_attr_docs().get(("", name)):
            return "\n".join(lines)
    return ""


def _fields(owner: type) -> list[str]:
    if dataclasses.is_dataclass(owner):
        return [field.name for field in dataclasses.fields(owner)]
    return list(getattr(owner, "_fields", []))


def _commented_fields(owner: type) -> list[str]:
    """Each field with a comment beside or above it. The signature already has the others."""
    lines = []
    source = inspect.getsource(owner)
    for name in _fields(owner):
        match = re.search(rf"^(?:    # (.*)\n)?    {name}: .*?(?:  # (.*))?$", source, re.MULTILINE)
        if match and (comment := match[2] or match[1]) and not name.startswith("_"):
            sentence = f"{comment[0].upper()}{comment[1:].removesuffix('.')}."
            lines += [f".. attribute:: {name}", "", *(f"   {line}" for line in _render(sentence))]
    return lines


class _Api(SphinxDirective):
    required_arguments = 1
    optional_arguments = 1
    final_argument_whitespace = True
    # A constant's value is shown only on request, as some depend on the machine that builds.
    option_spec: ClassVar = {"values": directives.flag}

    def run(self) -> list[nodes.Node]:
        with mock.patch.dict(os.environ, _environment()):
            module = importlib.import_module(self.arguments[0])
            names = " ".join(self.arguments[1:]).split()
            lines = [f".. currentmodule:: {module.__name__}", ""]
            if not names:
                names = _exported(module)
                lines = [f".. module:: {module.__name__}", "", *_introduction(module)]
            if len(names) > _MOST_NAMES_WITHOUT_AN_INDEX:
                links = " ".join(f":py:obj:`~{module.__name__}.{name}`" for name in names)
                lines += [".. container:: kb-api-index", "", f"   {links}", ""]
            for name in names:
                lines += [*self._describe(getattr(module, name), name), ""]
            content = self.parse_text_to_nodes("\n".join(lines))
        return [nodes.container("", *content, classes=["kb-api"])]

    def _describe(self, value: object, name: str) -> list[str]:
        if inspect.isclass(value):
            options = [":members:", ":undoc-members:", ":special-members: __call__, __getitem__"]
            options.append(f":exclude-members: {', '.join(['extra_repr', *_fields(value)])}")
            if value.__bases__ not in [(object,), (tuple,)]:
                options.append(":show-inheritance:")
            kind = "exception" if issubclass(value, Exception) else "class"
            return [f".. auto{kind}:: {name}", *(f"   {option}" for option in options)]
        if callable(value):
            return [f".. autofunction:: {name}"]
        return [f".. autodata:: {name}", *([] if "values" in self.options else ["   :no-value:"])]


def _docstring(app: Sphinx, what: str, name: str, value: Any, _: Any, lines: list[str]) -> None:
    parent, _, last = name.rpartition(".")
    text = "\n".join(lines)
    if what == "data":
        text = _constant_doc(importlib.import_module(parent), last)
    elif what == "class" and text.startswith(f"{last}("):  # written by `dataclass`
        text = ""
    lines[:] = _render(text)
    if what == "class":
        lines += _commented_fields(value)
    elif what == "function" and value.__module__.startswith("kernelbook.ops."):
        about = inspect.getdoc(inspect.getmodule(value)) or ""
        if "\n\n" in about:  # more than a summary
            lines += _render(about, folded_under="Formula and cost")


def _as_python(text: str) -> str:
    """autodoc's `<factory>` does not parse, and it puts a stray list into `Callable[..., T]`."""
    return text.replace("<factory>", "...").replace("Callable[[...],", "Callable[...,")


def _signature(
    app: Sphinx, what: str, name: str, value: Any, _: Any, arguments: str | None, result: str | None
) -> tuple[str | None, str | None]:
    return arguments and _as_python(arguments), result and _as_python(result)


def _bases(app: Sphinx, name: str, value: Any, _: Any, bases: list[Any]) -> None:
    """Or else our GELU would seem to inherit from itself."""
    for i, base in enumerate(bases):
        if base.__module__.startswith("torch.nn."):
            bases[i] = f":py:class:`torch.nn.{base.__name__}`"


def _configure(app: Sphinx, config: Config) -> None:
    for name, value in _SETTINGS.items():
        config[name] = value


def setup(app: Sphinx) -> dict[str, bool]:
    app.setup_extension("sphinx.ext.autodoc")
    app.add_directive("api", _Api)
    app.connect("config-inited", _configure)
    app.connect("autodoc-process-docstring", _docstring)
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-process-bases", _bases)
    return {"parallel_read_safe": True}
