"""The launch tables of the dense product, and the choice among its kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kernelbook.ops._tiles import wants_tf32
from kernelbook.runtime import Config, Gpu, TableEntry, ceil_div, gpu_of, is_hopper, next_power_of_2


def tiles(m: int, n: int, k: int, warps: int, stages: int) -> Config:
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


_SMALL = tiles(64, 64, 32, 4, 2)
LARGE = TableEntry("matmul/large", tiles(128, 128, 64, 4, 3), tiles(128, 128, 32, 4, 4), _SMALL)
SMALL = TableEntry("matmul/small", tiles(64, 64, 128, 4, 4), tiles(64, 64, 64, 4, 4), _SMALL)
FP32 = TableEntry("matmul/fp32", tiles(64, 64, 32, 4, 3), tiles(64, 64, 32, 4, 3), _SMALL)
TF32 = TableEntry("matmul/tf32", tiles(128, 64, 32, 4, 3), tiles(128, 64, 32, 4, 3), _SMALL)

TMA_WIDE = TableEntry("matmul/tma-128x256", tiles(128, 256, 64, 8, 4))
TMA_SQUARE = TableEntry("matmul/tma-128x128", tiles(128, 128, 64, 4, 6))
TMA_HALF = TableEntry("matmul/tma-64x128", tiles(64, 128, 128, 4, 4))
TMA_TINY = TableEntry("matmul/tma-64x64", tiles(64, 64, 128, 4, 5))
TMA = (TMA_WIDE, TMA_SQUARE, TMA_HALF, TMA_TINY)
TMA_TF32 = TableEntry("matmul/tma-tf32", tiles(128, 128, 32, 4, 5))
# Small enough that two programs share an SM, and one multiplies while the other stores.
_PAIRED = tiles(128, 128, 64, 4, 3)

# The Gluon kernel's tiles, each with as many stages as fit.
SPECIALISED = [
    tiles(height, 128, 64, 4, stages)
    for height, stages in [(96, 7), (128, 6), (160, 5), (192, 5), (256, 4), (288, 4)]
]
# Roughly how fast an H100's SM multiplies a tile of each area, as a share of its best.
_SPEED = {
    64 * 64: 0.47, 64 * 128: 0.80, 96 * 128: 0.84, 128 * 128: 0.88, 160 * 128: 0.88,
    192 * 128: 0.97, 256 * 128: 1.0, 288 * 128: 0.94,
}  # fmt: skip

_SHORTEST_SPLIT = 512
_SHORTEST_TO_SPLIT = 2048  # any shorter, and the second launch costs more than splitting saves
_SHORT_LOOP = 512  # with a K up to this, or twice it with a GELU, it pays to hide the epilogue


@dataclass(frozen=True)
class Plan:
    kernel: Literal["specialised", "tma", "portable"]
    config: Config
    n_splits: int = 1
    piece_height: int = 0  # of the pieces into which the last wave's tiles are cut, if they are
    programs_per_sm: int = 1


def _count_tiles(config: Config, n_batches: int, m: int, n: int) -> int:
    return n_batches * ceil_div(m, config["BLOCK_M"]) * ceil_div(n, config["BLOCK_N"])


def _area(config: Config) -> int:
    return config["BLOCK_M"] * config["BLOCK_N"]


def cost_of(n_tiles: int, area: int, gpu: Gpu) -> float:
    """The work of the SM that finishes last."""
    return ceil_div(n_tiles, gpu.sm_count) * area / _SPEED[area]


def specialised_options(gpu: Gpu, m: int, n: int) -> Iterator[tuple[float, Plan]]:
    """Each way that the Gluon kernel can tile the product, and its cost."""
    for config in SPECIALISED:
        n_tiles, area = _count_tiles(config, 1, m, n), _area(config)
        yield cost_of(n_tiles, area, gpu), Plan("specialised", config)
        if config["BLOCK_M"] == 256 and n_tiles > gpu.sm_count:
            left_over = n_tiles % gpu.sm_count
            for cuts in (2, 4):
                cost = cost_of(n_tiles - left_over, area, gpu)
                cost += cost_of(left_over * cuts, area // cuts, gpu)
                yield cost, Plan("specialised", config, piece_height=256 // cuts)


def _tma_options(gpu: Gpu, n_batches: int, m: int, n: int) -> Iterator[tuple[float, Plan]]:
    for entry in TMA:
        config = entry.config(gpu)
        # Tuning may have changed the tile, to one whose own speed is not known.
        cost = cost_of(_count_tiles(config, n_batches, m, n), _area(entry.hopper), gpu)
        yield cost * _area(config) / _area(entry.hopper), Plan("tma", config)


def _hopper_plan(a: Tensor, b: Tensor, activation: str | None, gluon: bool) -> Plan:
    gpu, (n_batches, m, k), n = gpu_of(a), a.shape, b.shape[2]
    short_loop = k <= _SHORT_LOOP * (1 if activation in (None, "relu") else 2)
    if short_loop and _count_tiles(_PAIRED, n_batches, m, n) >= 4 * gpu.sm_count:
        return Plan("tma", _PAIRED, programs_per_sm=2)
    options = list(_tma_options(gpu, n_batches, m, n))
    # The Gluon kernel stores only by TMA, which needs aligned rows. Going first, it wins ties.
    if gluon and n_batches == 1 and n % 8 == 0:
        options = [*specialised_options(gpu, m, n), *options]
    return min(options, key=lambda option: option[0])[1]


def _trimmed(config: Config, m: int, n: int) -> Config:
    """A tile no larger than the matrix needs, down to the 16 rows that tensor cores take."""
    height, width = (max(16, next_power_of_2(size)) for size in (m, n))
    return config | {
        "BLOCK_M": min(config["BLOCK_M"], height),
        "BLOCK_N": min(config["BLOCK_N"], width),
    }


def _narrow_tiles(a: Tensor, b: Tensor) -> Config | None:
    """Tiles that give a product of few rows enough programs without splitting K, if any do."""
    (_, m, k), n = a.shape, b.shape[2]
    has_wide_loads = a.element_size() == 2 and a.stride(2) == 1 and k % 16 == n % 16 == 0
    # Past this K, a program's loop takes longer than a second launch would.
    if m > 64 or not 1024 <= k <= 4096 or not has_wide_loads:
        return None
    if m > 16:
        return tiles(64, 32, 128, 4, 6)
    # Where b's rows are contiguous, 16 columns would be only 32 bytes of each.
    return tiles(16, 16, 256, 2, 6) if b.stride(1) == 1 else tiles(16, 32, 256, 4, 6)


def plan_for(a: Tensor, b: Tensor, activation: str | None = None, gluon: bool = True) -> Plan:
    """How to multiply [batch, M, K] by [batch, K, N], with the Gluon kernel to hand or without."""
    gpu, (n_batches, m, k), n = gpu_of(a), a.shape, b.shape[2]
    if a.dtype == torch.float32:
        entry = TF32 if wants_tf32(a) else FP32
    elif min(m, n) > 64 and _count_tiles(LARGE.config(gpu), n_batches, m, n) * 2 >= gpu.sm_count:
        entry = LARGE
    else:
        entry = SMALL
    config = _trimmed(entry.config(gpu), m, n)

    sms_per_tile = gpu.sm_count // _count_tiles(config, n_batches, m, n)
    if sms_per_tile > 1 and is_hopper(gpu) and (narrow := _narrow_tiles(a, b)):
        return Plan("portable", narrow)
    if sms_per_tile > 1 and k >= _SHORTEST_TO_SPLIT:
        return Plan("portable", config, n_splits=min(sms_per_tile, k // _SHORTEST_SPLIT))
    if is_hopper(gpu) and entry is not FP32 and min(m, n, k) > 64 and max(m, n, k) < 2**30:
        if entry is TF32:
            return Plan("tma", TMA_TF32.config(gpu))
        return _hopper_plan(a, b, activation, gluon)
    return Plan("portable", config)
