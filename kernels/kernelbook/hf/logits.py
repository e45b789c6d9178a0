"""Logits that are worked out only if something reads them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

_DESCRIPTIONS = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "grad_fn",
    "is_cuda",
)
# What Accelerate, DDP and FSDP do to every tensor that a model returns. None of it needs values.
_QUESTIONS = (
    *(getattr(Tensor, name).__get__ for name in (*_DESCRIPTIONS, "_base", "is_nested")),
    Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point,
    Tensor.register_hook,
)  # fmt: skip
_COPIES = (Tensor.float, Tensor.to, Tensor.clone)


class LazyLogits(Tensor):
    """`hidden @ weight.T`. The first torch function that needs its values works them out."""

    hidden: Tensor
    weight: Tensor
    computed: Tensor | None

    def read(self) -> Tensor:
        if self.computed is None:
            # Whoever reads first may want no gradient, and the next reader may.
            with torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
                if self.requires_grad:
                    self.computed = _Read.apply(self)
                else:
                    self.computed = _product(self)
        return self.computed

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and first.computed is None:
            if func in _QUESTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func in _COPIES:
                sample = first.hidden.new_empty(
                    [0] * first.ndim, dtype=first.dtype, device=first.device
                )
                like = func(sample, *args[1:], **kwargs)
                return first if like is sample else lazy_logits(first.hidden, first.weight, like)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def lazy_logits(hidden: Tensor, weight: Tensor, like: Tensor | None = None) -> LazyLogits:
    """`like` has the dtype and the device that they are to have."""
    one_nan = (hidden if like is None else like).new_full((), torch.nan)
    hollow = one_nan.expand(*hidden.shape[:-1], weight.shape[0])
    if torch.compiler.is_compiling():
        # A graph would make a gradient of zeros for this output, as large as the logits.
        logits = hollow.as_subclass(LazyLogits)
    else:
        logits = _Unread.apply(hidden, weight, hollow)
    logits.hidden, logits.weight, logits.computed = hidden, weight, None
    return logits


def _product(logits: LazyLogits) -> Tensor:
    with torch.autocast(logits.hidden.device.type, enabled=False):
        return F.linear(logits.hidden, logits.weight).to(logits.device, logits.dtype)


class _Unread(torch.autograd.Function):
    """Gives the logits their place in autograd's graph, where DDP and FSDP look for it at once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, hollow: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return Tensor._make_subclass(LazyLogits, hollow)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (hidden, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(hidden)
        grad_hidden = grad @ weight if wanted[0] else None
        grad_weight = grad.flatten(0, -2).T @ hidden.flatten(0, -2) if wanted[1] else None
        return grad_hidden, grad_weight, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        return _product(logits).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
