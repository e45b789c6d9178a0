"""Turns a case into a kernel, launches it, and writes down its answer."""

import hashlib
import linecache
import textwrap
from dataclasses import dataclass

import torch

from kernelbook.runtime import DEVICE
from tests.interpreter.values import DTYPES, LANES, as_bytes, values

# isort: split
import triton
import triton.language as tl
from triton.language.extra import libdevice

_MOST_BYTES = 8192


@triton.constexpr_function
def _dtype_number(dtype):
    return list(DTYPES).index(dtype.name)


@triton.jit
def _keep(r, out_ptr, type_ptr):
    """Stores `r` as it is, with its dtype and size."""
    tl.store(type_ptr, _dtype_number(r.dtype))
    tl.store(type_ptr + 1, r.numel)
    out_ptr = out_ptr.to(tl.pointer_type(r.dtype))
    if len(r.shape) == 0:
        tl.store(out_ptr, r)
    else:
        tl.store(out_ptr + tl.arange(0, r.numel), tl.reshape(r, [r.numel]))


@dataclass(frozen=True)
class Case:
    """`body` works out `r` from the blocks x, y and z, their lanes i, and the scalars a and b."""

    body: str
    inputs: tuple[str, ...] = ("int32 plain",)
    scalars: tuple = ()
    parameters: str = "a, b"
    helpers: str = ""
    fuse: bool = False

    @property
    def name(self):
        given = [*self.inputs, *map(repr, self.scalars)]
        given += [self.parameters] * (self.parameters != "a, b") + ["fused"] * self.fuse
        return f"{'; '.join(self.body.splitlines())} [{', '.join(given)}]"

    @property
    def source(self):
        loads = [f"{x} = tl.load({x}_ptr + i)" for x in "xyz"[: len(self.inputs)]]
        lines = [f"i = tl.arange(0, {LANES})", *loads, self.body, "_keep(r, out_ptr, type_ptr)"]
        return (
            f"{self.helpers}\n@triton.jit\n"
            f"def kernel(x_ptr, y_ptr, z_ptr, out_ptr, type_ptr, {self.parameters}):\n"
            + textwrap.indent("\n".join(lines), "    ")
            + "\n"
        )

    @property
    def tensors(self):
        return [values(name, k) for k, name in enumerate((self.inputs * 3)[:3])]

    @property
    def key(self):
        """Changes with anything that could change the answer."""
        given = repr((self.source, self.inputs, self.scalars, self.fuse)).encode()
        return hashlib.sha256(given + b"".join(map(as_bytes, self.tensors))).hexdigest()[:12]


def kernel_of(case):
    filename, source = f"<case {case.key}>", case.source
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope = {"__name__": __name__, "triton": triton, "tl": tl, "libdevice": libdevice}
    scope["_keep"] = _keep
    exec(compile(source, filename, "exec"), scope)
    return scope["kernel"]


def answer(case):
    """The dtype and bytes of `r`, and the bytes of the first input if the kernel changed it."""
    inputs = [tensor.to(DEVICE, copy=True) for tensor in case.tensors]
    out = torch.zeros(_MOST_BYTES, dtype=torch.uint8, device=DEVICE)
    result_type = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=DEVICE))
    scalars = (*case.scalars, 7, 7)[:2]
    kernel_of(case)[(1,)](*inputs, out, result_type, *scalars, enable_fp_fusion=case.fuse)

    number, size = result_type.tolist()
    name, dtype = list(DTYPES.items())[number]
    result = {"dtype": name, "r": as_bytes(out)[: size * dtype.itemsize].hex()}
    if as_bytes(inputs[0]) != as_bytes(case.tensors[0]):
        result["x"] = as_bytes(inputs[0]).hex()
    return result
