"""The errors that stop an interpreted kernel, and name its program and line."""

from typing import Any

import numpy as np

from kernelbook.interpreter.layout import TracedTensor
from kernelbook.interpreter.sources import Source

_VERBS = {"load": "loaded from", "store": "stored to", "atomic": "atomically updated"}


class KernelError(RuntimeError):
    """A kernel failed in this `program`, at these `sources`, from the innermost call outwards."""

    def __init__(
        self, reason: str, program: tuple[int, ...] = (), sources: tuple[Source, ...] = ()
    ) -> None:
        super().__init__(reason)
        self.program, self.sources = program, sources

    def __str__(self) -> str:
        return "\n".join([self.args[0], *map(str, reversed(self.sources))])


class OutOfBoundsError(KernelError, IndexError):
    """A lane that is on points at no element of its tensor. The access did not happen.

    Unless the address is nowhere near any tensor, `strays` marks such lanes, `lane`, `offset` and
    `index` describe the first, and under `trace` there is an `access`.
    """

    access: Any = None
    strays: np.ndarray
    lane: tuple[int, ...]
    offset: int
    index: tuple[int, ...]


def program_name(program: tuple[int, ...]) -> str:
    return f"program {program[0] if len(program) == 1 else program}"


def _who(program: tuple[int, ...], kind: str) -> str:
    return f"{program_name(program).capitalize()} {_VERBS[kind]}"


def out_of_bounds(
    kind: str,
    program: tuple[int, ...],
    sources: tuple[Source, ...],
    tensor: TracedTensor,
    byte_offsets: np.ndarray,
    itemsize: int,
    strays: np.ndarray,
) -> OutOfBoundsError:
    lane = tuple(np.argwhere(strays)[0].tolist())
    offset = int(byte_offsets[lane]) // tensor.itemsize
    index = tensor.indices(np.array([offset]))[0]
    if tensor.holds(np.array([offset]))[0]:
        place = f"{tensor.name}{index.tolist()}, in a piece of {itemsize} bytes that overruns"
    elif ((index >= 0) & (index < tensor.shape)).all() and tensor.shape:
        place = f"the gap after {tensor.name}{index.tolist()}, which is no part of"
    else:
        place = f"{tensor.name}{index.tolist()}, which is outside"
    error = OutOfBoundsError(
        f"{_who(program, kind)} {place} a tensor of shape {tensor.shape} and "
        f"strides {tensor.strides}. That is offset {offset:,}, in lane {list(lane)}. "
        f"Lanes out of bounds: {strays.sum():,} of {strays.size:,}.",
        program,
        sources,
    )
    error.strays, error.lane = strays, lane
    error.offset, error.index = offset, tuple(index.tolist())
    return error


def wild_address(
    kind: str, program: tuple[int, ...], sources: tuple[Source, ...], advice: str
) -> OutOfBoundsError:
    place = "an address that is nowhere near any of the kernel's tensors"
    return OutOfBoundsError(f"{_who(program, kind)} {place}. {advice}", program, sources)


def causes(error: BaseException) -> list[BaseException]:
    """The interpreter wraps an error once for each call that it passes on its way out."""
    chain = [error]
    while type(chain[-1]).__name__ == "InterpreterError" and chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    return chain
