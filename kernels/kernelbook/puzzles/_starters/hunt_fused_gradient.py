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
    dx = d_normed - normed * stretch + d_residual
    tl.store(dx_ptr + offsets, dx * rstd, mask=inside)


def hunt_fused_gradient(
    x: Tensor, weight: Tensor, d_out: Tensor, d_residual: Tensor, eps: float, dx: Tensor
) -> None:
    n_rows, n_cols = x.shape
    block = triton.next_power_of_2(n_cols)
    fused_gradient_kernel[(n_rows,)](x, weight, d_out, d_residual, dx, n_cols, eps, BLOCK=block)
