"""Sentences that name the likely cause of a wrong element."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelbook.testing._unwritten import holds_filler


def explain(actual: Tensor, exact: Tensor, where: tuple[int, ...], inputs: Sequence[Any]) -> str:
    if holds_filler(actual[where]):
        count = int((holds_filler(actual) & ~holds_filler(exact)).sum())
        cause = "never written, or worked out from memory that was never written"
        if actual.is_floating_point():
            cause += ", or from 0 / 0 or inf - inf"
        elif actual.dtype == torch.bool:
            return ""  # half of all wrong answers are True
        share = f"{count:,} of its {actual.numel():,} elements are {actual[where].item()}"
        return f" {share}: perhaps {cause}."
    for number, x in enumerate(inputs):
        if _picks_equal_values(x, actual, exact):
            return (
                f" But as indices into argument {number}, both pick the same values: it has ties, "
                "which may be broken either way. Check the values that the indices pick, or use "
                "inputs with no ties. Random bf16 inputs have many."
            )
    return ""


def _picks_equal_values(x: Any, actual: Tensor, exact: Tensor) -> bool:
    """As `topk`, `sort` or `argmax` would give them, along any one dimension of `x`."""
    if not isinstance(x, Tensor) or actual.dtype not in (torch.int32, torch.int64):
        return False
    for dim in range(x.ndim):
        ours, theirs = (i.unsqueeze(dim) if i.ndim == x.ndim - 1 else i for i in (actual, exact))
        if _are_indices(ours, x, dim) and _are_indices(theirs, x, dim):
            values = x.detach().to(actual.device)
            if torch.equal(values.gather(dim, ours.long()), values.gather(dim, theirs.long())):
                return True
    return False


def _are_indices(indices: Tensor, x: Tensor, dim: int) -> bool:
    """In range, and with none picked twice, which no tie excuses."""
    if indices.ndim != x.ndim or any(
        indices.size(d) != x.size(d) for d in range(x.ndim) if d != dim
    ):
        return False
    in_range = ((indices >= 0) & (indices < x.size(dim))).all()
    return bool(in_range and indices.sort(dim).values.diff(dim=dim).all())
