"""Turns scales that were themselves quantized, by QLoRA's double quantization, back into fp32.

    scales[i] = book[codes[i]] * outer_scales[i // 256] + offset

It reads a byte for each scale, and writes four.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelbook.runtime import Op, block_size, ceil_div

GROUP = 256  # the scales that share an outer one


@triton.jit
def _nested_scales_kernel(
    codes_ptr, book_ptr, outer_scales_ptr, offset_ptr, out_ptr, count,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    codes = tl.load(codes_ptr + index, mask=mask, other=0)
    values = tl.load(book_ptr + codes.to(tl.int32))
    outer_scales = tl.load(outer_scales_ptr + index // GROUP, mask=mask)
    offset = tl.load(offset_ptr).to(tl.float32)
    tl.store(out_ptr + index, values * outer_scales + offset, mask=mask)


def _new_scales(codes: Tensor, *_: Tensor) -> Tensor:
    return codes.new_empty(codes.shape, dtype=torch.float32)


def _launch(codes: Tensor, book: Tensor, outer_scales: Tensor, offset: Tensor) -> Tensor:
    out, count, block = _new_scales(codes), codes.numel(), block_size(codes, 512)
    # bitsandbytes rounds the product before it adds, which a fused multiply-add would not.
    _nested_scales_kernel[(ceil_div(count, block),)](
        codes.contiguous(), book.contiguous(), outer_scales.contiguous(), offset, out, count,
        GROUP, block, enable_fp_fusion=False,
    )  # fmt: skip
    return out


_expand = Op("nested_scales", _launch, fake=_new_scales)


def nested_scales(codes: Tensor, book: Tensor, outer_scales: Tensor, offset: Tensor) -> Tensor:
    """The caller has checked the tensors. `offset` is one too, so that no one waits to read it."""
    return _expand(codes, book, outer_scales, offset)
