"""Chooses the layers to quantize, and swaps one kind of layer for another."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from kernelbook.formats import QuantizedWeight
from kernelbook.nn import LoRALinear, QuantizedLinear
from kernelbook.ops.quant.dequantize import dequantize
from kernelbook.ops.quant.quantize import quantize
from kernelbook.runtime import DEVICE


def choose(model: Any, skip: Sequence[str]) -> dict[str, Linear]:
    """The plain linear layers of the model's body, by name."""
    modules = dict(model.named_modules())
    for part in skip:
        if not any(_is_in(name, part) for name in modules):
            raise ValueError(f"skip must name modules of the model, got {part!r}")
    # A model lists the modules that it knows to need their precision.
    skip = [
        *skip,
        *(model._keep_in_fp32_modules or ()),
        *(model._keep_in_fp32_modules_strict or ()),
    ]
    skip += [
        f"{name}.{part}"
        for name, module in modules.items()
        if isinstance(module, LoRALinear)
        for part in ("lora_A", "lora_B")
    ]
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    tied = _tied_parameters(model)
    chosen = {
        name: module
        for name, module in modules.items()
        if type(module) is Linear  # a subclass may do anything with its weight
        and module in body
        and f"{name}.weight" not in tied
        and not any(_is_in(name, part) for part in skip)
    }
    if not chosen:
        raise ValueError(
            f"model must have a plain torch.nn.Linear to quantize, got a {type(model).__name__} "
            "whose linear layers are all quantized already, skipped or of another class"
        )
    return chosen


def _is_in(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


def _tied_parameters(model: Any) -> set[str]:
    """Those that are shared now, and those that transformers will tie once they are loaded."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses, to_tie = Counter(map(id, parameters.values())), model.all_tied_weights_keys
    shared = {name for name, parameter in parameters.items() if uses[id(parameter)] > 1}
    return shared | {*to_tie, *to_tie.values()}


def check_replaceable(name: str, layer: Linear) -> None:
    if type(layer.weight) is not Parameter:
        raise TypeError(
            f"{name}.weight must be a plain Parameter, got a {type(layer.weight).__name__}. "
            "Quantize before sharding or pruning, or put the layer in skip."
        )
    if layer.weight.is_meta:
        raise ValueError(
            f"{name}.weight must hold values, got one on meta, as an offloaded weight is. "
            "from_pretrained(..., quantization_config=hf.quantization_config(format)) loads a "
            "model that does not fit unquantized."
        )
    # accelerate sets a forward on each layer of a model that it spreads over devices.
    forward = vars(layer).get("_old_forward" if hasattr(layer, "_hf_hook") else "forward")
    if forward is not None and getattr(forward, "__func__", None) is not Linear.forward:
        raise ValueError(
            f"{name} must have no forward of its own, which would be lost, got {forward!r}. "
            "Set it after quantizing, or put the layer in skip."
        )


def _kernel_device(device: torch.device) -> torch.device | str:
    """A model may wait on the CPU, while its weights visit the GPU one at a time."""
    return DEVICE if device.type == "cpu" else device


def quantize_anywhere(weight: Tensor, format: str) -> QuantizedWeight:
    return quantize(weight.to(_kernel_device(weight.device)), format).to(weight.device)


def dequantized(layer: QuantizedLinear, dtype: torch.dtype) -> Linear:
    """A frozen plain layer with the same values, which shares no memory with this one."""
    device = layer.weight.device
    plain = Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    values = dequantize(layer.weight.to(_kernel_device(device)), dtype)
    plain.weight = Parameter(values.to(device))
    if layer.bias is not None:
        plain.bias = Parameter(layer.bias.detach().to(dtype, copy=True))
    plain._is_hf_initialized = True  # type: ignore[assignment]
    return plain.requires_grad_(False)


def replace(parent: Module, name: str, new: Module) -> None:
    """The new layer takes over the old one's mode and hooks, whose handles still remove them."""
    old = parent.get_submodule(name)
    for attribute, value in vars(old).items():
        if attribute.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            setattr(new, attribute, value)
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(new, old._hf_hook)
    parent.set_submodule(name, new.train(old.training))
