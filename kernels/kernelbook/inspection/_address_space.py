"""Works out which tensor a pointer belongs to.

Real tensors lie side by side, so an address alone cannot show that a kernel has run off the end of
one into the next. The kernel is therefore given made-up addresses, with terabytes of nothing
around each tensor. Every pointer then says which tensor it was worked out from.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelbook.interpreter.layout import TracedTensor

_FIRST_WINDOW, _WINDOW_BITS = 2**62, 44  # no real address is so high


class Claim(NamedTuple):
    lanes: np.ndarray
    tensor: TracedTensor
    seen_at: int  # where the kernel believes the tensor to be
    really_at: int


class AddressSpace:
    def __init__(self) -> None:
        self._numbers: dict[TracedTensor, int] = {}
        self._mapped: dict[int, tuple[TracedTensor, int, int]] = {}
        self._revealed: dict[TracedTensor, None] = {}

    def place(self, tensor: TracedTensor, on_host: int) -> int:
        """The same made-up address in every launch, and as well aligned as the real one."""
        number = self._numbers.setdefault(tensor, len(self._numbers))
        middle = _FIRST_WINDOW + (number << _WINDOW_BITS) + 2**_WINDOW_BITS // 2
        self._mapped[number] = tensor, middle + tensor.address % 256, on_host
        return self._mapped[number][1]

    def forget_copies(self) -> None:
        """A GPU tensor's copy on the host lasts for only one launch."""
        self._mapped = {n: m for n, m in self._mapped.items() if m[0].address == m[2]}

    def reveal(self, tensor: TracedTensor) -> None:
        """Its real address has been taken, so a kernel may find that in a table."""
        self._revealed[tensor] = None

    def claims(self, addresses: np.ndarray, mask: np.ndarray) -> Iterator[Claim]:
        windows = (addresses - _FIRST_WINDOW) >> _WINDOW_BITS
        low, high = int(windows.min()), int(windows.max())
        for number in range(max(low, 0), min(high + 1, len(self._numbers))):
            if number in self._mapped:
                yield Claim(windows == number, *self._mapped[number])
        if low < 0:
            yield from self._claims_by_real_address(addresses, mask & (windows < 0))

    def _claims_by_real_address(self, addresses: np.ndarray, left: np.ndarray) -> list[Claim]:
        claims = []
        for tensor in sorted(self._revealed, key=lambda tensor: -tensor.n_distinct):
            held = left & tensor.holds((addresses - tensor.address) // tensor.itemsize)
            if held.any():
                claims.append(Claim(held, tensor, tensor.address, tensor.address))
                left = left & ~held
        if claims:  # the lanes that are in no tensor have most likely run off that one
            claims[-1] = claims[-1]._replace(lanes=claims[-1].lanes | left)
        return claims
