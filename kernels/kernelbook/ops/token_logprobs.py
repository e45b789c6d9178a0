"""Each token's log-probability and entropy, without ever holding all the logits.

    log_p    = log_softmax(z),  where z = hidden @ weight.T / temperature
    logprobs = log_p[target]
    entropy  = -sum(p * log_p)
    grad_z   = grad_logprobs * (one_hot(target) - p) - grad_entropy * p * (log_p + entropy)

The vocabulary is taken a chunk at a time. cuBLAS does the matrix products, and the kernels move 3
elements for each logit: forward reads it, and backward reads it and writes its gradient.

Every token has its own incoming gradient, so the weight's gradient has to wait for the backward
pass, which needs the logits again. Some are kept for it, within a budget, and the rest are
recomputed. That makes between three and four matrix products, or one fewer for a frozen weight.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, sym_max, sym_min

from kernelbook.ops._column_sum import new_gradient
from kernelbook.ops._cublas import ALIGNMENT, add_product
from kernelbook.ops.cross_entropy import _capped, _checked_options
from kernelbook.runtime import (
    INDEX_DTYPES,
    Op,
    block_size,
    ceil_div,
    check_integer,
    check_number,
    check_rows,
    check_tensor,
    for_matmul,
)

_ROUND = 64  # cuBLAS's fast kernels need round sizes
# Every chunk reads and rewrites all of hidden's gradient, so they should be few and wide.
_N_CHUNKS, _LARGEST_CHUNK_BYTES, _FEWEST_WORDS = 12, 2**29, 4096
_MOST_KEPT_PERCENT = 85  # of the chunks
_BLOCK, _WARPS = 1024, 1  # one warp sums a block with no barrier
# Of a token: a running maximum, two running sums, its target's logit, and the largest before that.
_N_STATS = tl.constexpr(5)
_LOWEST = tl.constexpr(-1e30)  # stands for -inf, which would give NaN when multiplied by 0


@triton.jit
def _scaled_exp(x, scale):
    """exp(scale * x). The hardware's exponential is in base 2, so the scale costs nothing."""
    return tl.exp2(x * (scale * 1.4426950408889634))


