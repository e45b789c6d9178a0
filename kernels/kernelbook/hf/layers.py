"""The norms, the MLP and RoPE of a patched model.

In each forward, `this` is the `Replacement`. Its `op` is the book's kernel or the reader's, and its
`stock` is the forward that was there before. `project` calls linear layers, or does the work of
several as one op.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from kernelbook.hf.projections import is_plain, project
from kernelbook.hf.replacement import Replacement, is_transformers_own, replacement_of, unreadable
from kernelbook.ops.normed_rope import normed_rope
from kernelbook.ops.rms_norm import rms_norm
from kernelbook.ops.rope import rope
from kernelbook.ops.swiglu import swiglu
from kernelbook.ops.swiglu_linear import swiglu_linear
from kernelbook.runtime.hooks import has_hooks, is_observed


def norm_forward(this: Replacement, hidden_states: Tensor) -> Tensor:
    norm, family = this.module, this.family
    if not this.runs(_norm_obstacle(norm, hidden_states)):
        return this.stock(hidden_states)
    eps = getattr(norm, family.eps)
    return this.op(hidden_states, norm.weight, eps, cast_before_weight=family.cast_before_weight)


def _norm_obstacle(norm: Any, x: Tensor) -> str | None:
    return _changed(norm) or unreadable(x, norm.weight)


def fusable_site(norm: Any, x: Tensor) -> Any:
    """None unless a call of the norm would run our kernel, and nothing else."""
    site = replacement_of(norm)
    if site is None or vars(norm).get("forward") is not site or has_hooks(norm):
        return None
    return None if site.op is not rms_norm or _norm_obstacle(norm, x) else site


def mlp_forward(this: Replacement, x: Tensor) -> Tensor:
    mlp = this.module
    if not this.runs(_changed(mlp) or _more_than_silu(mlp.act_fn) or unreadable(x)):
        return this.stock(x)
    gate, up = project(this.adapters, x, mlp.gate_proj, mlp.up_proj)
    down = mlp.down_proj
    if this.op is swiglu and is_plain(down) and down.bias is None and not _is_checkpointed():
        return swiglu_linear(gate, up, down.weight)
    return project(this.adapters, this.op(gate, up), down)[0]


def _is_checkpointed() -> bool:
    """Then the forward pass is repeated, as far as the last tensor that it saves. torch's linear
    layer saves before it multiplies, and so is spared its product. An op of ours saves after."""
    if torch.compiler.is_compiling():
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def _more_than_silu(activation: nn.Module) -> str | None:
    if not is_silu(activation):
        return f"its act_fn is {type(activation).__name__}, not SiLU"
    if is_observed(activation):
        return "its act_fn has a hook, or a forward of its own"
    return None


def attention_layer_forward(this: Replacement, *args: Any, **kwargs: Any) -> Any:
    """The stock layer calls RoPE as a global of its file, where every model would see a change."""
    if not this.runs(_rope_obstacle(this.module, args, kwargs)):
        return this.stock(*args, **kwargs)
    return attention_layer(this, **kwargs)


def attention_layer(
    this: Replacement,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,
    cache: Any = None,
    past_key_values: Any = None,  # the cache's name in transformers 5.17
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    layer, family = this.module, this.family
    heads = (*hidden_states.shape[:-1], -1, layer.head_dim)
    q, k, v = project(this.adapters, hidden_states, layer.q_proj, layer.k_proj, layer.v_proj)
    q, k, v = q.view(heads), k.view(heads), v.view(heads)
    q, k = _norm_and_rotate(this, q, k, *position_embeddings)
    v = v.transpose(1, 2)

    cache = past_key_values if cache is None else cache
    if cache is not None:
        k, v = cache.update(k, v, layer.layer_idx)
    if family.window:
        owner = layer.config if family.window == "config" else layer
        kwargs["sliding_window"] = owner.sliding_window
    dropout = layer.attention_dropout if layer.training else 0.0
    out, weights = _chosen_attention(layer)(
        layer, q, k, v, attention_mask, dropout=dropout, scaling=layer.scaling, **kwargs
    )
    out = out.reshape(*heads[:-2], -1).contiguous()
    return project(this.adapters, out, layer.o_proj)[0], weights


def _norm_and_rotate(
    this: Replacement, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes q and k with tokens before heads, and gives them with heads before tokens."""
    layer, family = this.module, this.family
    if family.head_norms:
        q_norm, k_norm = layer.q_norm, layer.k_norm
        sites = [fusable_site(q_norm, q), fusable_site(k_norm, k)]
        if this.op is rope and family.cast_before_weight and all(s is not None for s in sites):
            for site in sites:
                site.runs(None)
            eps = getattr(q_norm, family.eps), getattr(k_norm, family.eps)
            return normed_rope(q, k, q_norm.weight, k_norm.weight, cos, sin, *eps)
        q, k = q_norm(q), k_norm(k)
    return this.op(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def modeling_file(module: nn.Module) -> Any:
    return sys.modules[type(module).forward.__module__]


def _chosen_attention(layer: Any) -> Any:
    file = modeling_file(layer)
    name = layer.config._attn_implementation
    return file.ALL_ATTENTION_FUNCTIONS.get_interface(name, file.eager_attention_forward)


def _rope_obstacle(layer: Any, args: tuple, kwargs: dict[str, Any]) -> str | None:
    if changed := _changed(layer):
        return changed
    if not is_transformers_own(modeling_file(layer).apply_rotary_pos_emb):
        return "another library has replaced apply_rotary_pos_emb"
    if args or kwargs.get("position_embeddings") is None:
        return "it was not called as transformers calls it"
    for cache in (kwargs.get("cache"), kwargs.get("past_key_values")):
        if cache is not None and type(cache).__module__ != "transformers.cache_utils":
            return f"its cache is a {type(cache).__name__}"
    cos, sin = kwargs["position_embeddings"]
    if cos.requires_grad or sin.requires_grad:
        return "its tables are being trained"
    if cos.shape[1] != kwargs["hidden_states"].shape[1]:
        return "its tokens share one position"
    return unreadable(kwargs["hidden_states"], cos)


def _changed(module: nn.Module) -> str | None:
    if is_transformers_own(type(module).forward):
        return None
    return "another library has replaced its class's forward"
