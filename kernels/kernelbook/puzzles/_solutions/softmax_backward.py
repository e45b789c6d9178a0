r"""Multiply out the Jacobian: $dx_i = \sum_j (p_i \delta_{ij} - p_i p_j)\,dp_j$, which is
$p_i\,(dp_i - D)$, where $D = \sum_j p_j\,dp_j$. The $n \times n$ matrix collapses into one
number for each row.

That same $D$ is what the backward pass of FlashAttention works out first. Note that the two inputs
have their own strides: autograd makes no promise about the layout of a gradient.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def softmax_backward_kernel(
    p_ptr, dp_ptr, dx_ptr, n_cols, p_strides, dp_strides, BLOCK: tl.constexpr
):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    inside = cols < n_cols
    p = tl.load(p_ptr + row * p_strides[0] + cols * p_strides[1], mask=inside, other=0.0)
    dp = tl.load(dp_ptr + row * dp_strides[0] + cols * dp_strides[1], mask=inside, other=0.0)
    p, dp = p.to(tl.float32), dp.to(tl.float32)
    tl.store(dx_ptr + row * n_cols + cols, p * (dp - tl.sum(p * dp)), mask=inside)


def softmax_backward(p: Tensor, dp: Tensor, dx: Tensor) -> None:
    n_rows, n_cols = p.shape
    block = triton.next_power_of_2(n_cols)
    softmax_backward_kernel[(n_rows,)](p, dp, dx, n_cols, p.stride(), dp.stride(), BLOCK=block)
