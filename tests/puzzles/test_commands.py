"""`kernelbook puzzle`, and the files that it writes and reads."""

from pathlib import Path

import pytest

from kernelbook import puzzles
from kernelbook.cli import main
from kernelbook.puzzles import PUZZLES

SOLVED = f"# Café, solved\n{PUZZLES['vector-add'].solution_source}"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["puzzle", *arguments]) == status, capsys.readouterr()
        return " ".join("".join(capsys.readouterr()).split())

    return run


def test_list_names_every_puzzle(command):
    words = command("list")
    assert all(
        f"{name} {puzzle.chapter} {puzzle.title}" in words for name, puzzle in PUZZLES.items()
    )


def test_start_fail_solve_and_pass(command):
    assert "kernelbook puzzle start vector-add" in command("check", "vector-add", status=1)
    assert "Wrote vector_add.py" in command("start", "vector-add")
    assert "no tl.store yet" in command("check", "vector-add", status=1)
    file = Path("vector_add.py")
    body = "\n".join(SOLVED.splitlines()[8:13])
    file.write_text(file.read_text().replace("    pass  # your code goes here", body))
    assert command("check", "vector-add").startswith("vector-add: passed")
    assert command("check", "vector_add.py", "--seed", "5", "--timeout", "0")


@pytest.mark.parametrize("name", PUZZLES)
def test_a_started_file_has_the_statement_and_a_specification_that_runs(name, tmp_path):
    puzzle, namespace = PUZZLES[name], {}
    path = puzzles.start(name, tmp_path)
    exec(compile(path.read_text(), path, "exec"), namespace)
    assert " ".join(puzzle.statement.replace("**", "").split()) in " ".join(
        namespace["__doc__"].split()
    )
    assert puzzle.mismatch(namespace[puzzle.launcher_name]) is None
    *inputs, out = puzzles.example(name)
    result = namespace[puzzle.specification.__name__](*inputs[: len(puzzle.input_names)])
    assert (result[-1] if isinstance(result, tuple) else result).shape == out.shape


def test_start_never_overwrites(command):
    Path("vector_add.py").write_text("my work")
    Path("empty.py").touch()
    Path("link.py").symlink_to("elsewhere.py")
    for arguments in ([], ["."], ["vector_add.py"], ["empty.py"], ["link.py"]):
        assert "was left as it is" in command("start", "vector-add", *arguments, status=1)
    assert Path("vector_add.py").read_text() == "my work"
    assert Path("empty.py").read_text() == ""
    assert not Path("elsewhere.py").exists()


def test_start_in_another_folder(command):
    assert "check gelu 'my work/gelu.py'" in command("start", "gelu", "my work/")
    assert "no tl.store yet" in command("check", "gelu", "my work", status=1)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\r"), ("utf-8-sig", "\r\n")])
def test_check_reads_utf_8_with_any_line_ends(command, encoding, line_end):
    def save(text):
        data = text.rstrip().replace("\n", line_end).encode(encoding)
        Path("answer.py").write_bytes(data)
        return data

    data = save(SOLVED)
    assert "passed" in command("check", "vector-add", "answer.py")
    assert Path("answer.py").read_bytes() == data
    save(SOLVED.replace("x + y, mask=inside", "x + y"))
    words = command("check", "vector-add", "answer.py", status=1)
    assert "at line 13 of answer.py: tl.store(out_ptr + offsets, x + y)" in words


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_check_says_that_a_file_is_not_utf_8(command, encoding):
    Path("vector_add.py").write_text(SOLVED, encoding=encoding)
    assert "Save it as UTF-8" in command("check", "vector-add", status=1)


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf", "1e-9", "soon"])
def test_a_bad_timeout(capsys, seconds):
    with pytest.raises(SystemExit, match="2"):
        main(["puzzle", "check", "vector-add", "--timeout", seconds])
    assert f"seconds, or 0 for no limit, got '{seconds}'" in capsys.readouterr().err


def test_a_bad_seed_or_path(command):
    Path("mine.py").touch()
    assert "seed must be between" in command("check", "gelu", "mine.py", "--seed", "-1", status=1)
    assert "kernelbook puzzle check PUZZLE mine.py" in command("check", "mine.py", status=1)
    assert "mine.py is not a folder" in command("start", "gelu", "mine.py/gelu.py", status=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def vector_add(x, y, out:\n", "SyntaxError"),
        ("x = 1\0", "not valid Python"),
        ("", "no function called vector_add"),
        ("def vector_add(x, y): pass", "takes (x, y, out)"),
        ("\nimport trition", "at line 2 of vector_add.py: import trition"),
        ("tl.constexpr", "An import is missing"),
        (SOLVED.replace("def vector_add(", "@triton.jit\ndef vector_add("), "is plain Python"),
        ("while True: pass", "stopped after 0.3 s"),
    ],
)
def test_a_file_that_does_not_load(command, text, words):
    Path("vector_add.py").write_text(text)
    assert words in command("check", "vector-add", "--timeout", "0.3", status=1)


def test_hints_come_one_at_a_time_and_the_solution_passes(command, capsys):
    assert "Hint 1 of 2" in command("hint", "softmax")
    assert "harmless" not in command("hint", "softmax")
    assert "harmless" in command("hint", "softmax", "2")
    assert "from 1 to 2" in command("hint", "softmax", "3", status=1)
    main(["puzzle", "solution", "softmax"])
    Path("softmax.py").write_text(capsys.readouterr().out)
    assert "passed" in command("check", "softmax")


def test_an_unknown_puzzle(command):
    assert "Did you mean 'rope'?" in command("start", "rop", status=1)
    assert list(Path().glob("*.py")) == []
