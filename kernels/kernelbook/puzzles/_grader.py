"""Tries an answer: in the tracer, then in the compiler, and then on a GPU if there is one.

The tracer goes first because it is the only one of the three that a wrong answer cannot crash.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelbook.inspection import Trace, trace
from kernelbook.inspection.targets import ARCHITECTURES, architecture_of
from kernelbook.interpreter.hooks import undefined_lanes_poisoned
from kernelbook.puzzles import _diagnosis, _on_gpu
from kernelbook.puzzles._compiler import compile_in_time
from kernelbook.puzzles._crashes import as_failures
from kernelbook.puzzles._deadline import TimeIsUp, deadline
from kernelbook.puzzles._grade import Failure, Grade
from kernelbook.puzzles._puzzle import Puzzle
from kernelbook.puzzles._replay import replayed
from kernelbook.puzzles._torch_guard import TorchGuard
from kernelbook.puzzles._trials import Trial, make_trial, trials
from kernelbook.runtime import current_gpu
from kernelbook.testing import check_call

TIMEOUT = 10.0

# Elsewhere, a size of 1 or a wide stride could break a budget through no fault of the answer's.
_TRIALS_WITH_RULES = ("round", "ragged")
# Triton builds an integer argument into the kernel when it is 1, and that can break it.
_TRIALS_TO_COMPILE = ("ragged", "single")
_NO_FILLER = (
    "A masked load has no other=, and its filler is used. That is undefined, so the grader makes "
    "it NaN. With other=0.0, this trial would pass."
)
_ZERO_FILLER = (
    "A masked load has no other=, and its filler is used. That is undefined: NaN does no harm "
    "here, but zero does. Give it a filler that cannot change the result."
)
_NOT_THE_KERNELS = (
    "The launcher reads or writes a tensor's values itself, perhaps through .numpy(), .tolist() or "
    ".data. It may use sizes and strides, allocate, fill with a constant and take views. The rest "
    "of the work is the kernel's."
)
_UNWRITTEN_SCRATCH = (
    "A kernel reads elements of a new tensor that nothing has written. Store to all of them first, "
    "mask them off, or fill the tensor in the launcher."
)


@contextlib.contextmanager
def _step(result: Grade, name: object) -> Iterator[None]:
    result.failed_step = str(name)
    yield
    result.passed_steps.append(result.failed_step)
    result.failed_step = ""


def _limited(answer: Callable[..., Any], timeout: float | None) -> Callable[..., None]:
    @functools.wraps(answer)  # the tracer names tensors after its arguments
    def limited(*arguments: Any) -> None:
        with deadline(timeout):
            answer(*arguments)

    return limited


def _interpret(
    result: Grade, answer: Callable[..., Any], trial: Trial, timeout: float | None
) -> Trace:
    limited = _limited(answer, timeout)
    before, outputs = _diagnosis.snapshot(trial), trial.poisoned_outputs()
    with as_failures(trial), undefined_lanes_poisoned(), TorchGuard() as guard:
        result.trace = traced = trace(limited, *trial.inputs, *outputs)
    _diagnosis.check_launched(traced)
    _diagnosis.check_inputs(trial, before, traced)
    _diagnosis.check_races(traced)
    _diagnosis.check_written(trial, outputs, traced, guard.filled)
    try:
        _diagnosis.check_values(trial, outputs, traced, guard.filled)
    except Failure as failure:
        if _passes_with_zeros_for_filler(limited, trial):
            failure.cause = _NO_FILLER
        raise
    return traced


def _passes_with_zeros_for_filler(answer: Callable[..., Any], trial: Trial) -> bool:
    outputs = trial.poisoned_outputs()
    try:
        with as_failures(), TorchGuard():
            trace(answer, *trial.inputs, *outputs)
        trial.expectation.check(outputs)
    except (AssertionError, Failure):
        return False
    return True


def _replay(answer: Callable[..., Any], trial: Trial, timeout: float | None) -> None:
    def first_fault(function: Callable[[], Any]) -> str | None:
        try:
            with as_failures(trial):
                try:
                    check_call(trial.expectation.check, function)
                except AssertionError as error:
                    return str(error)
        except Failure as failure:
            return failure.problem
        return None

    def directly() -> tuple[torch.Tensor, ...]:
        outputs = trial.poisoned_outputs()
        trace(_limited(answer, timeout), *trial.inputs, *outputs)
        return outputs

    if not (problem := first_fault(lambda: replayed(answer, trial, timeout))):
        return
    # Three things differ from the run that passed, so take them back one at a time.
    if not (direct_problem := first_fault(directly)):
        raise Failure(
            f"Its launches were recorded, and then run with no launcher. {problem}",
            _NOT_THE_KERNELS,
        )
    with undefined_lanes_poisoned():
        raise Failure(direct_problem, _UNWRITTEN_SCRATCH if first_fault(directly) else _ZERO_FILLER)


def _target() -> int:
    gpu = current_gpu()
    return architecture_of(gpu) if gpu and architecture_of(gpu) in ARCHITECTURES else 90


def _compile(answer: Callable[..., Any], trial: Trial, timeout: float | None) -> None:
    outputs = trial.poisoned_outputs()
    with as_failures(trial):
        kernels = compile_in_time(lambda: answer(*trial.inputs, *outputs), _target(), timeout)
    for kernel in kernels:
        if not kernel.fits_shared_memory:
            raise Failure(
                f"{kernel.name} needs {kernel.shared_memory_bytes:,} bytes of shared memory, which "
                "is more than the GPU has.",
                "The tiles are too large, or num_stages is too high.",
            )


def _run_on_gpu(
    result: Grade, answer: Callable[..., Any], passed: list[Trial], gpu: str, timeout: float | None
) -> None:
    with _step(result, f"the same inputs on {gpu}"), as_failures():
        for trial in passed:
            if _on_gpu.has_room_for(trial):
                _on_gpu.run_for_real(answer, _on_gpu.moved(trial), timeout)
    large = make_trial(passed[0].puzzle, "timed", seed=0)
    try:
        with _step(result, large), as_failures():
            large = _on_gpu.moved(large)
            _compile(answer, large, timeout)  # a real launch could not be stopped as it compiled
            _on_gpu.run_for_real(answer, large, timeout)
            with contextlib.suppress(TimeIsUp):  # time does not count towards passing
                result.ms, result.solution_ms = _on_gpu.time_against_solution(
                    answer, large, timeout
                )
    except torch.OutOfMemoryError:
        result.failed_step = ""
        result.passed_steps.append("(not timed: the GPU has too little memory free)")


def _run_steps(
    result: Grade, puzzle: Puzzle, answer: Callable[..., Any], seed: int, timeout: float | None
) -> None:
    traces: list[tuple[Trial, Trace]] = []
    for trial in trials(puzzle, seed):
        with _step(result, trial):
            traces.append((trial, _interpret(result, answer, trial, timeout)))
    for rule in puzzle.rules:
        with _step(result, rule.text):
            for trial, traced in traces:
                applies = rule.in_every_trial or trial.kind in _TRIALS_WITH_RULES
                if applies and (breach := rule.breach(traced, trial.inputs)):
                    result.trace = traced
                    raise Failure(breach, rule.cause)
    with _step(result, f"compiling for sm_{_target()}"):
        for trial, _ in traces:
            if trial.kind in _TRIALS_TO_COMPILE:
                _compile(answer, trial, timeout)
    with _step(result, "the kernels alone, with other rubbish in new memory"):
        for trial, _ in traces:
            _replay(answer, trial, timeout)
    if gpu := current_gpu():
        _run_on_gpu(result, answer, [trial for trial, _ in traces], gpu.name, timeout)


def grade_answer(
    puzzle: Puzzle, answer: Callable[..., Any], seed: int, timeout: float | None
) -> Grade:
    if mismatch := puzzle.mismatch(answer):
        raise TypeError(f"answer {mismatch}")
    result = Grade(puzzle.name, seed)
    try:
        _run_steps(result, puzzle, answer, seed, timeout)
    except Failure as failure:
        result.problem, result.cause = failure.problem, failure.cause
    return result
