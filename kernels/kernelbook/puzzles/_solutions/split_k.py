"""The first launch gives each program a share of $K$ and a buffer of its own, so no two programs
write to one address. The second cannot start until the first has finished, and adds them up.
The partial sums are fp32, so the answer is rounded once, as it would be with no split.

With eight pieces, program `p` takes every eighth step of the K loop, starting from step `p`. One
that finds no step to take must still store its zeros, as the scratch tensor starts out as rubbish.
Atomic additions into a zeroed fp32 tensor would work too, but in a different order on each run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def split_k_kernel(
    a_ptr, b_ptr, partial_ptr, M, N, K, a_strides, b_strides,
    TILE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    piece, n_pieces = tl.program_id(0), tl.num_programs(0)
    rows, cols = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(piece * BLOCK_K, K, n_pieces * BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        a_ptrs = a_ptr + rows * a_strides[0] + ks[None, :] * a_strides[1]
        b_ptrs = b_ptr + ks[:, None] * b_strides[0] + cols * b_strides[1]
        a = tl.load(a_ptrs, mask=(rows < M) & (ks[None, :] < K), other=0.0)
        b = tl.load(b_ptrs, mask=(ks[:, None] < K) & (cols < N), other=0.0)
        total = tl.dot(a, b, total)
    tl.store(partial_ptr + (piece * M + rows) * N + cols, total, mask=(rows < M) & (cols < N))


@triton.jit
def add_pieces_kernel(partial_ptr, out_ptr, n, PIECES: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pointers = partial_ptr + tl.arange(0, PIECES)[:, None] * n + offsets[None, :]
    partial = tl.load(pointers, mask=offsets[None, :] < n)
    tl.store(out_ptr + offsets, tl.sum(partial, axis=0), mask=offsets < n)


def split_k(a: Tensor, b: Tensor, out: Tensor, pieces: int = 8, tile: int = 32) -> None:
    (M, K), N = a.shape, b.shape[1]
    partial = a.new_empty(pieces, M, N, dtype=torch.float32)
    split_k_kernel[(pieces,)](a, b, partial, M, N, K, a.stride(), b.stride(), tile, tile)
    add_pieces_kernel[(triton.cdiv(M * N, 4 * tile),)](partial, out, M * N, pieces, 4 * tile)
