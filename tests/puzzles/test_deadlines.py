"""No step of the grader can hang, or be brought down by the compiler."""

import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from kernelbook import puzzles
from kernelbook.puzzles import _compiler, _on_gpu
from kernelbook.puzzles._crashes import as_failures
from kernelbook.puzzles._deadline import TimeIsUp, deadline
from kernelbook.puzzles._grade import Failure
from kernelbook.puzzles._solutions.vector_add import vector_add
from kernelbook.puzzles._trials import make_trial
from tests.puzzles.answers import edited_solution, words_of


@pytest.fixture
def impatient(monkeypatch):
    """The interpreter keeps its 10 seconds, and the compiler gets 1."""
    monkeypatch.setattr(_compiler, "_TIMEOUTS_ALLOWED", 0.1)


@pytest.mark.quick
def test_a_huge_block_is_stopped_in_the_compiler_and_does_no_harm(impatient, monkeypatch):
    answer, usual = edited_solution("vector-add", {"= 512": "= 2**20"}), triton.compile
    grade = puzzles.grade("vector-add", answer)
    assert grade.failed_step.startswith("compiling")
    assert "The compiler was stopped after 1 s. in vector_add, at line" in words_of(grade)
    assert "A block is far too large" in grade.cause
    assert triton.compile is usual
    monkeypatch.undo()
    assert puzzles.grade("vector-add", vector_add)


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_programs_that_a_stopped_compiler_started_are_killed_too(tmp_path):
    def assemble():
        assembler = subprocess.Popen(["sleep", "60"])
        (tmp_path / "pids").write_text(f"{os.getpid()} {assembler.pid}")
        assembler.wait()

    with pytest.raises(TimeIsUp), deadline(1.5):
        _compiler._try_in_a_child(assemble, None)
    with deadline(10):
        while any(map(_is_running, (tmp_path / "pids").read_text().split())):
            time.sleep(0.01)


def test_a_compiler_that_crashes_leaves_python_running(monkeypatch):
    parent = os.getpid()

    def crash(*args):
        assert os.getpid() != parent
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(triton, "compile", crash)
    assert "the compiler crashed (Killed)" in words_of(puzzles.grade("vector-add", vector_add))


def test_a_launcher_that_waits_for_a_kernel_that_is_only_being_compiled(impatient):
    def answer(x, y, out):
        vector_add(x, y, out)
        while out.tolist()[0] != out.tolist()[0]:  # NaN
            pass

    grade = puzzles.grade("vector-add", answer)
    assert grade.failed_step.startswith("compiling")
    assert "stopped after 1 s" in words_of(grade)


@pytest.mark.parametrize("wait", [time.sleep, threading.Event().wait])
def test_one_long_wait_is_cut_short(wait):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread can be woken")
    start, handler = time.monotonic(), signal.getsignal(signal.SIGURG)
    grade = puzzles.grade("vector-add", lambda x, y, out: wait(60), timeout=0.2)
    assert "stopped after 0.2 s" in words_of(grade)
    assert time.monotonic() - start < 30
    assert signal.getsignal(signal.SIGURG) == handler


def test_a_gpu_that_never_finishes(monkeypatch):
    trial = make_trial(puzzles.lookup("vector-add"), "single", seed=0)
    monkeypatch.setattr(_on_gpu, "ON_GPU", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(query=lambda: False))
    with pytest.raises(Failure, match=r"The GPU was still busy after 0\.6 s"), as_failures():
        _on_gpu.run_for_real(lambda x, y, out: None, trial, timeout=0.05)
