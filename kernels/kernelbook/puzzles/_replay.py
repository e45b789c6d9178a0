"""Shows that an answer's kernels, and not its launcher, work out the result.

Python has too many ways to reach a tensor's memory for the grader to forbid each. So it does what
a CUDA graph does. It calls the launcher while the inputs hold zeros, and only notes the launches
and fills. Then it puts the values back, and runs what it noted. What went through Python is lost.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from kernelbook.inspection import trace
from kernelbook.puzzles._deadline import deadline
from kernelbook.puzzles._torch_guard import FillsPutOff
from kernelbook.puzzles._trials import Trial, without_repeats


@contextlib.contextmanager
def _zeroed(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(view, view.clone()) for view in map(without_repeats, tensors)]
    try:
        for view, _ in saved:
            view.zero_()
        yield
    finally:
        for view, values in saved:
            view.copy_(values)


@contextlib.contextmanager
def _launches_put_off(steps: list[Callable[[], Any]]) -> Iterator[None]:
    run = InterpretedFunction.run

    def put_off(kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> None:
        if callable(grid):  # ask it now, as it may read a variable that the launcher will change
            parameters = inspect.signature(kernel.fn).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            grid = grid(defaults | dict(zip(parameters, args, strict=False)) | kwargs)
        steps.append(functools.partial(run, kernel, *args, grid=grid, **kwargs))

    InterpretedFunction.run = put_off
    try:
        yield
    finally:
        InterpretedFunction.run = run


def replayed(answer: Callable[..., Any], trial: Trial, timeout: float | None) -> tuple[Tensor, ...]:
    """The outputs that the answer's launches and fills make by themselves."""
    outputs = trial.poisoned_outputs()
    steps: list[Callable[[], Any]] = []

    def record_and_replay() -> None:
        with (
            _zeroed(trial.tensors.values()),
            _launches_put_off(steps),
            FillsPutOff(steps),
            deadline(timeout),
        ):
            answer(*trial.inputs, *outputs)
        with deadline(timeout):
            for step in steps:
                step()

    trace(record_and_replay)
    return outputs
