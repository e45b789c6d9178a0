"""The two methods through which a call enters a patched model's stack of layers."""

from typing import Any

import torch
from torch import Tensor

from kernelbook.hf.attention import NAME
from kernelbook.hf.documents import Batch
from kernelbook.hf.layout import Layout
from kernelbook.hf.replacement import Replacement

_FIRST_ARGUMENTS = ("input_ids", "attention_mask", "position_ids")


def decoder_forward(this: Replacement, *args: Any, **kwargs: Any) -> Any:
    """Tells the mask function about documents, which transformers does only for a call that has
    neither a mask nor a cache."""
    this.op()  # makes the report forget the call before this one
    named = dict(zip(_FIRST_ARGUMENTS, args, strict=False)) | kwargs
    if this.module.config._attn_implementation != NAME or (batch := _batch_of(named)) is None:
        return this.stock(*args, **kwargs)
    if len(args) > 1:
        return this.stock(args[0], batch, *args[2:], **kwargs)
    return this.stock(*args, **kwargs | {"attention_mask": batch})


def _batch_of(named: dict[str, Any]) -> Batch | None:
    """None if the caller's own mask has the last word."""
    tokens, mask = named.get("input_ids"), named.get("attention_mask")
    tokens = named.get("inputs_embeds") if tokens is None else tokens
    made = next(iter(mask.values()), None) if isinstance(mask, dict) else mask
    if isinstance(made, Layout) and not torch.compiler.is_compiling():
        mask = made.batch.mask  # `generate` made it for a static cache, and without the positions
    if tokens is None or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        return None
    # A paged cache keeps its sequences apart itself.
    positions = None if named.get("kernelbook_cache") is not None else named.get("position_ids")
    if mask is None:
        return Batch(None, positions, named.get("cu_seq_lens_q"), tokens.shape[:2])
    mask = mask.to(tokens.device, torch.bool)
    return Batch(mask, positions, named.get("cu_seq_lens_q"), (len(mask), mask.shape[1]))


def init_continuous_batching(model: Any, stock_name: str, *args: Any, **kwargs: Any) -> Any:
    """`generate_batch` takes only transformers' own attention, and puts ours back when it stops."""
    if model.config._attn_implementation != NAME:
        return type(model).init_continuous_batching(model, *args, **kwargs)
    model.set_attn_implementation(stock_name)
    try:
        manager = type(model).init_continuous_batching(model, *args, **kwargs)
    except BaseException:
        model.set_attn_implementation(NAME)
        raise
    manager._original_attn_impl = NAME
    return manager
