"""Imports the Hopper kernels when they are first launched, and gives them up if that fails.

Gluon is experimental, and its names change between Triton's releases. Python looks some of them
up at import, and the compiler the rest at a kernel's first launch.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton

_given_up = False


def are_usable() -> bool:
    """True until the kernels have failed to import or to compile."""
    return not _given_up


def _or_give_up(launch: Callable[..., None]) -> Callable[..., bool]:
    """Makes `launch` return whether it ran. If not, the portable kernels must fill the outputs."""

    @functools.wraps(launch)
    def attempt(*arguments: Any) -> bool:
        global _given_up
        try:
            launch(*arguments)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise  # these say nothing about Gluon
        except Exception as error:
            _given_up = True
            warnings.warn(
                f"kernelbook's Hopper kernels do not load under Triton {triton.__version__}, so "
                f"attention uses the portable ones. {_first_cause(error)!r}",
                RuntimeWarning,
                stacklevel=2,
            )
            return False
        return True

    return attempt


def _first_cause(error: BaseException) -> BaseException:
    """The compiler raises one error for each call on the way to the fault."""
    return _first_cause(error.__cause__) if error.__cause__ else error


@_or_give_up
def try_forward(*arguments: Any) -> None:
    from kernelbook.ops.attention.hopper._forward import launch_forward

    launch_forward(*arguments)


@_or_give_up
def try_backward(*arguments: Any) -> None:
    from kernelbook.ops.attention.hopper._backward import launch_backward

    launch_backward(*arguments)
