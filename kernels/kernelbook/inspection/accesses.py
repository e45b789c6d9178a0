"""What a trace is made of: launches, and the accesses of their programs."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kernelbook.interpreter.layout import TracedTensor
from kernelbook.interpreter.sources import Source

SECTOR_BYTES = 32


def sorted_distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hashing is many times slower on addresses that are nearly in order."""
    values = np.sort(values, axis=None, kind="stable")
    return values[np.diff(values, prepend=values[:1] - 1) != 0]


@dataclass(frozen=True, eq=False)
class Access:
    """One `tl.load`, `tl.store` or atomic operation, as one program carried it out."""

    kind: str  # "load", "store" or "atomic"
    tensor: TracedTensor
    program: tuple[int, ...]
    sources: tuple[Source, ...]  # from the innermost call outwards
    itemsize: int  # bytes in each element, which differ from the tensor's after a pointer's cast
    # Like `mask`, it has the shape of the block.
    byte_offsets: np.ndarray = field(repr=False)
    mask: np.ndarray = field(repr=False)
    stored: np.ndarray | None = field(repr=False)  # the values that the lanes that are on wrote

    @property
    def offsets(self) -> np.ndarray:
        """How far each lane points from the tensor's first element, masked lanes included."""
        return self.byte_offsets // self.tensor.itemsize

    @property
    def indices(self) -> np.ndarray:
        """The index in the tensor of each lane that is on: [lanes, dimensions]."""
        return self.tensor.indices(self.offsets[self.mask])

    def addresses(self, unit: int) -> np.ndarray:
        """The address of each piece of `unit` bytes that it touches, lane by lane."""
        starts = self.tensor.address + self.byte_offsets[self.mask]
        return (starts[:, None] + np.arange(0, self.itemsize, unit)).ravel()

    @cached_property
    def _counts(self) -> tuple[int, int]:
        starts = sorted_distinct(self.addresses(self.itemsize))
        return len(starts) * self.itemsize, len(sorted_distinct(starts // SECTOR_BYTES))

    @property
    def n_bytes(self) -> int:
        """Lanes that share an address count once, since a GPU merges them."""
        return self._counts[0]

    @property
    def sectors(self) -> int:
        return self._counts[1]


@dataclass(eq=False)
class Launch:
    """One traced launch, with the accesses of all its programs."""

    kernel: str
    grid: tuple[int, ...]  # with no trailing axes of size 1, as are its programs' ids
    accesses: list[Access] = field(default_factory=list, repr=False)
    # For a write, the atomics whose results went into its addresses, its values or its mask.
    depends_on: dict[Access, frozenset[Access]] = field(default_factory=dict, repr=False)


def common_unit(accesses: list[Access]) -> int:
    """A number of bytes that divides every element and every lane of these."""
    return min(min(access.itemsize, access.tensor.itemsize) for access in accesses)


def by_storage(accesses: list[Access]) -> dict[int, list[Access]]:
    """Different views can hold the same element, so findings are made by address."""
    groups: dict[int, list[Access]] = {}
    for access in accesses:
        groups.setdefault(access.tensor.storage, []).append(access)
    return groups


def first_touches(accesses: list[Access], unit: int) -> np.ndarray:
    """For each address that these touch, the kind of the access that came first."""
    pieces = [access.addresses(unit) for access in accesses]
    _, firsts = np.unique(np.concatenate(pieces), return_index=True)
    owners = np.searchsorted(np.cumsum(list(map(len, pieces))), firsts, side="right")
    return np.array([access.kind for access in accesses])[owners]
