"""The ways in which a traced kernel can be stopped."""

import traceback
from collections.abc import Iterator
from types import FrameType

from kernelbook.interpreter.errors import KernelError, program_name
from kernelbook.interpreter.sources import sources_of


class TraceTooLargeError(ValueError):
    """More than the tracer can record in a few seconds."""


def _frames(chain: list[BaseException]) -> Iterator[tuple[FrameType, int]]:
    for error in reversed(chain):
        yield from reversed(list(traceback.walk_tb(error.__traceback__)))


def failure_in(program: tuple[int, ...], chain: list[BaseException]) -> KernelError:
    """The first of the chain is left out, since it was raised outside the kernel."""
    reason = f"{program_name(program).capitalize()} raised {type(chain[-1]).__name__}: {chain[-1]}"
    return KernelError(reason, program, sources_of(_frames(chain[1:])))
