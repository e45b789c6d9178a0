"""The book's one error rule.

A result is compared with the exact answer, computed in fp64. Its error may be at most twice the
error that plain torch makes in the same dtype, plus a floor of that dtype's rounding. The rule is
applied to the largest error, which catches one bad element, and to the root-mean-square error,
which catches a small bias in all of them. NaN never passes, and nor does an element that was never
written.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelbook.formats import QuantizedWeight
from kernelbook.testing._allowance import Allowance
from kernelbook.testing._unwritten import check_call, new_memory_filled

__all__ = [
    "Expectation",
    "assert_close",
    "check",
    "check_call",
    "new_memory_filled",
    "with_gradients",
]


def assert_close(actual: Tensor, exact: Tensor, plain: Tensor, name: str = "result") -> None:
    """Applies the error rule, given the fp64 answer and plain torch's answer."""
    Allowance(exact, plain).enforce(name, actual)


def _as_tuple(result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    if isinstance(result, Tensor):
        return (result,)
    if isinstance(result, tuple | list) and all(isinstance(item, Tensor) for item in result):
        return tuple(result)
    raise AssertionError(f"expected a tensor or a tuple of tensors, got {type(result).__name__}")


def _in_fp64(value: Any) -> Any:
    if isinstance(value, QuantizedWeight):
        return replace(value, dtype=torch.float64)
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    if isinstance(value, Tensor) and value.is_complex():
        return value.detach().to(torch.cdouble).requires_grad_(value.requires_grad)
    return value


class Expectation:
    """What `reference(*args)` should give, worked out once and checked against many results."""

    def __init__(
        self, reference: Callable[..., Any], *args: Any, names: Sequence[str] = ()
    ) -> None:
        plain = [tensor.detach() for tensor in _as_tuple(reference(*args))]
        exact = _as_tuple(reference(*map(_in_fp64, args)))
        self._allowances = [Allowance(e, p) for e, p in zip(exact, plain, strict=True)]
        self._names = list(names) or _output_names(len(plain))
        self._args = args

    def check(self, result: Tensor | Sequence[Tensor]) -> None:
        """Raises AssertionError, naming the worst element, unless `result` meets the rule.

        To catch unwritten elements too, make the result through `check_call`.
        """
        tensors = _as_tuple(result)
        if len(tensors) != len(self._allowances):
            raise AssertionError(f"expected {len(self._allowances)} tensors, got {len(tensors)}")
        for name, allowance, tensor in zip(self._names, self._allowances, tensors, strict=True):
            allowance.enforce(name, tensor, self._args)

    @property
    def exact(self) -> tuple[Tensor, ...]:
        """The reference's results, from fp64 inputs."""
        return tuple(allowance.exact for allowance in self._allowances)

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that the results must have."""
        return tuple(allowance.dtype for allowance in self._allowances)

    def wrong_elements(self, result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """For each tensor, of the right shape, a mask of the elements that are too far out."""
        pairs = zip(self._allowances, _as_tuple(result), strict=True)
        return tuple(allowance.exceeded(tensor) for allowance, tensor in pairs)


def _output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output {i}" for i in range(count)]


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def with_gradients(function: Callable[..., Any], n_outputs: int = 1) -> Callable[..., Any]:
    """`function`, forward and backward, as one call.

    The result takes the function's arguments and then one incoming gradient for each output. It
    returns the outputs and then the gradient of each argument that requires one.
    """

    def forward_and_backward(*args: Any) -> tuple[Tensor, ...]:
        inputs, incoming = args[:-n_outputs], args[-n_outputs:]
        outputs = _as_tuple(function(*inputs))
        if not any(output.requires_grad for output in outputs):
            raise AssertionError("the inputs require gradients, but no output has a backward pass")
        used = [(y, g) for y, g in zip(outputs, incoming, strict=True) if y.requires_grad]
        gradients = torch.autograd.grad(
            [y for y, _ in used],
            [x for x in inputs if _needs_gradient(x)],
            [g for _, g in used],
            materialize_grads=True,
        )
        return (*(output.detach() for output in outputs), *gradients)

    return forward_and_backward


def check(
    function: Callable[..., Any], reference: Callable[..., Any], *args: Any, **kwargs: Any
) -> None:
    """Checks `function(*args, **kwargs)` against `reference`, or raises AssertionError.

    The gradient of every positional argument that requires one is checked too, from a random
    incoming gradient. Neither function may change its arguments. The call is made by `check_call`,
    so whatever `function` leaves unwritten shows.
    """

    def expected(*inputs: Any) -> Any:
        exact = any(getattr(x, "dtype", None) in (torch.float64, torch.cdouble) for x in inputs)
        return reference(*inputs, **{k: _in_fp64(v) if exact else v for k, v in kwargs.items()})

    def actual(*inputs: Any) -> Any:
        return function(*inputs, **kwargs)

    names: list[str] = []
    trainable = [i for i, arg in enumerate(args) if _needs_gradient(arg)]
    if trainable and torch.is_grad_enabled():
        with torch.no_grad():
            outputs = _as_tuple(expected(*args))
        names = _output_names(len(outputs)) + [f"gradient of argument {i}" for i in trainable]
        args = (*args, *_random_gradients(outputs))
        expected, actual = (with_gradients(f, len(outputs)) for f in (expected, actual))

    watched = dict(enumerate(args)) | kwargs
    with _unchanged(watched, by="the reference"):
        expectation = Expectation(expected, *args, names=names)
    with _unchanged(watched, by="the function"):
        check_call(expectation.check, actual, *args)


def _random_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator(outputs[0].device).manual_seed(0x5EED)
    return [torch.randn(y.shape, generator=generator, device=y.device).to(y.dtype) for y in outputs]


@contextlib.contextmanager
def _unchanged(args: dict[Any, Any], by: str) -> Iterator[None]:
    before = {i: arg.detach().clone() for i, arg in args.items() if isinstance(arg, Tensor)}
    yield
    for i, copy in before.items():
        if not ((args[i] == copy) | (args[i].isnan() & copy.isnan())).all():
            raise AssertionError(f"argument {i} was changed by {by}")
