"""The families of models that can be patched, each described by how it differs from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    prefix: str  # of its classes' names: "Llama" in LlamaMLP
    # Its norm.
    eps: str = "variance_epsilon"  # the attribute that holds epsilon
    cast_before_weight: bool = True
    # Its attention layer.
    head_norms: bool = False  # whether q_norm and k_norm come before RoPE
    window: str | None = None  # "config" or "layer": which of them holds `sliding_window`


FAMILIES = {  # by the config's model_type
    "llama": Family("Llama"),
    "mistral": Family("Mistral", window="config"),
    "qwen2": Family("Qwen2", window="layer"),
    "qwen3": Family("Qwen3", window="layer", head_norms=True),
}
