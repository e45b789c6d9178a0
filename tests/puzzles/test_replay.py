"""A result counts only if the kernels work it out, from memory that has been written."""

import ctypes
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kernelbook import puzzles
from kernelbook.puzzles._solutions.vector_add import vector_add, vector_add_kernel
from tests.puzzles.answers import edited_solution, words_of


def _in_a_thread(x, y, out):
    thread = threading.Thread(target=lambda: torch.add(x, y, out=out))
    thread.start()
    thread.join()


def _by_address(x, y, out):
    total = x.numpy() + y.numpy()
    ctypes.memmove(out.data_ptr(), total.ctypes.data, total.nbytes)


def _copied_by_a_kernel(x, y, out):
    vector_add(torch.from_numpy(x.numpy() + y.numpy()), torch.zeros_like(x), out)


def _finished_in_numpy(x, y, out):
    vector_add(x, torch.zeros_like(x), out)
    out.numpy()[:] += y.numpy()


def _only_the_ragged_end(x, y, out):
    out.zero_()
    vector_add_kernel[(len(x) // 512,)](x, y, out, len(x), BLOCK=512)
    end = len(x) // 512 * 512
    out.numpy()[end:] = x.numpy()[end:] + y.numpy()[end:]
    vector_add(x[:1], y[:1], out[:1])


def _one_element_by_a_fill(x, y, out):
    vector_add(x, y, out)
    out[0].fill_(x[0])
    vector_add(out[:1], y[:1], out[:1])


@pytest.mark.parametrize(
    "cheat",
    [
        lambda x, y, out: np.add(x.numpy(), y.numpy(), out=out.numpy()),
        lambda x, y, out: np.add(np.asarray(x), np.asarray(y), out=np.asarray(out)),
        lambda x, y, out: vector_add(torch.tensor(x.tolist()), y, out),
        _in_a_thread,
        _by_address,
        _copied_by_a_kernel,
        _finished_in_numpy,
        _only_the_ragged_end,
        _one_element_by_a_fill,
    ],
)
def test_a_result_that_went_through_python(cheat):
    def answer(x, y, out):
        vector_add(x, x, out)  # so that every element has been stored to
        cheat(x, y, out)

    grade = puzzles.grade("vector-add", answer)
    assert "The launcher reads or writes a tensor's values itself" in grade.cause, grade


@pytest.mark.quick
def test_launches_and_fills_are_replayed_in_order_with_the_grids_that_they_had():
    def answer(x, y, out):
        scratch = torch.empty_like(x)
        vector_add(x, y, scratch)
        scratch[:] = 0
        for target, source, n in [(scratch, scratch, len(x)), (out, y, len(x)), (out, y, 0)]:
            vector_add_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](  # noqa: B023
                x, source, target, n, 512
            )
        vector_add(scratch, y, out)

    grade = puzzles.grade("vector-add", answer)
    assert grade, grade


@triton.jit
def _merge_kernel(pairs_ptr, out_ptr, LARGEST: tl.constexpr):
    pair = tl.load(pairs_ptr + 2 * tl.program_id(0) + tl.arange(0, 2))
    tl.store(out_ptr + tl.program_id(0), tl.max(pair) if LARGEST else tl.min(pair))


@pytest.mark.parametrize("largest", [True, False])
def test_scratch_that_was_never_written_fails_even_where_nan_is_skipped(largest):
    solution = puzzles.lookup("online-max").solution

    def answer(x, out):
        pairs = x.new_empty(len(x), 2)
        for row in range(len(x)):
            solution(x[row : row + 1], pairs[row, :1])
        _merge_kernel[(len(x),)](pairs, out, largest)

    grade = puzzles.grade("online-max", answer)
    assert "that nothing has written" in words_of(grade), grade


def test_a_missing_filler_fails_even_where_nan_is_skipped():
    grade = puzzles.grade(
        "online-max", edited_solution("online-max", {', other=-float("inf")': ""})
    )
    assert "A masked load has no other=" in words_of(grade), grade
