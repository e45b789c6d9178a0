"""Explains the errors that stop an answer before it has finished."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from triton.errors import TritonError

from kernelbook.inspection import CompileError, KernelError, OutOfBoundsError, TraceTooLargeError
from kernelbook.interpreter.sources import sources_of
from kernelbook.puzzles._deadline import TimeIsUp
from kernelbook.puzzles._grade import Failure
from kernelbook.puzzles._slips import SIZE_OF_ONE, slip_behind
from kernelbook.puzzles._torch_guard import TorchOpRefused
from kernelbook.puzzles._trials import Trial

_ENDLESS = "An endless loop. Does the variable in its condition change on every turn?"
_LENIENT = "The interpreter runs a kernel as Python, and accepts more than the compiler does."
_WHY_IT_WAS_STOPPED = {
    "": ("It was stopped", _ENDLESS),
    "compiler": (
        "The compiler was stopped",
        "A block is far too large, or a tl.static_range too long. The compiler writes out each "
        "thread's share of a block, so keep blocks to some thousands of elements, and use more "
        "programs or a loop. If the machine is only slow, raise the timeout.",
    ),
    "GPU": (
        "The GPU was still busy",
        "A loop that ends in the interpreter does not end here. Does one program wait for another? "
        "Only restarting Python will stop the kernel.",
    ),
}
# Any library can be running when the time is up, since some hook themselves into Python.
_LIBRARIES = (
    str(Path(contextlib.__file__).parent),
    *(folder for folder in sys.path if folder and any(Path(folder).glob("*.dist-info"))),
    str(Path(__file__).parent / "_"),
)


def _with_line(problem: str, error: BaseException) -> str:
    """Adds the innermost line of the reader's own code."""
    sources = sources_of(traceback.walk_tb(error.__traceback__))
    own = [source for source in sources if not source.file.startswith(_LIBRARIES)]
    return f"{problem}\n{own[-1]}" if own else problem


def _why_out_of_bounds(error: OutOfBoundsError, trial: Trial | None) -> str:
    if (access := error.access) is None:
        return "The offsets are rubbish. Were they loaded from a tensor that nothing had written?"
    if trial and trial.kind in ("sliced", "transposed") and access.kind != "load":
        return "Only the inputs are strided. The outputs are contiguous, so use their own sizes."
    if trial and trial.kind in ("sliced", "transposed", "trap"):
        return trial.cause
    if error.offset < 0:
        return "An offset is negative. The mask has to guard the start of the tensor too."
    if error.strays[access.mask].all():
        return (
            "Every lane is out, so the whole block is in the wrong place. Check the offsets, and "
            "the bounds of the grid or the loop. An index that was loaded may be a filler."
        )
    if access.mask.all():
        return f"The block hangs over the edge, and no lane of this {access.kind} is masked off."
    return (
        "The mask lets too much through. Test each index against its own size, with < and not <=."
    )


def _why_torch_is_refused(op: str) -> str:
    if op == "clone":
        return (
            "A copy is often a fair repair in real code, but it costs a trip through memory, and "
            "the puzzles forbid it. Pass the strides instead, or for scratch, use empty_like."
        )
    if op == "_to_copy":
        return "Converting a whole tensor is a trip through memory. Use .to(...) in the kernel."
    if op == "_local_scalar_dense":
        return "Reading a tensor in Python would wait for the GPU. Load the value in the kernel."
    return "A launcher may allocate, fill and take views. The rest of the work is the kernel's."


@contextlib.contextmanager
def as_failures(trial: Trial | None = None) -> Iterator[None]:
    """Within this, whatever stops the reader's code is raised as a Failure."""
    try:
        yield
    except (Failure, torch.OutOfMemoryError):
        raise
    except TimeIsUp as error:
        problem, cause = _WHY_IT_WAS_STOPPED[error.waiting_for]
        raise Failure(_with_line(f"{problem} after {error.seconds:g} s.", error), cause) from None
    except TraceTooLargeError as error:
        raise Failure(str(error), f"{_ENDLESS} Or else the blocks are very small.") from None
    except OutOfBoundsError as error:
        raise Failure(str(error), _why_out_of_bounds(error, trial)) from None
    except KernelError as error:
        raise Failure(str(error), slip_behind(str(error)) or "A mistake in that line.") from None
    except CompileError as error:
        guess = SIZE_OF_ONE if trial and trial.kind == "single" else _LENIENT
        raise Failure(str(error), slip_behind(str(error)) or guess) from None
    except TritonError as error:  # only a real launch gets this far
        raise Failure(
            str(error), "It does not compile or fit at this size. Does a block grow with the input?"
        ) from None
    except TorchOpRefused as error:
        problem = _with_line(f"The launcher calls torch's {error}.", error)
        raise Failure(problem, _why_torch_is_refused(str(error))) from None
    except (Exception, SystemExit) as error:
        problem = _with_line(f"It raised {type(error).__name__}: {error}", error)
        if "CUDA" in str(error) and "illegal" in str(error):
            cause = "A stray access on the GPU, which cannot be used again until Python restarts."
        else:
            cause = slip_behind(problem) or "A mistake in the Python outside the kernel."
        raise Failure(problem, cause) from None
