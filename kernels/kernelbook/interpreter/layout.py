"""Where a tensor's elements lie, and which one an offset points at."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class TracedTensor:
    """Two are equal when they are the same view of the same memory, whatever their names."""

    name: str = field(compare=False)
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    address: int = field(repr=False)  # of the first element
    storage: int = field(repr=False)  # the address of the allocation that it is a view of

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "TracedTensor":
        storage = tensor.untyped_storage().data_ptr()
        address = storage + int(tensor.storage_offset()) * tensor.itemsize
        return cls(name, tuple(tensor.shape), tensor.stride(), tensor.dtype, address, storage)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @cached_property
    def _axes(self) -> list[int]:
        """Those that move through memory, from the longest step to the shortest."""
        moving = [d for d, size in enumerate(self.shape) if size > 1 and self.strides[d]]
        return sorted(moving, key=lambda d: -self.strides[d])

    @cached_property
    def n_distinct(self) -> int:
        """Its elements, counting an expanded one once."""
        return 0 if 0 in self.shape else math.prod(self.shape[d] for d in self._axes)

    def offsets(self) -> np.ndarray:
        """How far each element is from the first, in the tensor's shape."""
        total = np.zeros((1,) * len(self.shape), np.int64)
        for axis in self._axes:
            steps = np.arange(self.shape[axis]) * self.strides[axis]
            total = total + steps.reshape([-1 if d == axis else 1 for d in range(total.ndim)])
        return np.broadcast_to(total, self.shape)

    @cached_property
    def _span(self) -> int | None:
        """The elements from its first to its last, or None if its rows overlap or interleave."""
        span = 1
        for axis in reversed(self._axes):
            if self.strides[axis] < span:
                return None
            span += (self.shape[axis] - 1) * self.strides[axis]
        return span

    @cached_property
    def is_dense(self) -> bool:
        """Whether its elements leave no gaps, in whatever order they lie."""
        return self.n_distinct in (0, self._span)

    @cached_property
    def _sorted_offsets(self) -> np.ndarray:
        once = tuple(slice(None) if d in self._axes else 0 for d in range(len(self.shape)))
        return np.sort(self.offsets()[once], axis=None)

    def holds(self, offsets: np.ndarray) -> np.ndarray:
        """Whether each offset is an element's, and is not outside the tensor or in a gap."""
        if self.is_dense:
            return (offsets >= 0) & (offsets < self.n_distinct)
        if self._span is None:
            known = self._sorted_offsets
            return known[np.minimum(np.searchsorted(known, offsets), len(known) - 1)] == offsets
        held = offsets >= 0
        for axis in self._axes:
            index = offsets // self.strides[axis]
            held &= index < self.shape[axis]
            offsets = offsets - index * self.strides[axis]
        return held & (offsets == 0)

    def covers(self, byte_offsets: np.ndarray, n_bytes: int) -> np.ndarray:
        """Whether it holds all of the `n_bytes` that start at each offset."""
        held = self.holds(byte_offsets // self.itemsize)
        for byte in range(self.itemsize, n_bytes, self.itemsize):
            held &= self.holds((byte_offsets + byte) // self.itemsize)
        return held

    def indices(self, offsets: np.ndarray) -> np.ndarray:
        """The index of each offset, along a new last axis.

        An offset that is no element's gets the index of the place at or before it, which may be
        outside the shape.
        """
        indices = np.zeros((*offsets.shape, len(self.shape)), np.int64)
        remainder = offsets
        for axis in self._axes or range(len(self.shape))[-1:]:
            indices[..., axis], remainder = np.divmod(remainder, self.strides[axis] or 1)
        # Division finds the wrong index where rows interleave, as they do in `x.unfold`.
        lost = self.holds(offsets) & ((remainder != 0) | (indices >= self.shape).any(-1))
        if lost.any():
            known, first = np.unique(self.offsets(), return_index=True)
            flat = first[np.searchsorted(known, offsets[lost])]
            indices[lost] = np.stack(np.unravel_index(flat, self.shape), -1)
        return indices
