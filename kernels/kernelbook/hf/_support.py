"""Which models can be patched. Nothing here changes one."""

from typing import Any

from torch.nn import Module

from kernelbook.hf import loss
from kernelbook.hf.attention import NAME
from kernelbook.hf.families import FAMILIES, Family
from kernelbook.hf.layers import is_silu
from kernelbook.hf.replacement import current_forward
from kernelbook.ops.attention.table import LARGEST_HEAD

_OLDEST = (5, 17)


def find_model(model: Module) -> Any:
    """The transformers model, which may be inside PEFT's, DDP's or torch.compile's wrapper."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("kernelbook.hf needs transformers: pip install transformers") from error
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(
            f"kernelbook.hf needs transformers {_OLDEST[0]}.{_OLDEST[1]} or newer, got "
            f"{transformers.__version__}: pip install --upgrade transformers"
        )
    found = [m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]
    if not found:
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if not set(found) <= set(found[0].modules()):
        raise ValueError(
            f"model must be one transformers model, got a {type(model).__name__} that holds "
            "several. Pass them one at a time."
        )
    return found[0]


def has_our_attention(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def family_of(model: Any) -> Family:
    family = model.config.model_type
    if family not in FAMILIES or not _is_stock(type(model.base_model).forward, family, "Model"):
        *others, last = (known.prefix for known in FAMILIES.values())
        raise ValueError(
            f"model must be transformers' own {', '.join(others)} or {last}, got "
            f"{type(model).__module__}.{type(model).__name__}"
        )
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise ValueError("model must not be tensor-parallel, got one that is. DDP and FSDP2 work.")
    return FAMILIES[family]


def _is_stock(forward: Any, family: str, part: str) -> bool:
    return (getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)) == (
        f"transformers.models.{family}.modeling_{family}",
        f"{FAMILIES[family].prefix}{part}.forward",
    )


def _foreign(model: Any, modules: list[Module], part: str) -> str | None:
    """A module whose work someone else has changed: ours would silently undo that."""
    for name, module in model.named_modules():
        # A kernel from the Hub comes off when ours go on.
        forward = (
            type(module).forward if "_kernel_repo" in vars(module) else current_forward(module)
        )
        if module in modules and not _is_stock(forward, model.config.model_type, part):
            return f"{name} does not have its stock forward, but {forward!r}"
    return None


def norms_of(model: Any) -> list[Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]


def obstacle(model: Any, kernel: str) -> str | None:
    """Why this kernel cannot stand in for the model's own code, if it cannot."""
    config, layers = model.config, model.base_model.layers
    attentions = [layer.self_attn for layer in layers]
    match kernel:
        case "norms":
            return _foreign(model, norms_of(model), "RMSNorm")
        case "rope":
            return _foreign(model, attentions, "Attention")
        case "swiglu":
            if config.hidden_act not in ("silu", "swish"):
                return f"its activation is {config.hidden_act!r}, not 'silu'"
            mlps = [layer.mlp for layer in layers]
            if foreign := _foreign(model, mlps, "MLP"):
                return foreign
            for mlp in mlps:
                if not is_silu(mlp.act_fn):
                    return f"an MLP's act_fn is {mlp.act_fn!r}, not SiLU"
        case "attention":
            return _attention_obstacle(config, attentions)
        case "loss":
            if not _is_stock(type(model).forward, config.model_type, "ForCausalLM"):
                return f"{type(model).__name__} is not a stock causal language model"
            own = vars(model).get("_loss_function") or model._modules.get("_loss_function")
            is_foreign = own is not None and not loss.is_ours(model)
            if is_foreign or model.loss_type not in (None, "ForCausalLM"):
                return "it has a loss_function of its own"
    return None


def _attention_obstacle(config: Any, attentions: list[Any]) -> str | None:
    if config.attention_dropout:
        return f"its attention_dropout is {config.attention_dropout}, and the kernels have none"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if config.output_attentions:
        return "its config asks for output_attentions, and the kernels never store them"
    if (size := max((attention.head_dim for attention in attentions), default=0)) > LARGEST_HEAD:
        return f"its head size is {size}, and the largest is {LARGEST_HEAD}"
    return None
