"""Finds the Python behind a file name and a line number, in a module or in a notebook's cell."""

import ast
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch
import triton

_PACKAGE = Path(__file__).parent.parent
# Between a launcher and its kernel, and under each of the kernel's operations.
_MACHINERY = (
    *(f"{Path(path)}{os.sep}" for path in (*triton.__path__, *torch.__path__, *np.__path__)),
    *(f"{_PACKAGE / folder}{os.sep}" for folder in ("runtime", "interpreter", "inspection")),
    "<string>",  # the methods that a dataclass or a named tuple writes for itself
    "<frozen ",
)


class Source(NamedTuple):
    """A line of a kernel, or of one of its helpers."""

    function: str
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        place = f"at line {self.line} of {short_name(self.file)}"
        return f"  in {self.function}, {place}:\n    {self.text}"


class Definition(NamedTuple):
    name: str
    file: str
    first: int  # the line with `def`
    last: int


def definition_at(file: str, number: int) -> Definition | None:
    """The innermost function around this line, if its source can still be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    around = [
        Definition(node.name, file, node.lineno, node.end_lineno or node.lineno)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and node.lineno <= number <= (node.end_lineno or 0)
    ]
    return max(around, key=lambda definition: definition.first, default=None)


def short_name(file: str) -> str:
    """IPython gives each cell a file with a meaningless name."""
    return "its cell" if re.search(r"ipykernel_|ipython-input", file) else Path(file).name


def quote(file: str, number: int) -> str:
    definition = definition_at(file, number)
    code = linecache.getline(file, number).strip()
    if definition:
        return str(Source(definition.name, file, number, code))
    return f"  at line {number} of {short_name(file)}:\n    {code}"


def sources_of(frames: Iterable[tuple[FrameType, int]]) -> tuple[Source, ...]:
    """The lines that these frames are at, leaving out the libraries' and our own."""
    return tuple(
        Source(frame.f_code.co_name, file, line, linecache.getline(file, line).strip())
        for frame, line in frames
        if not (file := frame.f_code.co_filename).startswith(_MACHINERY)
    )


def sources_in_this_launch() -> tuple[Source, ...]:
    """The lines that the interpreter has reached, from the innermost call out to the kernel."""
    frames = traceback.walk_stack(sys._getframe())
    return sources_of(
        itertools.takewhile(lambda at: at[0].f_code.co_qualname != "GridExecutor.__call__", frames)
    )
