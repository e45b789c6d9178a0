"""The Hopper attention kernels under compute-sanitizer, which runs this file as a script."""

import inspect
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import kernelbook
from kernelbook.ops.attention import hopper
from kernelbook.ops.attention.hopper.backward import _hopper_backward_kernel
from kernelbook.ops.attention.hopper.forward import _hopper_attention_kernel
from kernelbook.ops.attention.hopper.wide_backward import (
    _hopper_grad_kv_kernel,
    _hopper_grad_q_kernel,
)
from tests.helpers import ROOT, needs_hopper, randn, whenever_hopper_can

SANITIZER = shutil.which("compute-sanitizer")
pytestmark = [needs_hopper, pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")]
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def _partition(out_ptr, NUMBER: gl.constexpr):
    for step in range(20 + 30 * NUMBER):
        gl.store(out_ptr + gl.program_id(0) * 300 + NUMBER * 100 + step, 1.0)
        _barrier()


@gluon.jit
def _control_kernel(out_ptr):
    """It has partitions and barriers, but no shared memory of its own to race on."""
    _barrier()
    gl.warp_specialize(
        [
            (_partition, (out_ptr, gl.constexpr(0))),
            (_partition, (out_ptr, gl.constexpr(1))),
            (_partition, (out_ptr, gl.constexpr(2))),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


_KERNELS = (
    _control_kernel,
    _hopper_attention_kernel,
    _hopper_backward_kernel,
    _hopper_grad_q_kernel,
    _hopper_grad_kv_kernel,
)


def _launch():
    hopper.suits_forward = hopper.suits_backward = whenever_hopper_can
    for dim in (128, 256):
        q, k, v = (randn(2, n, 301, dim, dtype=torch.bfloat16) for n in (4, 2, 2))
        kernelbook.attention(q, k, v, causal=True).sum().backward()
    _control_kernel[(600,)](torch.empty(600 * 300, device="cuda"), num_warps=4, maxnreg=168)
    torch.cuda.synchronize()
    print("Launched.")


def _report(tool):
    # Triton 3.8 tries an attribute that older drivers refuse, and then does without it.
    options = ["--tool", tool, "--report-api-errors", "no"]
    command = [SANITIZER, *options, sys.executable, "-m", "tests.ops.test_attention_sanitizer"]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=600
    )
    report = result.stdout + result.stderr
    if "Device not supported" in report:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert "Launched." in report, report
    return report


def _place_of_def(kernel):
    lines, first = inspect.getsourcelines(kernel.fn)
    number = first + next(i for i, line in enumerate(lines) if line.startswith("def "))
    return f"{os.path.basename(inspect.getfile(kernel.fn))}:{number}"


def _readers_in_races(report):
    """Where each hazard's read is, or None for two writes. Either side may be named first."""
    for race in report.split("Race reported between")[1:]:
        first, *others = re.findall(r"(\w+) access at .* in (\S+)", race)
        yield from (dict([first, other]).get("Read") for other in others or [first])


def test_no_access_is_stray():
    assert "ERROR SUMMARY: 0 errors" in _report("memcheck")


def test_racecheck_reports_only_what_it_does_for_any_kernel_with_partitions():
    """That is the read of the byte in which Triton tells a warp its partition: see docs/hopper.md.

    No line of the source makes that read, so it is given the line of the `def`.
    """
    report = _report("racecheck")
    control, *ours = map(_place_of_def, _KERNELS)
    assert "RACECHECK SUMMARY" in report, report
    readers = set(_readers_in_races(report))
    assert readers <= ({control, *ours} if control in readers else set()), report


if __name__ == "__main__":
    _launch()
