"""The error rule, for one tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelbook.testing._explain import explain

# Kernels compute in fp32 whatever they store, and a GPU's exponential, division and square root
# are each allowed to miss by two fp32 steps.
_ARITHMETIC_ROUNDING = 4 * torch.finfo(torch.float32).eps
_SLICE = 2**25  # elements compared at a time, so that a large check needs little spare memory


@dataclass(frozen=True)
class _Size:
    largest: float
    rms: float


def _slices(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(t.detach().reshape(-1).split(_SLICE) for t in tensors), strict=True)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.cdouble) if values.is_complex() else values.double()


def _difference(got: Tensor, exact: Tensor) -> Tensor:
    difference = (_widened(got) - _widened(exact)).abs()
    if got.dtype == exact.dtype and _is_whole(got):  # fp64 cannot tell 2^60 from 2^60 + 1
        return difference.maximum(got != exact)
    return difference


def _is_whole(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


def _size(pieces: Iterator[Tensor], count: int) -> _Size:
    largest, squares = 0.0, 0.0
    for piece in pieces:
        if piece.numel():
            largest = max(largest, piece.max().item())
            squares += piece.square().sum().item()
    return _Size(largest, math.sqrt(squares / max(count, 1)))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


class Allowance:
    """How far one tensor may be from its exact value."""

    def __init__(self, exact: Tensor, plain: Tensor) -> None:
        if exact.shape != plain.shape:
            raise ValueError(f"exact has shape {exact.shape}, but plain has shape {plain.shape}")
        self.exact, self.dtype = exact.detach(), plain.dtype
        count = exact.numel()
        scale = _size((_finite(_widened(e).abs()) for (e,) in _slices(exact)), count)
        # Where torch itself overflows, it earns us no allowance.
        self.torch_error = _size((_finite(_difference(*s)) for s in _slices(plain, exact)), count)
        rounding = underflow = 0.0
        self._also_right = self.exact
        if _is_whole(plain) and self.torch_error.largest > 1:
            # That is more than rounding: torch picked another index. Either pick is right, but an
            # index is no better for being near one of them.
            self._also_right, self.torch_error = plain.detach(), _Size(0, 0)
        elif not _is_whole(plain):
            info = torch.finfo(plain.dtype)
            rounding = info.eps / 2 + _ARITHMETIC_ROUNDING
            underflow = info.smallest_normal * info.eps
        self.allowed = _Size(
            2 * self.torch_error.largest + rounding * scale.largest + underflow,
            2 * self.torch_error.rms + rounding * scale.rms + underflow,
        )

    def _errors(self, actual: Tensor) -> Iterator[Tensor]:
        for got, exact, other in _slices(actual, self.exact, self._also_right):
            if _is_whole(got):
                excused = got == other
            else:  # an overflow that the exact value would have too
                wide = _widened(got)
                excused = wide.isinf() & (wide == _widened(exact.to(self.dtype)))
            error = torch.where(excused, 0.0, _difference(got, exact))
            yield error.nan_to_num(math.inf, math.inf)

    def enforce(self, name: str, actual: Tensor, inputs: Sequence[Any] = ()) -> None:
        """`inputs` serve only to explain a failure."""
        if actual.shape != self.exact.shape:
            raise AssertionError(
                f"{name} has shape {tuple(actual.shape)}, expected {tuple(self.exact.shape)}"
            )
        if actual.dtype != self.dtype:
            raise AssertionError(f"{name} has dtype {actual.dtype}, expected {self.dtype}")
        error = _size(self._errors(actual), actual.numel())
        if error.largest > self.allowed.largest:
            where = self._worst_index(actual)
            raise AssertionError(
                f"{name}{list(where)} is {_shown(actual[where])}, expected "
                f"{_shown(self.exact[where])}. An error of {self.allowed.largest:.2g} is "
                f"allowed; torch's largest is {self.torch_error.largest:.2g}."
                + explain(actual, self.exact, where, inputs)
            )
        if error.rms > self.allowed.rms:
            raise AssertionError(
                f"{name} is slightly wrong throughout: its RMS error is {error.rms:.2g}. "
                f"{self.allowed.rms:.2g} is allowed; torch's is {self.torch_error.rms:.2g}."
            )

    def exceeded(self, actual: Tensor) -> Tensor:
        errors = torch.cat(list(self._errors(actual)))
        return (errors > self.allowed.largest).view(actual.shape)

    def _worst_index(self, actual: Tensor) -> tuple[int, ...]:
        worst = [error.max(0) for error in self._errors(actual)]
        piece = max(range(len(worst)), key=lambda i: worst[i].values.item())
        flat = worst[piece].indices.cpu() + piece * _SLICE
        return tuple(int(i) for i in torch.unravel_index(flat, actual.shape))


def _shown(element: Tensor) -> str:
    return str(element.item()) if _is_whole(element) else f"{element.item():.7g}"
