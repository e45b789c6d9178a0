"""Run with the interpreter off, as it is on a machine with a GPU."""

import os

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh

import kernelbook
from kernelbook import puzzles, reference
from kernelbook.inspection import OutOfBoundsError, compile_for, trace
from kernelbook.interpreter import switch
from kernelbook.runtime import INTERPRETING
from kernelbook.testing import Expectation


@triton.jit
def _centre(x):
    return x - x.max() + tl.sum(tl.cumsum(x, 0))


@triton.jit
def _kernel(x_ptr, out_ptr, n):
    for start in tl.range(0, n, 8):
        x = tl.load(x_ptr + start + tl.arange(0, 8))
        tl.store(out_ptr + start + tl.arange(0, 8), tanh(_centre(x).to(tl.float32)))


def main():
    assert not INTERPRETING
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"
    x, out = torch.zeros(2, 16, dtype=torch.bfloat16)
    ptx, state = compile_for("H100", _kernel, x, out, 16).ptx, switch._state()

    x[::8] = 0.125  # so each block's running sum adds up to 1
    assert trace(_kernel[(1,)], x, out, 16).bytes_moved == 64
    assert torch.equal(out, (x.float() + 0.875).tanh().bfloat16())
    with pytest.raises(OutOfBoundsError):
        trace(_kernel[(1,)], x, out, 17)

    # On a GPU, this op looks its codes up with inline PTX, which the interpreter cannot run.
    weight = reference.quantize(torch.randn(3, 64), "nf4")
    Expectation(reference.dequantize, weight).check(trace(kernelbook.dequantize, weight).result)
    assert puzzles.grade("softmax", puzzles.lookup("softmax").solution)

    after = switch._state()
    assert [key for key, value in state.items() if after[key] is not value] == []
    assert compile_for("H100", _kernel, x, out, 16).ptx == ptx


if __name__ == "__main__":
    main()
