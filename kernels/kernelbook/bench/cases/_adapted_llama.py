"""A Llama with PEFT's LoRA on every projection, over a base in bf16 or in bitsandbytes' NF4."""

import copy
from typing import Any

import torch

from kernelbook.bench.cases._llama import (
    SharedLlama,
    keep_no_activations,
    load_llama,
    needed,
    twin_of,
)

LORA = {
    "r": 16,
    "lora_alpha": 32,
    "target_modules": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
}


class AdaptedLlama(SharedLlama):
    """`nf4` makes it QLoRA, with double quantization and gradient checkpointing."""

    def __init__(self, nf4: bool, **size: int) -> None:
        self.nf4 = nf4
        super().__init__(**size)
        layers = "base_model.model.model.layers"
        self.checked = (
            f"{layers}.0.self_attn.q_proj.lora_A.default.weight",
            f"{layers}.{self.size.layers - 1}.mlp.down_proj.lora_B.default.weight",
        )

    def _load(self) -> Any:
        peft = needed("peft")
        self.base = load_llama(self.size, quantization_config=_nf4_config() if self.nf4 else None)
        model = twin_of(self.base)
        # Not `prepare_model_for_kbit_training`, which slows everyone by turning the rest to fp32.
        if self.nf4:
            keep_no_activations(model)
        config = peft.LoraConfig(task_type="CAUSAL_LM", **LORA)
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        for name, parameter in model.named_parameters():
            if "lora_" in name:  # bf16 is PEFT's fastest setting
                parameter.data = parameter.data.bfloat16()
            if "lora_B" in name:  # it starts at zero, and so would A's gradient
                torch.nn.init.normal_(parameter, std=0.02)
        return model.train()

    def in_fp32(self) -> Any:
        quantized = [module for module in self.stock.modules() if hasattr(module, "quant_state")]
        plain = {id(module): _dequantized(module) for module in quantized}
        return copy.deepcopy(self.stock, plain).float()


def _nf4_config() -> Any:
    needed("bitsandbytes")
    return needed("transformers").BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )


def _dequantized(layer: Any) -> torch.nn.Linear:
    from bitsandbytes.functional import dequantize_4bit

    plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    plain.weight = torch.nn.Parameter(weight.float())
    return plain
