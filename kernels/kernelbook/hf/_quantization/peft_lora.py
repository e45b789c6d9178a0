"""PEFT's LoRA over a QuantizedLinear. Importing this module teaches it to PEFT.

PEFT trains over one as it stands, since it only calls the base. But it merges by adding to the
base's `weight.data`, which here is the codes.
"""

import functools
from typing import Any

from peft.tuners.lora.layer import Linear
from peft.tuners.lora.model import LoraModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

from kernelbook.hf._quantization import layers
from kernelbook.nn import QuantizedLinear

# The other ways to start an adapter read or rewrite the base's weight.
_INITS = (True, False, "gaussian", "eva", "orthogonal")


class QuantizedLoraLinear(Linear):
    """Merges into a plain copy of the base, and puts the quantized one back to unmerge.

    Rounding the sum again would erase whatever the adapter changed by less than half a step.
    """

    def update_layer(self, *args: Any, config: Any, **kwargs: Any) -> None:
        if config.use_dora:
            raise ValueError("use_dora must be False over a QuantizedLinear, got True")
        if config.init_lora_weights not in _INITS:
            raise ValueError(
                f"init_lora_weights must be one of {_INITS} over a QuantizedLinear, "
                f"got {config.init_lora_weights!r}"
            )
        super().update_layer(*args, config=config, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        base = self.base_layer
        if isinstance(base, QuantizedLinear):
            layers.replace(self, "base_layer", layers.dequantized(base, base.weight.dtype))
            # Not as a submodule, which would be saved, and found by whatever looks for layers.
            self.__dict__["_quantized_base"] = base
        try:
            super().merge(*args, **kwargs)
        finally:
            if not self.merged:  # it failed, or this layer has none of the adapters
                self._restore_base()

    def unmerge(self) -> None:
        super().unmerge()
        self._restore_base()

    def _restore_base(self) -> None:
        if (base := self.__dict__.pop("_quantized_base", None)) is not None:
            plain = self.base_layer.weight  # the model may have been moved since the merge
            layers.replace(self, "base_layer", base.to(plain.device, plain.dtype))


_stock_create_and_replace = LoraModel._create_and_replace
_stock_check_merge_allowed = BaseTuner._check_merge_allowed


@functools.wraps(_stock_create_and_replace)
def _create_and_replace(
    self: Any, lora_config: Any, adapter_name: str, target: Any, *args: Any, **kwargs: Any
) -> None:
    if isinstance(target, QuantizedLinear):
        # PEFT's way to add a layer type. It is set on each config, and is not saved with one.
        if QuantizedLinear not in (lora_config._custom_modules or {}):
            lora_config._register_custom_module({QuantizedLinear: QuantizedLoraLinear})
        # prepare_model_for_kbit_training casts parameters one by one, which the layer cannot see.
        target.to(getattr(self.model, "dtype", target.weight.dtype))
    _stock_create_and_replace(self, lora_config, adapter_name, target, *args, **kwargs)


@functools.wraps(_stock_check_merge_allowed)
def _check_merge_allowed(self: Any) -> None:
    for name, module in self.model.named_modules():
        if (
            isinstance(module, BaseTunerLayer)
            and isinstance(module.get_base_layer(), QuantizedLinear)
            and not isinstance(module, QuantizedLoraLinear)
        ):
            raise ValueError(
                f"Only LoRA merges into a QuantizedLinear, and {name} is a "
                f"{type(module).__module__}.{type(module).__name__}. Call dequantize() first."
            )
    _stock_check_merge_allowed(self)


LoraModel._create_and_replace = _create_and_replace
BaseTuner._check_merge_allowed = _check_merge_allowed
