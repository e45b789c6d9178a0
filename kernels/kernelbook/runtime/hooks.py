"""Whether anyone would notice if a fused kernel did a module's work without calling the module.

torch has no public way to ask, so these read the same tables that `Module.__call__` does.
"""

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
