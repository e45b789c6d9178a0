import hashlib
from types import ModuleType

from kernelbook import puzzles
from kernelbook.puzzles._loading import run_source


def launcher_from(name, source):
    file = f"/answers/{hashlib.sha1(source.encode()).hexdigest()[:8]}.py"
    return run_source(puzzles.lookup(name), source, file, ModuleType("answer"), timeout=None)


def edited_solution(name, changes):
    source = puzzles.lookup(name).solution_source
    for old, new in changes.items():
        assert old in source, f"the solution of {name} no longer has {old!r}"
        source = source.replace(old, new)
    return launcher_from(name, source)


def words_of(grade):
    """The report, without its line breaks."""
    return " ".join(str(grade).split())
