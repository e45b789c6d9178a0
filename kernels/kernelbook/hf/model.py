"""The forward of a patched causal model, which trains on a padded batch as if it were packed.

The loss needs nothing of the padding. What else the model returns does, so the first time that
anyone reads such a thing, the padded batch is run after all, and so is every later one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kernelbook.hf import attention, loss
from kernelbook.hf.documents import may_look_at
from kernelbook.hf.logits import lazy_logits
from kernelbook.hf.replacement import Replacement, current_forward
from kernelbook.hf.unpadding import Packing, find_packing
from kernelbook.packing import IGNORE_INDEX
from kernelbook.runtime import is_traced
from kernelbook.runtime.hooks import every_hook

_FOR_THE_DECODER = ("attention_mask", "position_ids", "use_cache")
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index")
_UNDERSTOOD = ("input_ids", "inputs_embeds", "return_dict", *_FOR_THE_DECODER, *_FOR_THE_LOSS)
# Code from these treats a token alike wherever it lies in a batch.
_KNOWN_CODE = (
    "torch.nn.modules.", "transformers.models.", "transformers.activations", "kernelbook.",
    "transformers.utils.output_capturing", "peft.tuners.lora.", "peft.utils.other",
    "bitsandbytes.nn.",
)  # fmt: skip


class Unpadding:
    """What has come of unpadding in one model."""

    def __init__(self) -> None:
        self.padding_was_read = False
        self.outcome: dict[str, str | None] = {}  # empty unless the last call could have padding


def model_forward(this: Replacement, /, *args: Any, **kwargs: Any) -> Any:
    model, state = this.module, this.op
    named = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    if len(args) > 2 or not _is_a_masked_training_call(model, named):
        return this.stock(*args, **kwargs)
    ignored, target = named.get("ignore_index", IGNORE_INDEX), named.get("shift_labels")
    if target is None:
        target = F.pad(named["labels"][:, 1:].long(), (0, 1), value=ignored)

    packing = plan(model, state, named, target != ignored)
    if isinstance(packing, str):
        output = this.stock(*args, **kwargs)
    else:
        output = _run_packed(this, packing, named, packing.pack(target, ignored))
    state.outcome = {"the model": packing if isinstance(packing, str) else None}
    return output


def _run_packed(this: Replacement, packing: Packing, named: dict[str, Any], target: Tensor) -> Any:
    model, embeds = this.module, named.get("inputs_embeds")
    if embeds is None:  # a hook on this layer, such as NEFTune's, sees the batch as it came
        embeds = model.base_model.embed_tokens(named["input_ids"])
    options = {name: named[name] for name in _FOR_THE_LOSS if name in named}
    options |= {"labels": target, "shift_labels": target, "use_cache": False, **packing.keywords}
    output = this.stock(inputs_embeds=packing.pack(embeds), **options)

    padded = _padded_run_for_later(model, this.op, embeds, named)
    hidden, weight = packing.unpack(output.logits.hidden), output.logits.weight

    def left_out() -> Tensor:
        was_kept = packing.unpack(torch.ones_like(target, dtype=torch.bool)).to(hidden.device)
        return padded().last_hidden_state.to(hidden).masked_fill(was_kept[..., None], 0)

    fields = {"loss": output.loss, "logits": lazy_logits(hidden, weight, output.logits, left_out)}
    checkpoints = model.base_model.gradient_checkpointing
    if named.get("use_cache") is None and model.config.use_cache and not checkpoints:
        name = "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"
        fields[name] = _cache_for_later(model.config, lambda: padded()[name])
    return type(output)(**fields)


def _padded_run_for_later(
    model: Any, state: Unpadding, embeds: Tensor, named: dict[str, Any]
) -> Callable[[], Any]:
    # The caller may fill the same tensors with the next batch.
    inputs = {name: named.get(name) for name in _FOR_THE_DECODER}
    inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
    kind = embeds.device.type
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    @functools.cache
    def run() -> Any:
        state.padding_was_read = True
        with torch.inference_mode(False), torch.enable_grad(), autocast:
            return model.base_model(inputs_embeds=embeds, **inputs)

    return run


def _cache_for_later(config: Any, filled: Callable[[], Any]) -> Any:
    cache = _later_cache_class()(config=config)
    del cache.layers
    cache.filled = filled
    return cache


@functools.cache
def _later_cache_class() -> type:
    from transformers import DynamicCache

    class LaterCache(DynamicCache):
        """It turns into an ordinary one when it is first used or copied."""

        @functools.cached_property
        def layers(self) -> Any:  # type: ignore[override]
            self.__class__ = DynamicCache  # type: ignore[assignment]
            return vars(self).pop("filled")().layers

        def __reduce_ex__(self, protocol: Any) -> Any:
            _ = self.layers
            return self.__reduce_ex__(protocol)

    return LaterCache


def _is_a_masked_training_call(model: Any, named: dict[str, Any]) -> bool:
    mask, tokens = named.get("attention_mask"), named.get("input_ids")
    if not (model.training and torch.is_grad_enabled() and isinstance(mask, Tensor)):
        return False
    if is_traced(mask) or not may_look_at(mask) or mask.ndim != 2:
        return False
    if (tokens is None) == (named.get("inputs_embeds") is None):  # transformers will complain
        return False
    shapes = [(named["inputs_embeds"] if tokens is None else tokens).shape[:2]]
    shapes += [getattr(named.get("labels"), "shape", None)]
    shapes += [x.shape for x in [named.get("shift_labels")] if x is not None]
    return all(shape == mask.shape for shape in shapes)


def plan(model: Any, state: Unpadding, named: dict[str, Any], wanted: Tensor) -> Packing | str:
    """How to pack this call's batch, or why not to."""
    mask, positions = named["attention_mask"], named.get("position_ids")
    if state.padding_was_read:
        return "its logits or its cache have been read, and those include the padding's"
    for name, value in named.items():
        is_given = isinstance(value, Tensor) or value not in (None, False)
        if is_given and (name not in _UNDERSTOOD or name == "use_cache"):
            return f"it was given {name}"
    config = model.config
    if named.get("return_dict", config.return_dict) is False or config.output_hidden_states:
        return "it was asked for a tuple, or for hidden states"
    if positions is not None and positions.shape not in (mask.shape, (1, mask.shape[1])):
        return "its position_ids are not one for each token"
    if isinstance(packing := find_packing(mask, wanted.to(mask.device), positions), str):
        return packing
    return _obstacle(model) or packing


def _obstacle(model: Any) -> str | None:
    """Anything in the model that could tell a packed batch from a padded one."""
    decoder, head = model.base_model, model.lm_head
    if model.config._attn_implementation != attention.NAME or not loss.will_be_fused(model):
        return "it needs our attention and our fused loss"
    if not _is_known(current_forward(model)):
        return "someone else has wrapped its forward"
    embedding = set(decoder.embed_tokens.modules())
    for name, module in (*decoder.named_modules(prefix="model"), ("lm_head", head)):
        if module in embedding:
            continue
        if not all(map(_is_known, (current_forward(module), *every_hook(module)))):
            return f"{name} has a hook, or a forward that we do not know"
    if _would_upset_ddp(decoder.layers):
        return "it is distributed, with reentrant checkpointing"
    return None


def _is_known(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(_KNOWN_CODE)


def _would_upset_ddp(blocks: nn.ModuleList) -> bool:
    """If the padded batch were run too, each gradient would be announced as ready twice."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    functions = [b._gradient_checkpointing_func for b in blocks if b.gradient_checkpointing]
    return any(getattr(f, "keywords", {}).get("use_reentrant", True) for f in functions)
