"""The inputs of the generated kernels. Each is named, as in "fp16 edge", and never changes."""

import functools
import math
import random

import torch

LANES = 64
DTYPES = {
    "int1": torch.bool,
    "int8": torch.int8,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "uint8": torch.uint8,
    "uint16": torch.uint16,
    "uint32": torch.uint32,
    "uint64": torch.uint64,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}

# Ties and near ties for each narrower format, subnormals, and the ends of each range.
_HARD_TO_CAST = (
    *(math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.999, -0.999, -1.0),
    *(1 + 2.0**-k for k in (3, 4, 8, 11, 24)),
    *(1 + 3 * 2.0**-k for k in (3, 4, 8, 11, 24)),
    *(1 + 2.0**-k + 2.0**-20 for k in (3, 4, 8, 11)),
    *(1 + 2.0**-k + 2.0**-40 for k in (8, 11, 24)),
    *(2.0**-k for k in (7, 9, 10, 15, 17, 24, 25, 127, 133, 149)),
    *(127.5, 128.0, -129.0, 255.5, 256.0, 449.0, 465.0, -500.0, 32768.0, -40000.0, 61440.0),
    *(65519.0, 65520.0, -70000.0, 2.0**31, -(2.0**31), 5e9, -5e9, 2.0**63, 1e20, -1e20, 3.4e38),
    1e300,
)
_HARD_INTEGERS = (
    *(0, 1, -1, 2, 127, 128, -128, -129, 255, 256, 257, 259, 2049, 2051, 32767, -32768, 65519),
    *(65520, 65535, 2**24 + 1, 2**24 + 3, 2**24 + 2**16 + 1, 2**31 - 1, -(2**31), 2**32 - 1),
    *(2**40 + 2**32 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 2**63 - 1, -(2**63)),
)


def _bell(rng):
    return math.fsum(rng.random() for _ in range(4)) - 2


def _crossed(specials, position):
    """Every pair of the specials meets in some lane of a kernel's first two inputs."""
    n = len(specials)
    return [specials[(k // n, k, k // n + k)[position] % n] for k in range(n * n)]


def _floats(kind, dtype, position, rng):
    plain = [4 * _bell(rng) for _ in range(LANES)]
    small = [float(rng.getrandbits(3) - 4) for _ in range(LANES)]
    if kind == "edge":
        tiny = torch.finfo(dtype).tiny / 4
        specials = (math.nan, math.inf, -math.inf, 0.0, -0.0, -1.5, tiny)
        return _crossed(specials, position) + plain
    if kind == "holes":  # as 8 x 8, one row is all NaN, and two have some
        return [math.nan if k < 9 or k in (19, 23) else x for k, x in enumerate(small)]
    return {
        "wide": [*_HARD_TO_CAST, *plain],
        "plain": plain,
        "nonzero": plain,
        "small": small,
        "positive": [abs(x) + 0.01 for x in plain],
    }[kind]


def _integers(kind, dtype, position, rng):
    bits = 8 * dtype.itemsize
    anything = [rng.getrandbits(bits) for _ in range(LANES)]
    small = [rng.getrandbits(3) - 4 * dtype.is_signed for _ in range(LANES)]
    specials = (0, 1, -1, -7, 2 ** (bits - 1), 2 ** (bits - 1) - 1)
    return {
        "edge": _crossed(specials, position) + anything,
        "wide": [*_HARD_INTEGERS, *anything],
        "plain": [rng.getrandbits(7) - 64 * dtype.is_signed for _ in range(LANES)],
        "nonzero": [x if x not in (0, -1) else 5 for x in small],
        "small": small,
        "holes": small,
        "positive": [rng.getrandbits(16) % bits for _ in range(LANES)],
    }[kind]


@functools.cache
def values(name, position):
    """The kernel's first, second or third input. Clone it before use."""
    dtype_name, kind = name.split()
    dtype, rng = DTYPES[dtype_name], random.Random(f"{name} {position}")
    if dtype == torch.bool:
        return torch.tensor([kind == "nonzero" or rng.random() < 0.5 for _ in range(LANES)])
    if dtype.itemsize == 1 and dtype.is_floating_point and kind == "wide":
        bits = [*range(9), *range(0x77, 0x82), 0xFC, 0xFE, 0xFF]
        bits += [rng.getrandbits(8) for _ in range(LANES - len(bits))]
        return torch.tensor(bits, dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        numbers = torch.tensor(_floats(kind, dtype, position, rng)[:LANES], dtype=torch.float64)
        numbers = numbers if dtype == torch.float64 else numbers.float().to(dtype)
        if dtype == torch.bfloat16:  # the bits that torch gives its NaN depend on the CPU
            numbers.view(torch.int16)[numbers.isnan()] = -1
        return numbers
    numbers, size = _integers(kind, dtype, position, rng)[:LANES], dtype.itemsize
    data = b"".join((x % 256**size).to_bytes(size, "little") for x in numbers)
    return torch.frombuffer(bytearray(data), dtype=dtype)


def as_bytes(tensor):
    return tensor.cpu().view(torch.uint8).numpy().tobytes()
