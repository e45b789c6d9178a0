"""Runs the file that holds an answer, as Python would if it imported it."""

import contextlib
import contextvars
import importlib
import linecache
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelbook.puzzles._crashes import as_failures
from kernelbook.puzzles._deadline import deadline
from kernelbook.puzzles._grade import Failure
from kernelbook.puzzles._puzzle import Puzzle
from kernelbook.puzzles._slips import slip_behind
from kernelbook.testing import new_memory_filled

IS_LOADING = contextvars.ContextVar("is_loading", default=False)
_MOST_BYTES = 2**20


def _read(puzzle: Puzzle, path: Path) -> str:
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}. `kernelbook puzzle start {puzzle.name}` writes one to start from."
        )
    if path.suffix == ".ipynb":
        raise ValueError(
            f"{path} is a notebook. In one of its cells, run "
            f'puzzles.check("{puzzle.name}", {puzzle.launcher_name}).'
        )
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} must be an ordinary file of at most {_MOST_BYTES:,} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Failure(
            f"It is not UTF-8 text: {error}.", "It has another encoding. Save it as UTF-8."
        ) from None


def _places(module: ModuleType | None) -> set[Path]:
    """The folders on the path in which a top-level module or package was found."""
    spec = getattr(module, "__spec__", None)
    locations = spec and (spec.submodule_search_locations or [spec.origin])
    return {Path(location).parent for location in locations or () if location}


@contextlib.contextmanager
def _as_a_script(path: Path, name: str) -> Iterator[None]:
    """Within this, the files beside `path` can be imported. They are read afresh each time."""
    root = next((p for p in path.parents if not (p / "__init__.py").exists()), path.parent)
    folders, known = {path.parent, root}, set(sys.modules)
    before = sys.path[:], sys.argv, sys.dont_write_bytecode
    sys.path[:0], sys.argv = [str(path.parent), str(root)], [str(path)]
    sys.dont_write_bytecode = True  # which would hide an edit that was made in the same second
    importlib.invalidate_caches()
    try:
        yield
    finally:
        new = set(sys.modules) - known
        own = {n for n in new if "." not in n and _places(sys.modules[n]) & folders} | {name}
        for imported in new:
            if imported.partition(".")[0] in own:
                del sys.modules[imported]
        sys.path[:], sys.argv, sys.dont_write_bytecode = before


def run_source(
    puzzle: Puzzle, text: str, file: str, module: ModuleType, timeout: float | None
) -> Callable[..., Any]:
    """Runs the text in the module, and returns its launcher."""
    # Triton reads a kernel's source through linecache. With no time, this entry never goes stale.
    linecache.cache[file] = (len(text), None, [f"{x}\n" for x in text.split("\n")], file)
    try:
        code = compile(text, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = (
            f"\n    {error.text.strip()}" if isinstance(error, SyntaxError) and error.text else ""
        )
        raise Failure(f"{type(error).__name__}: {error}{line}", "It is not valid Python.") from None
    token = IS_LOADING.set(True)
    try:
        with as_failures(), new_memory_filled(), deadline(timeout):
            exec(code, vars(module))
    finally:
        IS_LOADING.reset(token)
    if puzzle.launcher_name not in vars(module):
        raise Failure(
            f"It defines no function called {puzzle.launcher_name}.",
            'The launcher has been renamed, or is under `if __name__ == "__main__":`, or this file '
            "is for another puzzle.",
        )
    if mismatch := puzzle.mismatch(launcher := getattr(module, puzzle.launcher_name)):
        cause = slip_behind(mismatch) or "The starter's arguments were changed."
        raise Failure(f"{puzzle.launcher_name} {mismatch}.", cause)
    return launcher


@contextlib.contextmanager
def loaded(puzzle: Puzzle, path: Path, timeout: float | None) -> Iterator[Callable[..., Any]]:
    """Gives the file's launcher. It may import more when it is called, so call it within this."""
    text, path = _read(puzzle, path), path.resolve()
    module = ModuleType(f"answer_to_{puzzle.launcher_name}")
    module.__file__ = str(path)
    module.__path__, module.__package__ = [str(path.parent)], module.__name__  # `from . import`
    with _as_a_script(path, module.__name__):
        sys.modules[module.__name__] = module  # where dataclasses, typing and pickle look for it
        yield run_source(puzzle, text, str(path), module, timeout)
