"""One layer of a patched model, with its residual additions inside the norms' kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernelbook.hf.layers import fusable_site
from kernelbook.hf.replacement import Replacement, current_forward, is_transformers_own
from kernelbook.ops.add_rms_norm import RmsNormAndResidual, add_rms_norm
from kernelbook.runtime import is_traced


def fused_block(this: Replacement, x: Tensor, **kwargs: Any) -> Tensor:
    block, name, rounds = this.module, this.family.eps, this.family.cast_before_weight
    first, second = block.input_layernorm, block.post_attention_layernorm

    normed, x = RmsNormAndResidual.apply(x, first.weight, getattr(first, name), rounds)
    attended, _ = block.self_attn(hidden_states=normed, **kwargs)
    normed, x = add_rms_norm(
        attended, x, second.weight, getattr(second, name), cast_before_weight=rounds
    )
    return x + block.mlp(normed)


def block_forward(this: Replacement, /, *args: Any, **kwargs: Any) -> Any:
    """Unless all is as `fused_block` expects, the stock forward calls the norms one by one."""
    block = this.module
    is_usual_call = len(args) == 1 and "attention_mask" in kwargs and not is_traced(args[0])
    if not (is_usual_call and _is_stock(this)):
        return this.stock(*args, **kwargs)
    norms = block.input_layernorm, block.post_attention_layernorm
    sites = [fusable_site(norm, args[0]) for norm in norms]
    checkpoints = _checkpoints_in_forward(block)
    if None in sites or (checkpoints and kwargs.get("cache") is not None):
        return this.stock(*args, **kwargs)

    for site in sites:
        site.runs(None)
    run = functools.partial(fused_block, this, **kwargs)
    return block._gradient_checkpointing_func(run, *args) if checkpoints else run(*args)


def _is_stock(this: Replacement) -> bool:
    forward, name = current_forward(this.module), f"{this.family.prefix}DecoderLayer.forward"
    return is_transformers_own(forward) and forward.__qualname__ == name


def _checkpoints_in_forward(block: Any) -> bool:
    """transformers 5.17 does it in `__call__`, around us. Later versions do it in `forward`."""
    is_wanted = block.gradient_checkpointing and block.training and torch.is_grad_enabled()
    return is_wanted and type(block).__call__ is torch.nn.Module.__call__
