"""Corrections to operations that work across lanes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle


def reduce_bf16_in_fp32() -> None:
    """It would add up, or compare, the bits as integers."""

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


def pass_over_nan_in_reductions() -> None:
    """`tl.argmax` of a row of NaN raises an error or gives 0, where a GPU gives the last index."""

    def min_max(reduction: Any, x: tl.tensor, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        pairwise = np.fmax if val_reduce_op in (np.max, np.nanmax) else np.fmin
        data, axis, keep = x.handle.data, reduction.axis, reduction.keep_dims
        best = reduction.to_tensor(pairwise.reduce(data, axis, keepdims=keep), x.dtype)
        if idx_reduce_op is None:
            return best
        is_best = data == pairwise.reduce(data, axis, keepdims=True)
        last = (data.size if axis is None else data.shape[axis]) - 1
        first = is_best.argmax(axis, keepdims=keep)
        index = np.where(is_best.any(axis, keepdims=keep), first, last)
        return best, reduction.to_tensor(index, tl.int32)

    ReduceOps.min_max = min_max


def count_only_what_is_in_range() -> None:
    """`tl.histogram` counts a value that equals the number of bins in the last bin."""

    def create_histogram(builder: Any, x: TensorHandle, n_bins: int, mask: Any) -> TensorHandle:
        counted = (x.data >= 0) & (x.data < n_bins) & (True if mask is None else mask.data)
        counts = np.bincount(x.data[counted].astype(np.int64), minlength=n_bins)
        return TensorHandle(counts.astype(np.int32), tl.int32)

    InterpreterBuilder.create_histogram = create_histogram
