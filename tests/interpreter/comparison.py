"""Holds the interpreter to a GPU's recorded answers: bit for bit, but for what is listed here."""

import functools
import gzip
import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from kernelbook.inspection import OutOfBoundsError
from tests.interpreter.harness import answer, triton
from tests.interpreter.values import DTYPES, as_bytes

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


class Allowance(NamedTuple):
    """For cases whose names match: an error in units of the last place, or lanes to leave out."""

    names: str
    ulps: int = 0
    of_largest: bool = False  # since a sum's error does not shrink where its terms cancel
    lanes: Callable | None = None


def _subnormal(*inputs):
    return torch.stack([(x != 0) & (x.abs() < torch.finfo(x.dtype).tiny) for x in inputs]).any(0)


_FUNCTIONS = "exp|exp2|log|log2|sin|cos|sqrt|rsqrt|erf|sigmoid|fdiv|softmax|randn"
ALLOWANCES = (
    # A GPU's functions are approximate, and so is its division of fp32.
    Allowance(rf"tl\.({_FUNCTIONS})\(|libdevice\.(tanh|log1p|exp|a\w+|pow)", ulps=8),
    Allowance(r"r = [xk] / (y|3) \[(?!fp64)", ulps=2),
    # It works out x % y as x - trunc(x / y) * y.
    Allowance(r"x % y \[\w*f\w+ edge", lanes=lambda x, y: _subnormal(y) | y.isinf() | (x % y == 0)),
    # Some of its instructions take a subnormal fp32 for zero.
    Allowance(rf"(tl\.({_FUNCTIONS}|ceil|atomic_add)\(|libdevice).*fp32 edge", lanes=_subnormal),
    Allowance(r"libdevice\.fmod.*fp64", lanes=_subnormal),
    # It adds in another order, and fuses a product with a sum.
    Allowance(r"tl\.(dot|cumsum|sum)\(.*\[\w*f\w+ plain|fused", ulps=8, of_largest=True),
    # Triton's cast from E5M2 to bf16 takes infinity and NaN for large numbers.
    Allowance(r"bfloat16\) \[fp8e5 wide", lanes=lambda x: ~x.float().isfinite()),
    # These are undefined.
    Allowance(r"x (//|%) y \[u?int\d+ edge, \w+ edge", lanes=lambda x, y: y.long() == 0),
    Allowance(r"clamp\(x, -2.0, 2.0\)", lanes=lambda x, y: x.isnan()),
    Allowance(r"other=float\('-inf'\)\) \[u?int", lanes=lambda x: torch.arange(64) >= 9),
    Allowance(r"histogram\(x & 63, 32\)", lanes=lambda x: torch.arange(32) >= 28),
    Allowance(r"(argm..\(|return_indices).*f\w+ holes", lanes=lambda x: torch.arange(8) < 3),
    Allowance(r"argm..\(.*f\w+ edge|argmin\(x / 0|tie_break_left=False", lanes=lambda x: True),
)

# The interpreter raises an error that says why.
REFUSED = r"libdevice\.llrint|range\(a, 0, b\)"

# The answers are from Triton 3.6. From these versions on, the language itself gives others.
CHANGED_SINCE = {
    (3, 8): r"r = -x \[\w*f\w+ wide|minus_three\(\)|pair\(\)\[1\]",
    (3, 9): (
        r"(maximum|minimum|min|clamp|cumsum|cumprod|return_indices|map_elementwise).*\bbf16"
        r"|(clamp\(x|maximum\(x, 0.0).*\[fp16|(maximum\(x, 1\)|x == 300|cumprod.*) \[u?int8"
        r"|a > -1 .*9223372036854775808|tl\.store\(x_ptr \+ i, y\).*\[int1 "
    ),
}

# Only the compiler refuses these.
TOO_LENIENT = (
    r"tl\.full\(\[4\], 0.1, x.dtype\) \[u?int|histogram.*\[int(8|64)|r = (int|float)\(a\)"
    r"|float(8\w+|64)\) \[fp8|(float8.*|'rtz'\)) \[fp64|float8\w+, fp_downcast_rounding='rtz'"
    r"|larger\) \[bf16|\[2, 4, 8\]\)\.T|fdiv.*\[fp16|clamp\(x, -2.0, 2.0\) \[fp64"
)


@functools.cache
def recorded():
    return json.loads(gzip.decompress((Path(__file__).parent / "gpu-answers.json.gz").read_bytes()))


def _agree(case, got, wanted, dtype_name):
    """Whether each lane agrees. Any NaN is as good as any other."""
    dtype = DTYPES[dtype_name]
    got, wanted = (torch.frombuffer(bytearray.fromhex(x), dtype=torch.uint8) for x in (got, wanted))
    agree = (got == wanted).view(-1, dtype.itemsize).all(1)
    if dtype.is_floating_point:
        got, wanted = got.view(dtype).double(), wanted.view(dtype).double()
        agree |= got.isnan() & wanted.isnan()
    for allowance in ALLOWANCES:
        if not re.search(allowance.names, case.name):
            continue
        if allowance.lanes:
            agree |= allowance.lanes(*case.tensors[: len(case.inputs)])
        elif dtype.is_floating_point:
            scale = wanted.abs().max() if allowance.of_largest else wanted.abs()
            agree |= (got - wanted).abs() < allowance.ulps * torch.finfo(dtype).eps * scale
    return agree


def difference(case):
    """How the interpreter's answer differs from the GPU's, in words, or None."""
    wanted = recorded()["answers"].get(case.key)
    if wanted is None:
        return "it is new or has changed: record the answers again on a GPU"
    if any(since <= TRITON and re.search(x, case.name) for since, x in CHANGED_SINCE.items()):
        return None
    is_same_triton = triton.__version__ == recorded()["triton"]
    if "error" in wanted and (not is_same_triton or re.search(TOO_LENIENT, case.name)):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of what Triton has deprecated
            got = answer(case)
    except (triton.TritonError, OutOfBoundsError) as error:
        return None if "error" in wanted or re.search(REFUSED, case.name) else f"it raised {error}"
    if "error" in wanted and np.__version__ < "2" and "tl.full([4], -3" in case.name:
        return None  # NumPy 1 wraps a negative number into an unsigned one, where NumPy 2 refuses
    if "error" in wanted:
        return f"it ran, but the compiler says {wanted['error']}"
    if (got["dtype"], len(got["r"])) != (wanted["dtype"], len(wanted["r"])):
        return f"it gave {got}, and the GPU {wanted}"
    untouched = as_bytes(case.tensors[0]).hex()
    for name, dtype in (("r", got["dtype"]), ("x", case.inputs[0].split()[0])):
        if (ours := got.get(name, untouched)) != (theirs := wanted.get(name, untouched)):
            lanes = (~_agree(case, ours, theirs, dtype)).nonzero().flatten().tolist()
            if lanes:
                return f"{name} differs in lanes {lanes}"
    return None
