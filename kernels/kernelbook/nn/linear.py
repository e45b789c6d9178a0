"""The quantized and the adapted linear layer of `kernelbook.nn`."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor

from kernelbook.formats import STORAGE, QuantizedWeight
from kernelbook.ops.lora_linear import LARGEST_RANK, lora_linear
from kernelbook.ops.quant.linear import check_quantize_input, quantized_linear
from kernelbook.ops.quant.quantize import quantize
from kernelbook.runtime import check_integer, check_number
from kernelbook.runtime.hooks import is_observed

# Raise this whenever the state dict changes, and teach `_load_from_state_dict` the earlier ones.
_LAYOUT_VERSION = 1


def weight_marker() -> Tensor:
    """What `save_pretrained` stores as the `weight` of either layer.

    A loader that expects a plain Linear there would replace a missing weight with a random one.
    It refuses one of the wrong shape, and no matrix has this shape.
    """
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _drop_marker(state_dict: dict[str, Any], key: str) -> None:
    if getattr(state_dict.get(key), "shape", None) == weight_marker().shape:
        del state_dict[key]


def _state_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Integers, which `.to(dtype)` leaves alone. The codes are named for their format."""
    return {
        f"{weight.format}_codes": weight.data.view(torch.uint8),
        "scale_bits": weight.scales.view(torch.int32),
        "layout": torch.tensor([_LAYOUT_VERSION, *weight.shape], device=weight.device),
    }


class QuantizedLinear(torch.nn.Linear):
    """A frozen linear layer. `quantize_input` is `quantized_linear`'s.

    It is a `Linear` so that PEFT finds it, but its `weight` is a `QuantizedWeight`.
    """

    _is_hf_initialized = True  # or transformers would try to draw a new weight for it

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, *, quantize_input: bool = False
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's own would allocate a plain weight
        if not isinstance(weight, QuantizedWeight) or len(weight.shape) != 2:
            raise TypeError(
                f"weight must be a quantized matrix, got {getattr(weight, 'shape', None)} "
                f"{type(weight).__name__}. QuantizedLinear.from_linear takes a layer."
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]}, got {tuple(bias.shape)}")
        self.out_features, self.in_features = weight.shape
        check_quantize_input(quantize_input, weight)
        self.format, self.quantize_input = weight.format, quantize_input
        for name, tensor in _state_of(weight).items():
            self.register_buffer(name, tensor)
        self._dtype = weight.dtype
        frozen = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", frozen)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, format: str, *, quantize_input: bool = False
    ) -> "QuantizedLinear":
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, QuantizedLinear):
            raise TypeError(f"linear must be a plain torch.nn.Linear, got {type(linear).__name__}")
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(quantize(linear.weight, format), bias, quantize_input=quantize_input)

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        data = getattr(self, f"{self.format}_codes").view(STORAGE[self.format])
        scales = cast(Tensor, self.scale_bits).view(torch.float32)
        shape = self.out_features, self.in_features
        return QuantizedWeight(self.format, data, scales, shape, self._dtype)

    def forward(self, x: Tensor) -> Tensor:
        out = quantized_linear(x, self.weight, quantize_input=self.quantize_input)
        return with_bias(out, self.bias)

    def reset_parameters(self) -> None:
        """Does nothing, as the layer is frozen."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to`, `.half` and the rest come here. An empty tensor shows what they do to a float."""
        self._dtype = fn(self.weight.scales.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """torch would cast what it is given, and cannot tell an NF4 matrix from its transpose."""
        if isinstance(state_dict.get(prefix + "weight"), QuantizedWeight):
            state = _state_of(state_dict.pop(prefix + "weight"))
            state_dict.update({prefix + name: tensor for name, tensor in state.items()})
        _drop_marker(state_dict, prefix + "weight")
        own, faults = _state_of(self.weight), []
        given = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        if given and given.keys() != own.keys():
            faults.append(f"{prefix}{min(own.keys() - given.keys())} is missing")
        for name, tensor in given.items():
            if tensor.dtype != own[name].dtype:
                faults.append(f"{prefix}{name} must be {own[name].dtype}, got {tensor.dtype}")
        layout = [_LAYOUT_VERSION, self.out_features, self.in_features]
        if "layout" in given and not given["layout"].is_meta and given["layout"].tolist() != layout:
            faults.append(
                f"{prefix}layout, its version and shape, must be {layout}, "
                f"got {given['layout'].tolist()}"
            )
        if faults:
            rest[-1].extend(faults)  # torch's list of errors, which it raises together
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.format}"


class LoRALinear(torch.nn.Module):
    """Freezes `base_layer`, and adds an fp32 adapter that starts at zero, times alpha / rank.

    `lora_linear` does the work of all three layers, unless one of them has a hook or a forward of
    its own, or the base rounds its input. Then each is called in turn.
    """

    def __init__(self, base_layer: torch.nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        if not isinstance(base_layer, torch.nn.Linear):
            raise TypeError(
                f"base_layer must be a Linear or a QuantizedLinear, got {type(base_layer).__name__}"
            )
        check_integer("rank", rank, 1, LARGEST_RANK)
        check_number("alpha", alpha, -1e30, 1e30)
        self.base_layer, self.scale = base_layer.requires_grad_(False), alpha / rank
        self.in_features, self.out_features = base_layer.in_features, base_layer.out_features
        place = base_layer.weight.device, torch.float32
        self.lora_A = torch.nn.Linear(self.in_features, rank, False, *place)
        self.lora_B = torch.nn.Linear(rank, self.out_features, False, *place)
        torch.nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        # Going round Module's slow attribute lookup pays for the three tests.
        parts: dict[str, Any] = self._modules
        base, a, b = parts["base_layer"], parts["lora_A"], parts["lora_B"]
        if is_only_a_product(base) and is_only_a_product(a) and is_only_a_product(b):
            return with_bias(lora_linear(x, base.weight, a.weight, b.weight, self.scale), base.bias)
        out = base(x)
        return (out + self.scale * b(a(x.to(a.weight.dtype)))).to(out.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _drop_marker(state_dict, prefix + "weight")
        super()._load_from_state_dict(state_dict, prefix, *rest)


def is_only_a_product(layer: torch.nn.Module) -> bool:
    if is_observed(layer):
        return False
    if type(layer).forward is QuantizedLinear.forward:
        return not layer.quantize_input
    return type(layer).forward is torch.nn.Linear.forward


def with_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias.to(out.dtype)
