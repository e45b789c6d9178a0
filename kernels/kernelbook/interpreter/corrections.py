"""Mends to Triton's interpreter, all through its private API.

Tested on Triton 3.6, 3.8 and 3.9 by tests/runtime.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from kernelbook.interpreter._libdevice import stand_in_for_libdevice
from kernelbook.interpreter._speed import speed_up_interpreter


def apply_corrections() -> None:
    """Makes the interpreter agree with a GPU, and run faster, for the reader's kernels too."""
    _interpret_functions_defined_earlier()
    _compute_bf16_in_fp32()
    _cast_fp8_with_torch()
    _allow_run_time_loop_bounds()
    _pass_floats_as_fp32()
    _keep_scalar_conditions_boolean()
    _keep_quiet_about_filler_lanes()
    speed_up_interpreter()
    stand_in_for_libdevice()


def _interpret_functions_defined_earlier() -> None:
    """`@triton.jit` picks its mode as it decorates, and `tl.sum` is decorated on import."""
    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
    JITFunction.run = lambda self, *args, **kwargs: interpreted(self.fn).run(*args, **kwargs)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            setattr(tl.tensor, name, _as_method(member))


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _is_bf16(value: Any) -> bool:
    return (
        type(value) is TensorHandle
        and value.data.dtype.type is np.uint16
        and value.dtype.scalar.is_bf16()
    )


def _widen(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bf16(data: np.ndarray) -> TensorHandle:
    rounded = torch.from_numpy(data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _compute_bf16_in_fp32() -> None:
    """NumPy has no bf16, so the interpreter keeps its bits in uint16, and would add those."""

    def widened(method: Callable[..., Any], *, round_result: bool) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            for arg in args:
                if _is_bf16(arg):
                    break
            else:
                return method(*args)
            result = method(*map(_widen, args))
            if round_result and result.data.dtype == np.float32:
                return _round_to_bf16(result.data)
            return result

        return call

    for name in ("binary_op", "ternary_op", "unary_op", "create_fma", "create_dot"):
        method = getattr(InterpreterBuilder, name)
        setattr(InterpreterBuilder, name, widened(method, round_result=name != "create_dot"))

    plain_cast = InterpreterBuilder.cast_impl

    def cast(builder: Any, source: TensorHandle, target_type: tl.dtype) -> TensorHandle:
        if target_type.scalar.is_bf16():
            return _round_to_bf16(_widen(source).data)
        return plain_cast(builder, _widen(source), target_type)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.get_bf16 = lambda builder, value: _round_to_bf16(np.array([value]))

    def widened_reduction(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(reduction: Any, inputs: tuple[tl.tensor, ...]) -> Any:
            wide = tuple(x.to(tl.float32) if x.dtype == tl.bfloat16 else x for x in inputs)
            results = method(reduction, wide)
            results = results if isinstance(results, list | tuple) else (results,)
            return tuple(
                result.to(tl.bfloat16) if x.dtype == tl.bfloat16 else result
                for result, x in zip(results, inputs, strict=True)
            )

        return call

    for reduction in (interpreter.ReduceOps, interpreter.ScanOps):
        reduction.apply_impl = widened_reduction(reduction.apply_impl)


def _cast_fp8_with_torch() -> None:
    """The interpreter rounds some values the wrong way, and misreads E5M2's subnormals."""
    plain_convert = interpreter._convert_float
    dtypes = {
        "fp8e4nv": torch.float8_e4m3fn,
        "fp8e5": torch.float8_e5m2,
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "fp32": torch.float32,
    }

    def convert(data: np.ndarray, source: tl.dtype, target: tl.dtype, rounding: Any) -> np.ndarray:
        known = source.name in dtypes and target.name in dtypes
        if not (known and (source.is_fp8() or target.is_fp8())) or "RTZ" in str(rounding):
            return plain_convert(data, source, target, rounding)
        bits = np.array(data, ndmin=1, order="C").view(f"uint{source.primitive_bitwidth}")
        values = torch.from_numpy(bits).view(dtypes[source.name]).float()
        if target.is_fp8():  # a GPU stops at the largest finite value
            largest = torch.finfo(dtypes[target.name]).max
            values = values.clamp(-largest, largest)
        unsigned = getattr(torch, f"uint{target.primitive_bitwidth}")
        return values.to(dtypes[target.name]).view(unsigned).numpy()

    interpreter._convert_float = convert


def _allow_run_time_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _pass_floats_as_fp32() -> None:
    """It leaves them as Python's floats, which have no `.to`, and do not widen an fp16 block."""
    convert = interpreter._implicit_cvt

    def convert_floats_too(argument: Any) -> Any:
        if isinstance(argument, float):
            return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
        return convert(argument)

    interpreter._implicit_cvt = convert_floats_too


def _keep_scalar_conditions_boolean() -> None:
    """Broadcasting `a < b` gives it a's dtype, and Triton 3.9 then refuses it as part of a mask."""
    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, result_type: Any, scalar: TensorHandle) -> TensorHandle:
        if scalar.data.dtype == np.bool_:
            scalar = TensorHandle(scalar.data, tl.int1)
        return splat(builder, result_type, scalar)

    InterpreterBuilder.create_splat = create_splat


def _keep_quiet_about_filler_lanes() -> None:
    """Masked-off lanes often compute inf - inf. A GPU does not mind, but NumPy warns."""
    launch = interpreter.GridExecutor.__call__

    def quiet_launch(*args: Any, **kwargs: Any) -> None:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = quiet_launch
