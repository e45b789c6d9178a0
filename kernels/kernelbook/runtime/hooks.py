"""Whether anyone would notice if a fused kernel did a module's work without calling the module.

torch has no public way to ask, so these read the same tables that `Module.__call__` does.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as every_module


def has_hooks(module: Module) -> bool:
    """Its own, or those that were registered for every module."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def is_observed(module: Module) -> bool:
    """Whether a call would run anything but its class's `forward`. That can change at any time."""
    return has_hooks(module) or "forward" in module.__dict__


def forward_hooks(modules: Iterable[Module]) -> list[Callable[..., Any]]:
    """All that would run before or after the forward of any of these."""
    tables = [every_module._global_forward_pre_hooks, every_module._global_forward_hooks]
    for module in filter(has_hooks, modules):
        tables += [module._forward_pre_hooks, module._forward_hooks]
    return [hook for table in tables for hook in table.values()]


def every_hook(module: Module) -> list[Callable[..., Any]]:
    """All that would run around its forward or its backward pass."""
    return [*forward_hooks([module]), *output_hooks(module)] if has_hooks(module) else []


def output_hooks(module: Module) -> list[Callable[..., Any]]:
    """Those that would be given its output, or that output's gradient."""
    tables = (
        module._forward_hooks, module._backward_hooks, module._backward_pre_hooks,
        every_module._global_forward_hooks, every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )  # fmt: skip
    return [hook for table in tables for hook in table.values()]


def keyword_hooks(module: Module) -> list[Callable[..., Any]]:
    """Those of its own that would be given a call's keywords."""
    before = [module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs]
    return before + [module._forward_hooks[key] for key in module._forward_hooks_with_kwargs]
