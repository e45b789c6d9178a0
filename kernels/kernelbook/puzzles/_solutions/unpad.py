"""The grid covers the padded batch, because that is the shape that the host knows. The lengths stay
on the GPU, so the launcher never waits for them. A program whose tile is all padding loads two
offsets and nothing else, and an empty row needs no code of its own.

One mask does two jobs. On the load, it saves bytes: the padding is *inside* `x`, so reading it
raises no error. On the store, it protects the next row, whose tokens start where this row's end.

The copy is one read and one write of the real tokens. In return, every matrix product after it has
fewer rows.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def unpad_kernel(x_ptr, offsets_ptr, out_ptr, width, strides, TILE: tl.constexpr):
    row = tl.program_id(0)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]  # [TILE, 1]
    cols = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]  # [1, TILE]
    start, end = tl.load(offsets_ptr + row), tl.load(offsets_ptr + row + 1)
    real = (tokens < end - start) & (cols < width)
    x = tl.load(x_ptr + row * strides[0] + tokens * strides[1] + cols * strides[2], mask=real)
    tl.store(out_ptr + (start + tokens) * width + cols, x, mask=real)


def unpad(x: Tensor, offsets: Tensor, out: Tensor, tile: int = 32) -> None:
    n_rows, length, width = x.shape
    grid = (n_rows, triton.cdiv(length, tile), triton.cdiv(width, tile))
    unpad_kernel[grid](x, offsets, out, width, x.stride(), TILE=tile)
