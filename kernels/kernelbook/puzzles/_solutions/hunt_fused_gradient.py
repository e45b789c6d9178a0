"""**The add was fused in one step too early.** `d_residual` went *round* the norm, so none of the
norm's arithmetic may touch it. The starter added it before the last multiplication, and so divided
it by the row's root mean square. In the test, that was close to 1. Where it is 10, nine tenths of
that gradient are lost, and again at the next norm. A residual connection is there to prevent this.

In the right place, the add costs one more load. As a kernel of its own, which is how autograd would
do it, it costs two loads and a store. Test a fused kernel against the ops that it replaces, on
inputs for which no factor is 1 and no term is 0.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def fused_gradient_kernel(
    x_ptr, weight_ptr, d_out_ptr, d_residual_ptr, dx_ptr, n_cols, eps, BLOCK: tl.constexpr
):
    cols = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * n_cols + cols, cols < n_cols
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=inside, other=0.0).to(tl.float32)
    d_out = tl.load(d_out_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    d_residual = tl.load(d_residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / n_cols + eps)
    normed, d_normed = x * rstd, d_out * weight
    stretch = tl.sum(d_normed * normed) / n_cols
    dx = rstd * (d_normed - normed * stretch) + d_residual
    tl.store(dx_ptr + offsets, dx, mask=inside)


def hunt_fused_gradient(
    x: Tensor, weight: Tensor, d_out: Tensor, d_residual: Tensor, eps: float, dx: Tensor
) -> None:
    n_rows, n_cols = x.shape
    block = triton.next_power_of_2(n_cols)
    fused_gradient_kernel[(n_rows,)](x, weight, d_out, d_residual, dx, n_cols, eps, BLOCK=block)
