"""When a CUDA graph may stand in for the model's forward.

A graph replays kernels, and no Python. So the forward must run only code that does the same each
time, and all that this code reads must be as it was at the capture.
"""

import copy
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from kernelbook.hf._own_ops import _OwnOp
from kernelbook.runtime.hooks import forward_hooks

ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch's rule, for the whole process
# Their layers depend on nothing but their inputs and their own attributes.
_LIBRARIES = (
    "torch.", "transformers.", "kernels.", "peft.", "bitsandbytes.", "liger_kernel.", "kernelbook.",
)  # fmt: skip
# These do nothing while generating. They are left on a model that was once asked for its hidden
# states, or set up for gradient checkpointing, or patched.
_IDLE_HOOKS = {
    "transformers.utils.output_capturing", "transformers.modeling_utils",
    "peft.peft_model", "peft.utils.other", "kernelbook.hf.loss",
}  # fmt: skip
# What every module has is dealt with apart. The other two are for `generate`, and not the forward.
_IGNORED = {*vars(Module()), "generation_config", "prepare_inputs_for_generation"}
PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device, MethodType}


def _origin(function: Any) -> str:
    """The Python module that defined it. `__module__` would not do: decorators copy that."""
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if inspect.isfunction(function):
        return function.__globals__.get("__name__", "")
    return type(function).__module__


def _is_from_a_library(forward: Any) -> bool:
    """The function, whatever it decorates, and the op that the patch gave it."""
    op = getattr(forward, "op", None)
    if isinstance(op, _OwnOp) and op.switch != "loss":  # which a step never calls
        return False
    if not _origin(forward).startswith(_LIBRARIES):
        return False
    inner = getattr(forward, "__wrapped__", None)
    return inner is None or _is_from_a_library(inner)


def hook_origins(modules: Sequence[Module]) -> Iterator[str]:
    """Where each forward hook comes from."""
    return map(_origin, forward_hooks(modules))


def without_wrappers(model: Any) -> Callable[..., Any]:
    """The model and its hooks, without `model.compile()` or the autocast that Trainer leaves on."""
    if "_original_forward" not in vars(model) and model._compiled_call_impl is None:
        return model
    twin = copy.copy(model)  # which shares every layer and hook, and is not compiled
    twin.forward = vars(model).get("_original_forward", model.forward)
    return twin


def can_replay(modules: Sequence[Module]) -> bool:
    """False if a step would run a hook, or code of the user's own. The model comes first."""
    model, *layers = modules
    forwards = [
        *{type(module).forward for module in modules},
        *(layer.forward for layer in layers if "forward" in vars(layer)),
        vars(model).get("_original_forward", model.forward),
    ]
    return all(map(_is_from_a_library, forwards)) and set(hook_origins(modules)) <= _IDLE_HOOKS


def torchs_settings() -> list[Any]:
    matmul = torch.backends.cuda.matmul
    return [
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        torch.are_deterministic_algorithms_enabled(),
    ]


def snapshot(modules: Sequence[Module]) -> list[Any]:
    """Everything that Python can read in a step. Two are equal if nothing has changed between."""
    state, seen = torchs_settings(), set[int]()
    for module in modules:
        attributes = vars(module)
        names = attributes.keys() - _IGNORED
        state += module, {name: _describe(attributes[name], seen) for name in names}
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            state.append(tensor if tensor is None else describe_tensor(tensor))
    for kind in dict.fromkeys(map(type, modules)):  # a patch may replace a method or a function
        scopes = vars(kind), vars(sys.modules.get(kind.__module__, kind))
        state += kind, [(id(x), x) for scope in scopes for x in scope.values() if callable(x)]
    return state


def _describe(value: Any, seen: set[int]) -> Any:
    if type(value) in PLAIN:
        return value
    if isinstance(value, dict):
        return [(key, _describe(item, seen)) for key, item in value.items()]
    if isinstance(value, Tensor):
        return describe_tensor(value)
    if isinstance(value, list | tuple | set):
        return [_describe(item, seen) for item in value]
    if id(value) not in seen and holds_settings(value):
        seen.add(id(value))  # many layers share one config
        return _describe(vars(value), seen)
    return id(value), value  # the second keeps it alive, so that no other object gets its id


def describe_tensor(x: Tensor) -> tuple:
    """A graph reads a tensor's memory afresh, but it holds a number from the CPU by value."""
    strides = x.stride()
    return x.data_ptr(), x.dtype, x.shape, strides, not strides and x.is_cpu and x.item()


def holds_settings(value: Any) -> bool:
    """The configs of transformers and PEFT are dataclasses."""
    return dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
