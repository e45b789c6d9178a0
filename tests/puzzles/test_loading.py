"""Answers in files, as people write them."""

import sys

import pytest

from kernelbook import puzzles
from tests.puzzles.answers import words_of

SOLVED = puzzles.lookup("vector-add").solution_source
IMPORTED_LATE = "def vector_add(x, y, out):\n    import mine\n    mine.vector_add(x, y, out)"
WITH_A_DATACLASS = f"""from __future__ import annotations
import dataclasses, pickle

@dataclasses.dataclass
class Settings:
    block: int = 512

pickle.dumps(Settings())
{SOLVED}"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "from mine import vector_add", "mine.py": SOLVED},
        {"a.py": "from .mine import vector_add", "mine.py": SOLVED},
        {"a.py": "from work.mine import vector_add", "work/mine.py": SOLVED},
        {"work/a.py": "from work.b import *", "work/b.py": SOLVED, "work/__init__.py": ""},
        {"a.py": IMPORTED_LATE, "mine.py": SOLVED},
        {"a.py": WITH_A_DATACLASS},
        {"a.py": f"{SOLVED}\nif __name__ == '__main__':\n    1 / 0"},
        {"a.py": f"{SOLVED}\nimport argparse\nargparse.ArgumentParser().parse_args()"},
        {"a.py": f"{SOLVED}\nfrom kernelbook.puzzles import check\ncheck('vector-add', __file__)"},
        {"my answer (2).txt": SOLVED},
    ],
    ids=[
        "a file beside it",
        "a relative import",
        "a folder beside it",
        "its own package",
        "an import in the launcher",
        "a dataclass",
        "a main block",
        "options of its own",
        "a check of its own",
        "any name",
    ],
)
def test_it_passes_and_leaves_nothing_behind(tmp_path, capsys, files):
    before = sys.path[:], sys.argv[:]
    grade = puzzles.grade("vector-add", write(tmp_path, files))
    assert grade, grade
    assert (sys.path, sys.argv) == before
    assert not {"mine", "work", "answer_to_vector_add"} & set(sys.modules)
    assert not list(tmp_path.rglob("__pycache__"))
    assert capsys.readouterr().out == ""


def test_an_edit_to_the_file_beside_it_is_seen_at_once(tmp_path):
    answer = write(tmp_path, {"a.py": "from mine import vector_add", "mine.py": SOLVED})
    assert puzzles.grade("vector-add", answer)
    write(tmp_path, {"mine.py": SOLVED.replace("offsets < n", "offsets < m")})
    assert "of mine.py" in words_of(puzzles.grade("vector-add", answer))


def test_a_workspace_made_as_the_file_loads_is_poisoned(tmp_path):
    source = SOLVED.replace("(x, y, out, len", "(x, UNSET, out, len")
    source += "import torch\nUNSET = torch.empty(2**12)\nassert UNSET.isnan().all()"
    assert "is nan" in words_of(puzzles.grade("vector-add", write(tmp_path, {"a.py": source})))


def test_what_cannot_be_an_answer_is_refused_unread(tmp_path):
    with (tmp_path / "huge.py").open("wb") as file:
        file.truncate(2**21)
    for path in (tmp_path / "huge.py", "/dev/null"):
        with pytest.raises(ValueError, match="an ordinary file of at most 1,048,576 bytes"):
            puzzles.grade("vector-add", path)
    with pytest.raises(ValueError, match="is a notebook"):
        puzzles.grade("vector-add", write(tmp_path, {"a.ipynb": "{}"}))


@pytest.mark.parametrize("option", [{"timeout": -1}, {"timeout": float("nan")}, {"seed": -1}])
def test_a_bad_option_is_refused_before_the_file_runs(tmp_path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be between"):
        puzzles.grade("vector-add", write(tmp_path, {"a.py": "1 / 0"}), **option)
