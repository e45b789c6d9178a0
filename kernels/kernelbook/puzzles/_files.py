"""The files in which readers write their answers."""

import re
import textwrap
from pathlib import Path

from kernelbook.puzzles._puzzle import Puzzle


def path_for(puzzle: Puzzle, path: str | Path | None) -> Path:
    folder_or_file = Path(path or ".").expanduser()
    is_folder = folder_or_file.is_dir() or str(path).endswith("/")
    return folder_or_file / f"{puzzle.launcher_name}.py" if is_folder else folder_or_file


def as_plain_text(markdown: str, width: int = 80) -> str:
    paragraphs = re.sub(r"(?s)\*\*(\S.*?)\*\*", r"\1", markdown).split("\n\n")
    return "\n\n".join(textwrap.fill(" ".join(p.split()), width) for p in paragraphs)


def _file_text(puzzle: Puzzle) -> str:
    rules = "".join(f"\n\nRule: {rule.text}" for rule in puzzle.rules)
    about = as_plain_text(f"{puzzle.title}\n\n{puzzle.statement}{rules}")
    commands = "\n".join(
        f"    kernelbook puzzle {command} {puzzle.name}"
        for command in ("check", "hint", "solution")
    )
    imports, code = puzzle.starter_source.removeprefix("import torch\n").split("\n\n\n", 1)
    specification = f"# The specification.\n{puzzle.specification_source}"
    return (
        f'r"""{about}\n\n{commands}\n"""\n\nimport torch\n{imports}\n\n\n{specification}\n\n{code}'
    )


def write_starter(puzzle: Puzzle, path: Path) -> None:
    text = _file_text(puzzle)
    if in_the_way := next((parent for parent in path.parents if parent.is_file()), None):
        raise NotADirectoryError(f"Cannot write {path}, because {in_the_way} is not a folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise FileExistsError(
            f"{path} already exists, and was left as it is. To start again, give another file name."
        ) from None
