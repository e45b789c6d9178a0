"""Runs `token_logprobs` under TRL's trainers.

A trainer gives its model a forward of its own, which runs the layers, drops the rows whose label is
ignored, and hands the rest to TRL's `ChunkedLogProbFunction`. No option chooses another function.
So a patched model gets a copy of that forward, in which the name stands for ours. The code is still
TRL's, and so is every other model's head.
"""

import functools
import inspect
import sys
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from kernelbook.hf.replacement import Site, unreadable
from kernelbook.ops.linear_cross_entropy import linear_cross_entropy
from kernelbook.ops.token_logprobs import is_top1, score_tokens

SITES = "_kernelbook_loss_sites"  # on the model, for as long as it is patched
_VERSION = "1.20"  # the names below are TRL's private ones, so we trust no other
_ORIGINAL = "_kernelbook_original"
_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}


def train(model: Any, mode: bool = True) -> Any:
    """A trainer that was built after the patch calls this before its first step."""
    put_in(model)
    return type(model).train(model, mode)


def put_in(model: Any) -> None:
    theirs = _trls_forward(model)
    if theirs is None or hasattr(theirs, _ORIGINAL) or left_out(model):
        return
    stock = theirs.__globals__["_ChunkedLogProbFunction"].apply
    names = theirs.__globals__ | {
        "_ChunkedLogProbFunction": SimpleNamespace(apply=functools.partial(_head, model, stock)),
        "_use_triton": lambda device: True,  # or on the CPU it would keep the ignored rows
    }
    del names["__name__"]  # torch.compile would look the names up in that module
    ours = FunctionType(theirs.__code__, names, closure=theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    functools.update_wrapper(ours, theirs)
    vars(ours)[_ORIGINAL] = theirs
    _exchange(model, theirs, ours)


def take_out(model: Any) -> None:
    """A copy inside a stranger's wrapper has to stay, and passes every call on to TRL."""
    ours = _trls_forward(model)
    if hasattr(ours, _ORIGINAL):
        _exchange(model, ours, getattr(ours, _ORIGINAL))


def left_out(model: Any) -> str | None:
    """Why the model has a head from TRL that ours cannot stand in for, if it has."""
    theirs = _trls_forward(model)
    if theirs is None or hasattr(theirs, _ORIGINAL):
        return None
    version = sys.modules["trl"].__version__
    if not version.startswith(f"{_VERSION}.") or theirs.__code__.co_name != "_fused_forward":
        return f"TRL {version} runs its own head, and ours fits only that of TRL {_VERSION}"
    if not (_is_outermost(theirs, model) or _autocast_around(theirs, model)):
        return "TRL runs its own head, as another library has wrapped its forward"
    return None


def _trls_forward(model: Any) -> Any:
    """Or our copy of it. It may be inside wrappers, such as Accelerate's for autocast."""

    def is_trls(function: Any) -> bool:
        module = getattr(function, "__globals__", {}).get("__package__") or ""
        return module.partition(".")[0] == "trl"

    found = inspect.unwrap(model.forward, stop=is_trls)
    return getattr(found, "__func__", found) if is_trls(found) else None


def _is_outermost(function: Any, model: Any) -> bool:
    return getattr(model.forward, "__func__", None) is function


def _autocast_around(function: Any, model: Any) -> Any:
    """With mixed precision, Accelerate has `torch.autocast` wrap the model's forward."""

    def wraps_it(outer: Any) -> bool:
        return outer.__wrapped__ is function

    wrapper = inspect.unwrap(model.forward, stop=wraps_it)
    is_autocast = inspect.isfunction(wrapper) and wrapper.__code__.co_name == "decorate_autocast"
    return wrapper if is_autocast else None


def _exchange(model: Any, old: Any, new: Any) -> None:
    if _is_outermost(old, model):
        model.forward = MethodType(new, model)
    elif wrapper := _autocast_around(old, model):
        wrapper.__wrapped__ = new
        for cell in wrapper.__closure__:
            if cell.cell_contents is old:
                cell.cell_contents = new


def _head(model: Any, stock: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    """Takes and returns what `ChunkedLogProbFunction.apply` does."""
    hidden, weight, bias, target, temperature, _, softcap, scale, outputs, *candidates = arguments
    sites: list[Site] = vars(model).get(SITES, [])
    if bias is not None or softcap is not None or scale != 1:
        why_not: str | None = "the logits are more than a product"
    elif missing := set(outputs) - _OUTPUTS:
        why_not = f"TRL asked for {', '.join(sorted(missing))}"
    elif any(ids is not None for ids in candidates):
        why_not = "TRL gave it support_ids or score_ids"
    elif any(site.op is not linear_cross_entropy for site in sites):
        why_not = "TRL needs more of each token than your function for the loss gives"
    else:
        why_not = _unfit(hidden, weight)
    for site in sites:
        site.runs(why_not)
    if why_not or not sites:
        return stock(*arguments)

    logprobs, entropy, stats = score_tokens(hidden, weight, target, temperature=temperature)
    mean_logits = _mean_logits(hidden, weight) / temperature if "mean_logits" in outputs else None
    return (
        logprobs, entropy if "entropy" in outputs else None, None,
        mean_logits, is_top1(stats) if "is_top1" in outputs else None, None,
    )  # fmt: skip


def _unfit(hidden: Tensor, weight: Tensor) -> str | None:
    if type(weight) not in (Tensor, nn.Parameter):
        return f"its weight is a {type(weight).__name__}"
    if hasattr(weight, "ds_status"):
        return "DeepSpeed takes its weight away before the backward pass"
    if hidden.dtype != weight.dtype and not torch.is_autocast_enabled(hidden.device.type):
        return f"it was given {hidden.dtype}, and its weight is {weight.dtype}"
    return unreadable(hidden, weight)


def _mean_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """The mean of a token's logits is its logit for the mean of the words."""
    return (hidden.detach() * weight.detach().mean(dim=0, dtype=torch.float32)).sum(dim=-1)
