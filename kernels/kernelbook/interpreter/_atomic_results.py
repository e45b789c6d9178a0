"""Follows what each atomic returns through a kernel's arithmetic, to the writes that use it."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kernelbook.runtime.patching import patched

_ATOMICS = ("create_atomic_rmw", "create_atomic_cas")
_WRITES = (*_ATOMICS, "create_masked_store", "create_descriptor_store", "create_descriptor_scatter")


def _handles(values: Iterable[Any]) -> Iterator[TensorHandle]:
    for value in values:
        if type(value) is TensorHandle:
            yield value
        elif type(value) is tl.tensor:
            yield value.handle
        elif isinstance(value, list | tuple):
            yield from _handles(value)


@contextlib.contextmanager
def following_atomic_results(
    last_access: Callable[[], Hashable], depends_on: Callable[[frozenset[Any]], None]
) -> Iterator[None]:
    """Each value is marked with the atomics that it came from, as `last_access` names them."""

    def marking(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            atomics = frozenset().union(*(x.attr.get("atomics", ()) for x in _handles(args)))
            if atomics and name in _WRITES:
                depends_on(atomics)
            if name in _ATOMICS:
                follow_arithmetic()
                atomics |= {last_access()}
            for handle in _handles([result] if atomics else []):
                handle.attr["atomics"] = atomics
            return result

        return call

    def follow(owner: type, name: str) -> None:
        stack.enter_context(patched(owner, name, marking(name, getattr(owner, name))))

    def follow_arithmetic() -> None:
        """Only from the first atomic, since it slows every operation."""
        while unfollowed:
            follow(*unfollowed.pop())

    operations = {name for name in vars(InterpreterBuilder) if name.startswith("create_")}
    unfollowed = [(InterpreterBuilder, name) for name in operations - set(_ATOMICS)]
    unfollowed.append((interpreter.ReduceScanOpInterface, "apply"))
    with contextlib.ExitStack() as stack:
        for name in _ATOMICS:
            follow(InterpreterBuilder, name)
        yield
