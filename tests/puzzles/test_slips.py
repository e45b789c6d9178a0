"""Each common slip is told its own cure."""

import pytest
import triton

from kernelbook import puzzles
from tests.puzzles.answers import edited_solution

HEADING = "import math, torch, triton\nZERO = 0\ndef helper(a, b): return a + b\n"
OFFSETS = "offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)"
MASK, LOAD, SUM = "offsets < n\n", "x_ptr + offsets, mask=inside", "x + y"
STORE, LAUNCH = "    tl.store", "    vector_add_kernel["
GRID = "(triton.cdiv(len(x), block),)"
NO_CHAINS = pytest.mark.skipif(
    not triton.__version__.startswith(("3.6.", "3.7.", "3.8.")), reason="it can chain comparisons"
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "new", "cure"),
    [
        (
            OFFSETS,
            "start = tl.program_id(0) * BLOCK; offsets = tl.arange(start, start + BLOCK)",
            "start + tl.arange(0, BLOCK)",
        ),
        ("arange(0, BLOCK)", "arange(0, n)", "BLOCK=triton.next_power_of_2(n)"),
        ("arange(0, BLOCK)", "arange(BLOCK)", "with both its ends"),
        ("tl.arange(0, BLOCK)", "range(BLOCK)", "with both its ends"),
        ("program_id(0)", "program_id()", "tl.program_id(0)"),
        ("= 512", "= 2**21", "use more programs"),
        pytest.param(MASK, "0 <= offsets < n\n", "cannot be chained", marks=NO_CHAINS),
        pytest.param(MASK, "offsets < n & offsets >= 0\n", "brackets round each", marks=NO_CHAINS),
        (MASK, "offsets < n.to(tl.int64)\n", "Use tl.cast"),
        (MASK, "offsets < x_ptr.shape[0]\n", "Pass its sizes and strides"),
        (MASK, "n - offsets\n", "A mask is a comparison"),
        (LOAD, "x_ptr, mask=inside", "Add the offsets to the pointer"),
        (LOAD, "x_ptr + offsets, other=0.0", "where its mask is off"),
        (LOAD, "x_ptr + offsets / 1, mask=inside", "Divide with //"),
        ("out_ptr + offsets, x + y", "x + y, out_ptr + offsets", "must be addresses"),
        (STORE, f"    x[0] = 1\n{STORE}", "cannot be changed in place"),
        (SUM, "x + tl.arange(0, 4)", "shapes do not agree"),
        (SUM, "tl.max(x, 0.0)", "use tl.maximum"),
        (SUM, "tl.tanh(x)", "2 * tl.sigmoid(2 * x) - 1"),
        (SUM, "tl.relu(x)", "tl.maximum(x, 0.0)"),
        (SUM, "tl.mean(x)", "Use tl.sum, and divide"),
        (SUM, "tl.dot(x, y)", "tl.sum(x * y)"),
        (SUM, "x.unsqueeze(0)", "x[:, None]"),
        (SUM, "math.exp(x)", "Use tl.exp"),
        (SUM, "abs(x)", "tl.abs"),
        (SUM, "x.to(float)", ".to(tl.float32)"),
        (SUM, "x // y", "tl.floor"),
        (SUM, "-tl.inf", 'float("inf")'),
        (SUM, "tl.zeros([BLOCK])", "a list of sizes and a dtype"),
        (SUM, "x + y + ZERO", "NAME = tl.constexpr(value)"),
        (SUM, "helper(x, y)", "helpers need @triton.jit"),
        (STORE, f"    for i in range(2):\n        break\n{STORE}", "cannot be left early"),
        (STORE, f"    if n > 0:\n        z = x\n    x = z\n{STORE}", "Set it before"),
        (STORE, f"    t = 0\n    for i in range(2):\n        t += x\n{STORE}", "Start a total as"),
        ("BLOCK=block", "SIZE=block", "Compare their names"),
        ("BLOCK=block", "BLOCK=block, num_warps=3", "1, 2, 4, 8, 16 or 32 warps"),
        ("out, len(x)", "out, x.shape", "Pass a size as a number"),
        (GRID, "4", "with its comma"),
        (GRID, "lambda meta: (meta['SIZE'],)", "by the kernel's names"),
        (LAUNCH, f"    assert x.is_cuda\n{LAUNCH}", "first inputs are on the CPU"),
    ],
)
def test_the_cure_is_named(old, new, cure):
    answer = edited_solution("vector-add", {"import triton\n": HEADING, old: new})
    grade = puzzles.grade("vector-add", answer, seed=5)
    assert cure in grade.cause, grade