@triton.jit(do_not_specialize=["first_word", "ignore_index"])
def _logprobs_kernel(
    logits_ptr, target_ptr, stats_ptr, stride, first_word, n_words, ignore_index, scale, softcap,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Takes one token's online softmax through one more chunk of words."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    if target == ignore_index:
        return
    logits_ptr += row * stride
    stats_ptr += row * _N_STATS
    target_col = target - first_word

    # With shifted = z - row_max, the sums are of exp(scale * shifted), and of that times shifted.
    row_max, exp_sum, moment = tl.load(stats_ptr), tl.load(stats_ptr + 1), tl.load(stats_ptr + 2)
    for start in range(0, n_words, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        z = _capped(tl.load(logits_ptr + cols, cols < n_words), softcap)
        z = tl.where(cols < n_words, z, _LOWEST)
        if (target_col >= start) & (target_col < tl.minimum(start + BLOCK, n_words)):
            earlier = tl.where(cols < target_col.to(tl.int32), z, _LOWEST)
            tl.store(stats_ptr + 3, _capped(tl.load(logits_ptr + target_col), softcap))
            tl.store(stats_ptr + 4, tl.maximum(row_max, tl.max(earlier)))
        new_max = tl.maximum(row_max, tl.max(z))
        drop, shifted = row_max - new_max, z - new_max
        rescale, exps = _scaled_exp(drop, scale), _scaled_exp(shifted, scale)
        moment = (moment + drop * exp_sum) * rescale + tl.sum(exps * shifted)
        exp_sum = exp_sum * rescale + tl.sum(exps)
        row_max = new_max
    tl.store(stats_ptr, row_max)
    tl.store(stats_ptr + 1, exp_sum)
    tl.store(stats_ptr + 2, moment)


@triton.jit(do_not_specialize=["first_word", "ignore_index"])
def _logprobs_backward_kernel(
    logits_ptr, target_ptr, stats_ptr, grad_logprobs_ptr, grad_entropy_ptr, grad_ptr,
    stride, first_word, n_words, ignore_index, scale, softcap, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = _capped(tl.load(logits_ptr + row * stride + cols, cols < n_words), softcap)
    target = tl.load(target_ptr + row)
    stats_ptr += row * _N_STATS
    row_max, exp_sum, moment = tl.load(stats_ptr), tl.load(stats_ptr + 1), tl.load(stats_ptr + 2)

    shifted = logits - row_max
    p = _scaled_exp(shifted, scale) * (1 / exp_sum)
    is_target = cols == (target - first_word).to(tl.int32)
    grad = tl.load(grad_logprobs_ptr + row) * tl.where(is_target, 1 - p, -p)
    if grad_entropy_ptr is not None:  # in log_p + entropy, the two log(exp_sum) cancel
        grad -= tl.load(grad_entropy_ptr + row) * scale * p * (shifted - moment / exp_sum)
    if softcap is not None:
        grad *= 1 - (logits / softcap) * (logits / softcap)
    grad = tl.where(target == ignore_index, 0.0, grad * scale)
    tl.store(grad_ptr + row * stride + cols, grad, cols < n_words)


def _config(x: Tensor) -> dict[str, Any]:
    # A fused multiply-add skips a rounding, which could leave a capped z above row_max.
    return {"BLOCK": block_size(x, _BLOCK), "num_warps": _WARPS, "enable_fp_fusion": False}


def _chunk_width(hidden: Tensor, vocab: int) -> int:
    # Unlike min and max, these do not make torch.compile start again when the other side wins.
    fitting = _LARGEST_CHUNK_BYTES // (sym_max(1, hidden.shape[0]) * hidden.element_size())
    width: Any = sym_min(ceil_div(vocab, _N_CHUNKS), sym_max(fitting, _FEWEST_WORDS))
    return _ROUND * ceil_div(width, _ROUND)


def _chunks(hidden: Tensor, vocab: int) -> list[tuple[slice, Tensor]]:
    """Each chunk's words, and room for its logits. All share the same memory."""
    width = _chunk_width(hidden, vocab)
    buffer = hidden.new_empty((len(hidden), width))
    # The last few words of an odd vocabulary are a chunk of their own.
    cuts = sorted({*range(0, vocab, width), vocab - vocab % _ROUND, vocab})
    return [(slice(a, b), buffer[:, : b - a]) for a, b in itertools.pairwise(cuts)]


def _allocate(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    n_tokens, vocab, keep_bytes = hidden.shape[0], weight.shape[0], rest[-1]
    width = _chunk_width(hidden, vocab)
    fitting = keep_bytes // (sym_max(1, n_tokens) * width * hidden.element_size())
    n_kept = sym_min(fitting, ceil_div(vocab, width) * _MOST_KEPT_PERCENT // 100)
    logprobs, entropy = (hidden.new_empty(n_tokens, dtype=torch.float32) for _ in range(2))
    stats = logprobs.new_empty((n_tokens, _N_STATS.value))
    return logprobs, entropy, stats, hidden.new_empty((n_kept, n_tokens, width))


def _launch(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    scale: float,  # 1 / temperature
    softcap: float | None,
    keep_bytes: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    logprobs, entropy, stats, kept = outputs = _allocate(hidden, weight, keep_bytes)
    if len(hidden) == 0:
        return outputs
    target, vocab = target.contiguous(), len(weight)
    row_max, exp_sum, moment, target_logit, _ = stats.zero_().unbind(dim=1)
    row_max.fill_(_LOWEST.value)
    # A label out of range poisons its row, since raising an error would mean waiting for the GPU.
    ignored = target == ignore_index
    exp_sum.masked_fill_(((target < 0) | (target >= vocab)) & ~ignored, math.nan)

    for i, (words, buffer) in enumerate(_chunks(hidden, vocab)):
        logits = kept[i] if i < len(kept) else buffer
        add_product(logits, hidden, weight[words].T, first=True)
        _logprobs_kernel[(len(hidden),)](
            logits, target, stats, logits.stride(0), words.start, logits.shape[1],
            ignore_index, scale, softcap, **_config(hidden),
        )  # fmt: skip

    log_sum = exp_sum.log()
    torch.sub(scale * (target_logit - row_max), log_sum, out=logprobs).masked_fill_(ignored, 0)
    torch.sub(log_sum, scale * moment / exp_sum, out=entropy).masked_fill_(ignored, 0)
    return outputs


def _allocate_gradients(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, train_hidden, train_weight = rest
    return new_gradient(hidden, train_hidden, hidden), new_gradient(weight, train_weight, hidden)


def _launch_backward(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    stats: Tensor,
    kept: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    train_hidden: bool,
    train_weight: bool,
) -> tuple[Tensor, Tensor]:
    grad_hidden, grad_weight = _allocate_gradients(hidden, weight, train_hidden, train_weight)
    if len(hidden) == 0:
        return grad_hidden, grad_weight.zero_()
    total = torch.empty_like(grad_hidden, dtype=torch.float32)  # every chunk adds to it
    per_token = [
        x if x is None else x.contiguous() for x in (target, stats, grad_logprobs, grad_entropy)
    ]
    config = _config(hidden)

    for i, (words, grad) in enumerate(_chunks(hidden, len(weight))):
        if i < len(kept):
            logits = kept[i].contiguous()  # only read, so that a second backward pass finds them
        else:
            logits = grad
            add_product(logits, hidden, weight[words].T, first=True)
        _logprobs_backward_kernel[(len(hidden), ceil_div(grad.shape[1], config["BLOCK"]))](
            logits, *per_token, grad, grad.stride(0), words.start, grad.shape[1],
            ignore_index, scale, softcap, **config,
        )  # fmt: skip
        if train_hidden:
            add_product(total, grad, weight[words], first=i == 0)
        if train_weight:
            add_product(grad_weight[words], grad.T, hidden, first=True)
    return grad_hidden.copy_(total), grad_weight


_token_logprobs = Op("token_logprobs", _launch, fake=_allocate)
_token_logprobs_backward = Op("token_logprobs_backward", _launch_backward, fake=_allocate_gradients)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[2:])
    ctx.options = inputs[3:6]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)  # an unused output's gradient arrives as None, not as zeros


def _backward(
    ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
    if grad_logprobs is None:
        grad_logprobs = torch.zeros_like(saved[2], dtype=torch.float32)
    gradients = _token_logprobs_backward(*saved, grad_logprobs, grad_entropy, *ctx.options, *wanted)
    return *(g if train else None for g, train in zip(gradients, wanted, strict=True)), *[None] * 5


_token_logprobs.set_gradient(_save, _backward)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    keep_bytes: int = 2**31,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy of the prediction at its position.

    The logits are `hidden @ weight.T`, for `hidden [..., dim]` and `weight [vocab, dim]`. They are
    capped to `softcap * tanh(logits / softcap)`, and then divided by `temperature`. Both results
    have the shape of `target`, are fp32, and have gradients.

    Where the label is `ignore_index`, both are 0. Where it is out of range, both are NaN.

    Logits are made for a twelfth of the vocabulary at a time, or less in a large batch. Up to 85%
    of these chunks are kept for the backward pass, as far as `keep_bytes` allows. It makes the
    others again, so 0 takes the least memory and the most time. The results are the same.
    """
    return score_tokens(hidden, weight, target, temperature, softcap, ignore_index, keep_bytes)[:2]


def score_tokens(
    hidden: Tensor, weight: Tensor, target: Tensor, temperature: float = 1.0,
    softcap: float | None = None, ignore_index: int = -100, keep_bytes: int = 2**31,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`token_logprobs`, and the statistics that `is_top1` reads."""
    check_rows("hidden", hidden)
    check_tensor("weight", weight, beside=hidden)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have shape (vocab, {hidden.shape[-1]}) with vocab at least 1, "
            f"got {tuple(weight.shape)}"
        )
    check_tensor("target", target, beside=hidden, shape=hidden.shape[:-1], dtypes=INDEX_DTYPES)
    check_number("temperature", temperature, -math.inf, math.inf)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    ignore_index, _, softcap = _checked_options(ignore_index, "none", 0.0, softcap)
    keep_bytes = check_integer("keep_bytes", keep_bytes, 0, 2**63 - 1)
    hidden, weight = for_matmul(hidden), for_matmul(weight)
    check_tensor("weight", weight, dtypes=(hidden.dtype,))

    if padding := -hidden.shape[-1] % ALIGNMENT:  # or else every row would be misaligned
        hidden, weight = F.pad(hidden, (0, padding)), F.pad(weight, (0, padding))
    if not (torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)):
        keep_bytes = 0

    labels = target.reshape(-1)
    rows = hidden.reshape(labels.shape[0], hidden.shape[-1])
    options = (ignore_index, 1 / float(temperature), softcap, keep_bytes)
    logprobs, entropy, stats, _ = _token_logprobs(rows, weight, labels, *options)
    return logprobs.view(target.shape), entropy.view(target.shape), stats


def is_top1(stats: Tensor) -> Tensor:
    """Whether `argmax` would choose each target. In 16 bits logits often tie: the first wins."""
    row_max, _, _, target_logit, largest_before = stats.unbind(dim=1)
    return (target_logit == row_max) & (target_logit > largest_before)
