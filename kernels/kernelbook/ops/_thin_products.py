"""Several products of the form `left.T @ right` in one launch, where one side of each is thin.

These are the gradients of LoRA's adapters. A program sums one tile over all the rows, with no
splitting and no atomics, so this is for a few thousand rows at most.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelbook.ops._tiles import dot, wants_tf32
from kernelbook.runtime import block_size, ceil_div, gpu_of, next_power_of_2, remembered


@triton.jit
def load_tile(ptr, rows, cols, n_rows, n_cols):
    """From a contiguous matrix. With `rows` laid across and `cols` down, it comes transposed."""
    mask = (rows < n_rows) & (cols < n_cols)
    return tl.load(ptr + rows.to(tl.int64) * n_cols + cols, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["M"])
def _thin_products_kernel(
    wide_ptrs, thin_ptrs, out_ptrs, M, widths, ranks, out_col_strides, out_rank_strides,
    TF32: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    first_col, first_rank = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_R
    cols = first_col + tl.arange(0, BLOCK_N)[:, None]
    rs = first_rank + tl.arange(0, BLOCK_R)[None, :]
    for i in tl.static_range(len(widths)):  # a tuple's index must be known when compiling
        if (tl.program_id(2) == i) & (first_col < widths[i]) & (first_rank < ranks[i]):
            total = tl.zeros([BLOCK_N, BLOCK_R], tl.float32)
            for m in range(0, M, BLOCK_M):
                rows = m + tl.arange(0, BLOCK_M)
                wide = load_tile(wide_ptrs[i], rows[None, :], cols, M, widths[i])
                thin = load_tile(thin_ptrs[i], rows[:, None], rs, M, ranks[i])
                total = dot(wide, thin, total, TF32)
            places = cols.to(tl.int64) * out_col_strides[i] + rs.to(tl.int64) * out_rank_strides[i]
            tl.store(out_ptrs[i] + places, total, mask=(cols < widths[i]) & (rs < ranks[i]))


def _config(x: Tensor, rank: int) -> dict[str, int]:
    is_pipelined = gpu_of(x).capability >= (8, 0) and x.element_size() == 2
    block_m, block_n, stages = (128, 64, 3) if is_pipelined else (16, 32, 1)
    return {
        "BLOCK_M": block_size(x, block_m, each=128), "BLOCK_N": block_size(x, block_n, each=128),
        "BLOCK_R": min(64, max(16, next_power_of_2(rank))), "num_stages": stages,
    }  # fmt: skip


@remembered
def thin_products(dtype: torch.dtype, *pairs: Tensor) -> tuple[Tensor, ...]:
    """`left.T @ right` in `dtype`, for each left and right, which are given end to end."""
    results, jobs = [], []
    for left, right in zip(pairs[::2], pairs[1::2], strict=True):
        results.append(out := left.new_empty((left.shape[1], right.shape[1]), dtype=dtype))
        if left.shape[1] < right.shape[1]:
            left, right, out = right, left, out.T
        if out.numel():
            jobs.append((left.contiguous(), right.contiguous(), out, *out.shape, *out.stride()))
    if jobs:
        wide, thin, outs, widths, ranks, *strides = zip(*jobs, strict=True)
        config = _config(wide[0], max(ranks))
        tiles = ceil_div(max(widths), config["BLOCK_N"]), ceil_div(max(ranks), config["BLOCK_R"])
        _thin_products_kernel[(*tiles, len(jobs))](
            wide, thin, outs, len(wide[0]), widths, ranks, *strides, wants_tf32(wide[0]), **config
        )
    return tuple(results)
