"""The inputs that an answer is tried on, from the easiest to the hardest.

The order is what lets the grader name a cause. Each trial adds one difficulty to those that the
answer has already passed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kernelbook.puzzles._draw import Draw
from kernelbook.puzzles._puzzle import Puzzle, Size
from kernelbook.testing import Expectation

_STRIDES = "Contiguous inputs pass, so look at the strides."
_TRIALS = {
    "round": ("round sizes", ""),
    "ragged": (
        "ragged sizes",
        "Round sizes pass, so look at the edges. Does each mask guard the right size? Is the "
        "filler (other=) harmless in every sum or maximum? Is a block's size used for a tensor's?",
    ),
    "single": ("sizes of 1", "Larger sizes pass. Something needs more than one element or block."),
    "sliced": (
        "sliced inputs",
        f"{_STRIDES} Multiply every index by a stride, the last one too, and use each tensor's "
        "own.",
    ),
    "transposed": ("transposed inputs", f"{_STRIDES} Here the first is the smallest."),
    "timed": (
        "large inputs",
        "Small inputs pass. Does a block, a grid or a scratch tensor have a fixed size?",
    ),
    "drawn": ("small inputs", ""),
}


def poison(tensor: Tensor) -> Tensor:
    """Fills it with what no right answer holds, so that an element that is missed stands out."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max // 3)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view that can be written to, even if the tensor was expanded."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@dataclass(frozen=True)
class Trial:
    puzzle: Puzzle
    kind: str
    description: str
    cause: str
    inputs: tuple

    @cached_property
    def expectation(self) -> Expectation:
        return Expectation(self.puzzle.specification, *self.inputs, names=self.puzzle.outputs)

    def poisoned_outputs(self) -> tuple[Tensor, ...]:
        pairs = zip(self.expectation.exact, self.expectation.dtypes, strict=True)
        return tuple(poison(exact.new_empty(exact.shape, dtype=dtype)) for exact, dtype in pairs)

    @property
    def tensors(self) -> dict[str, Tensor]:
        pairs = zip(self.puzzle.input_names, self.inputs, strict=True)
        return {name: value for name, value in pairs if isinstance(value, Tensor)}

    def __str__(self) -> str:
        name, x = max(self.tensors.items(), key=lambda item: (item[1].numel(), item[1].ndim))
        strides = "" if x.is_contiguous() else f" and strides {x.stride()}"
        return f"{self.description}: {name} has shape {tuple(x.shape)}{strides}"


def _choose(size: Size, draw: Draw) -> int:
    if draw.kind in ("drawn", "timed"):
        return getattr(size, draw.kind)
    if draw.kind == "round" or not size.varies:
        return size.graded
    if draw.kind == "single":
        return 1
    return size.graded + 1 + 2 * draw.random.randrange(size.graded // 4 + 1)


def make_trial(puzzle: Puzzle, kind: str, seed: int) -> Trial:
    draw = Draw(kind, seed)
    sizes = {name: _choose(size, draw) for name, size in puzzle.sizes.items()}
    return Trial(puzzle, kind, *_TRIALS[kind], puzzle.inputs(draw, **sizes))


def trials(puzzle: Puzzle, seed: int) -> Iterator[Trial]:
    kinds = ["round", "ragged"]
    if puzzle.strided:
        is_matrix = any(x.ndim > 1 for x in make_trial(puzzle, "single", 0).tensors.values())
        kinds += ["sliced", "transposed"] if is_matrix else ["sliced"]
    for number, kind in enumerate(kinds):
        yield make_trial(puzzle, kind, 100 * seed + number)
    for number, trap in enumerate(puzzle.traps, len(kinds)):
        inputs = trap.change(*make_trial(puzzle, "ragged", 100 * seed + number).inputs)
        yield Trial(puzzle, "trap", trap.description, trap.cause, inputs)
    yield make_trial(puzzle, "single", 100 * seed + 99)
