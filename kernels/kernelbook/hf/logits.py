"""Logits that are worked out only if something reads them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._guards import CompileContext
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
    is_in_autograd: bool  # or else only `hidden` and `weight` are

    def read(self) -> Tensor:
        if self.computed is None:
            if not self.is_in_autograd and _inside_an_autograd_function():
                raise RuntimeError(
                    "A compiled model's logits must be read before they go into an "
                    "autograd.Function, or its gradient would be lost. Pass logits.contiguous()."
                )
            # Whoever reads first may want no gradient, and the next reader may.
            with torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
                self.computed = _Read.apply(self) if self.is_in_autograd else _product(self)
        return self.computed

    def _copy(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
        sample = self.hidden.new_empty([0] * self.ndim, dtype=self.dtype, device=self.device)
        like = func(sample, *args, **kwargs)
        if like is sample:
            return self
        stays_out = not self.is_in_autograd and _inside_an_autograd_function()  # DDP's does this
        return lazy_logits(self.hidden, self.weight, like, in_autograd=not stays_out)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        is_unread = isinstance(first, cls) and first.computed is None
        if (is_unread and func in _QUESTIONS) or _the_compiler_is_asking():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if is_unread and func in _COPIES:
            return first._copy(func, args[1:], kwargs)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def lazy_logits(
    hidden: Tensor, weight: Tensor, like: Tensor | None = None, *, in_autograd: bool = True
) -> LazyLogits:
    """`like` has the dtype and the device that they are to have."""
    one_nan = (hidden if like is None else like).new_full((), torch.nan)
    hollow = one_nan.expand(*hidden.shape[:-1], weight.shape[0])
    # For an output that is in autograd, a compiled graph makes a gradient of zeros, at full size.
    in_autograd = in_autograd and not torch.compiler.is_compiling()
    logits = (
        _Unread.apply(hidden, weight, hollow) if in_autograd else hollow.as_subclass(LazyLogits)
    )
    logits.hidden, logits.weight = hidden, weight
    logits.computed, logits.is_in_autograd = None, in_autograd
    return logits


def _the_compiler_is_asking() -> bool:
    """Before it traces a function, torch.compile looks at its arguments as they really are."""
    return not torch.compiler.is_dynamo_compiling() and CompileContext.try_get() is not None


def _inside_an_autograd_function() -> bool:
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch._C._is_fwd_grad_enabled()  # which `no_grad` leaves on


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
