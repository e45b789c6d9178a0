"""Corrections to operations that work lane by lane."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kernelbook.interpreter._floats import is_bf16, round_to_bf16, round_to_odd, widen


def keep_scalar_conditions_boolean() -> None:
    """Broadcasting `a < b` gives it a's dtype, and then it cannot be part of a mask."""
    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, result_type: Any, scalar: TensorHandle) -> TensorHandle:
        if scalar.data.dtype == np.bool_:
            scalar = TensorHandle(scalar.data, tl.int1)
        return splat(builder, result_type, scalar)

    InterpreterBuilder.create_splat = create_splat


def wrap_sums_of_booleans() -> None:
    """A boolean is a one-bit integer, so True + True is False. NumPy says True."""

    def wrapping(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
        def call(builder: Any, left: TensorHandle, right: TensorHandle) -> TensorHandle:
            if left.data.dtype == np.bool_:
                return builder.create_xor(left, right)
            return method(builder, left, right)

        return call

    InterpreterBuilder.create_add = wrapping(InterpreterBuilder.create_add)
    InterpreterBuilder.create_sub = wrapping(InterpreterBuilder.create_sub)


def invert_unsigned_integers() -> None:
    """`~x` asks NumPy for an unsigned -1."""

    def get_all_ones_value(builder: Any, dtype: tl.dtype) -> TensorHandle:
        return TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)

    InterpreterBuilder.get_all_ones_value = get_all_ones_value


def multiply_high_as_unsigned() -> None:
    """`tl.umulhi` extends the sign of a negative operand."""
    umulhi = InterpreterBuilder.create_umulhi

    def create_umulhi(builder: Any, *operands: TensorHandle) -> TensorHandle:
        dtype = operands[0].data.dtype
        bits = (TensorHandle(x.data.view(f"u{dtype.itemsize}"), x.dtype) for x in operands)
        result = umulhi(builder, *bits)
        return TensorHandle(result.data.view(dtype), result.dtype)

    InterpreterBuilder.create_umulhi = create_umulhi


def select_by_bits() -> None:
    """A float's `tl.atomic_min` picks between an int64 and a uint64, which NumPy makes a float."""
    select = InterpreterBuilder.create_select

    def create_select(builder: Any, condition: Any, left: Any, right: Any) -> TensorHandle:
        if left.data.dtype == np.int64 and right.data.dtype == np.uint64:
            left = TensorHandle(left.data.view(np.uint64), right.dtype)
        return select(builder, condition, left, right)

    InterpreterBuilder.create_select = create_select


def _fma_of_doubles(x: float, y: float, z: float) -> float:
    if not np.isfinite([x, y, z]).all():
        return z if np.isfinite([x, y]).all() else x * y + z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact) if exact else x * y + z  # which gives a zero its sign
    except OverflowError:
        return np.inf if exact > 0 else -np.inf


def round_fma_once() -> None:
    """It rounds the product, and then the sum."""

    def create_fma(builder: Any, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        a, b, c = (widen(operand).data.astype(np.float64) for operand in (x, y, z))
        if z.data.dtype == np.float64:
            return TensorHandle(np.vectorize(_fma_of_doubles, "d")(a, b, c), z.dtype.scalar)
        product = a * b  # exact, in twice the bits
        total = product + c
        from_c = total - product
        total = round_to_odd(total, (product - (total - from_c)) + (c - from_c))
        if is_bf16(z):
            return round_to_bf16(total)
        return TensorHandle(total.astype(z.data.dtype), z.dtype.scalar)

    InterpreterBuilder.create_fma = create_fma


def order_nan_and_zeros() -> None:
    """A minimum, a maximum or a clamp passes over NaN unless told not to, and -0 is below 0."""

    def extreme(pick: np.ufunc, join_signs: np.ufunc) -> Callable[..., TensorHandle]:
        def op(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            bits = f"u{a.itemsize}"
            tied = join_signs(a.view(bits), b.view(bits)).view(a.dtype)
            return np.where(a == b, tied, pick(a, b))

        return lambda builder, left, right: builder.binary_op(left, right, op)

    def create_clampf(builder: Any, x: Any, low: Any, high: Any, nan: Any) -> TensorHandle:
        if nan == ir.PROPAGATE_NAN.NONE:
            return builder.create_minnumf(builder.create_maxnumf(x, low), high)
        return builder.create_minimumf(builder.create_maximumf(x, low), high)

    InterpreterBuilder.create_minnumf = extreme(np.fmin, np.bitwise_or)
    InterpreterBuilder.create_maxnumf = extreme(np.fmax, np.bitwise_and)
    InterpreterBuilder.create_minimumf = extreme(np.minimum, np.bitwise_or)
    InterpreterBuilder.create_maximumf = extreme(np.maximum, np.bitwise_and)
    InterpreterBuilder.create_clampf = create_clampf
