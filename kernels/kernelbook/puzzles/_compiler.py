"""Compiles an answer in such a way that it can be stopped.

The compiler is native code, which Python cannot interrupt, and a huge block keeps it busy for many
minutes. So a child process, which can be killed, compiles each kernel first. This process then
finds the kernel in Triton's cache, or meets the same error as quickly as the child did.
"""

import contextlib
import math
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from typing import Any

import triton

from kernelbook.inspection import CompiledKernel, compile_launches
from kernelbook.puzzles._deadline import deadline, waiting_for

# The first compilation also loads the compiler, and reads all of it to make the cache's key.
_TIMEOUTS_ALLOWED = 3


def _be_the_child(work: Callable[[], Any], folder: str, timeout: float | None) -> None:
    os.setpgid(0, 0)  # so that ptxas is killed with it
    tempfile.tempdir = folder  # and leaves no files
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if timeout:  # in case the parent is killed first
        seconds = math.ceil(2 * _TIMEOUTS_ALLOWED * timeout)
        with contextlib.suppress(ValueError):  # there is a lower limit already
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    work()


def _try_in_a_child(work: Callable[[], Any], timeout: float | None) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A fork, because a kernel in a notebook's cell exists only in this process's memory.
        if (child := os.fork()) == 0:
            try:
                _be_the_child(work, folder, timeout)
            finally:
                os._exit(0)
        try:
            # A wait that blocked would keep a deadline from any thread but the main one.
            while not (ended := os.waitpid(child, os.WNOHANG))[0]:
                time.sleep(0.005)
        except BaseException:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.setpgid(child, child)
                os.killpg(child, signal.SIGKILL)
                os.waitpid(child, 0)
            raise
    if os.WIFSIGNALED(ended[1]):
        raise RuntimeError(f"the compiler crashed ({signal.strsignal(os.WTERMSIG(ended[1]))})")


def compile_in_time(
    launcher: Callable[[], Any], architecture: int, timeout: float | None
) -> list[CompiledKernel]:
    """As `compile_launches`, but raises TimeIsUp."""
    compile_here = triton.compile

    def compile_in_a_child_first(*args: Any, **kwargs: Any) -> Any:
        with waiting_for("compiler"):
            _try_in_a_child(lambda: compile_here(*args, **kwargs), timeout)
            return compile_here(*args, **kwargs)

    def limited() -> None:
        with deadline(timeout, _TIMEOUTS_ALLOWED):
            launcher()

    triton.compile = compile_in_a_child_first
    try:
        return compile_launches(limited, architecture)
    finally:
        triton.compile = compile_here
