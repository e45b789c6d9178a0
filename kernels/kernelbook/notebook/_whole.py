"""Shows a shipped kernel whole, with all that it calls."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

from IPython.display import Markdown, display

from kernelbook.notebook import shipped
from kernelbook.notebook._markdown import code_block
from kernelbook.notebook._source import without_tool_comments
from kernelbook.notebook.shipped import Definition
from kernelbook.runtime import python_function


def on_static_site() -> bool:
    return bool(os.environ.get("KERNELBOOK_STATIC_SITE"))


def name_of(thing: Any) -> str:
    """What `shipped.find` takes, for an op, a kernel, a helper or a name."""
    if isinstance(thing, str):
        return thing
    function = python_function(thing)
    if not str(getattr(function, "__module__", "")).startswith("kernelbook.ops."):
        raise TypeError(
            "Expected one of kernelbook's ops, such as kernelbook.rms_norm, or one of their "
            f"kernels or its name, got {getattr(function, '__name__', type(thing).__name__)}"
        )
    return f"{function.__module__}.{function.__name__}"


def listing(definitions: Iterable[Definition], sources: dict[Definition, str] | None = None) -> str:
    """Their source, or what `sources` has in its place, under the name of each file."""
    files = []
    for file, group in itertools.groupby(definitions, lambda d: d.file):
        text, end = f"# kernelbook/ops/{file}", 0
        for d in group:
            is_adjacent = end in (0, d.first_line)
            text += ("\n" if is_adjacent else "\n\n\n") + (sources or {}).get(d, d.source)
            end = d.first_line + len(d.source.splitlines())
        files.append(text)
    return without_tool_comments("\n\n\n".join(files))


def folded(summary: str, code: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{code_block('python', code)}\n\n</details>"


def _names(definitions: Iterable[Definition]) -> str:
    return ", ".join(f"<code>{d.name}</code>" for d in definitions)


def _link(definition: Definition, label: str) -> str:
    """Every chapter is one folder below book/. Away from the site, there is no page to open."""
    if not on_static_site():
        return f"`{label}`"
    return f'<a href="../{definition.page}.html#{definition.name}"><code>{label}</code></a>'


def shown_and_named(*names: str) -> tuple[list[Definition], list[Definition]]:
    """The kernels that `show_whole` shows, and the others of the same ops, which it links to."""
    shown: list[Definition] = []
    ops = []
    for found in map(shipped.find, names):
        is_op = found in shipped.ops().values()
        shown += shipped.main_kernels(found) if is_op else [found]
        ops.append(found if is_op else shipped.op_of(found))
    others = [d for d in shipped.reached_from(*ops) if d.is_kernel and d not in shown]
    return shown, shipped.in_reading_order(others)


def _edit_call(names: list[str]) -> str:
    first, *rest = [shipped.find(name) for name in names]
    if first in shipped.ops().values():
        return f"nb.edit(kernelbook.{first.name})"
    op = shipped.op_of(first)
    found = [first, *(d for d in rest if d is not op and d in shipped.reached_from(op))]
    exported = [f"kernelbook.{op.name}"] if op in shipped.ops().values() else []
    return "nb.edit(" + ", ".join(exported + [f'"{d.name}"' for d in found]) + ")"


def show_whole(kernel: Any, *more: Any) -> None:
    """Shows shipped kernels whole. Give each as itself or by name, or give an op for its main ones.

    Helpers from a kernel's own file are shown with it. Those from other files, and its launcher,
    are folded below it. The op's other kernels are named, and on the site, linked to their source.
    """
    names = [name_of(thing) for thing in (kernel, *more)]
    kernels, others = shown_and_named(*names)
    files = {k.file: k for k in reversed(kernels)}
    needed = shipped.in_reading_order(shipped.reached_from(*kernels))
    parts = [code_block("python", listing(d for d in needed if d.file in files))]

    for file, group in itertools.groupby(needed, lambda d: d.file):
        if file not in files:
            helpers = list(group)
            parts.append(folded(f"From {file}: {_names(helpers)}", listing(helpers)))
    homes = {shipped.op_of(k) for k in kernels}
    launchers = [
        d
        for d in shipped.definitions()
        if d not in needed
        and any(k in d.needs for k in kernels)
        and any(d in shipped.reached_from(op) for op in homes)
    ]
    if launchers:
        parts.append(folded(f"Launched by {_names(launchers)}", listing(launchers)))

    notes = [f"To edit, check and race this code, run `{_edit_call(names)}` in a new cell."]
    if on_static_site():
        notes[0] = notes[0].replace("a new cell", "this chapter's notebook")
        notes.append(f"Full source: {', '.join(_link(k, file) for file, k in files.items())}.")
    if others:
        notes.append(f"The op can also launch {', '.join(_link(k, k.name) for k in others)}.")
        if not on_static_site():
            notes.append(f'`nb.show_whole("{others[0].name}")` shows one.')
    display(Markdown("\n\n".join([*parts, " ".join(notes)])))
