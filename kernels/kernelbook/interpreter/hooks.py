"""Lets an observer stand between an interpreted kernel and memory."""

import contextlib
import operator
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from kernelbook.interpreter import _bounds
from kernelbook.interpreter._atomic_results import following_atomic_results
from kernelbook.interpreter._launches import tensor_arguments, unwrap
from kernelbook.runtime.patching import patched


class Observer(Protocol):
    def begin_launch(self, kernel: str, tensors: dict[str, Tensor]) -> None:
        """Comes before the tensors are copied from their GPU, if they are on one."""

    def place(self, name: str, on_host: Tensor) -> int:
        """The address that the kernel is to be given for this argument."""

    def set_grid(self, grid: tuple[int, ...]) -> None: ...

    def begin_program(self, program: tuple[int, ...]) -> None: ...

    def end_launch(self) -> None: ...

    def access(
        self, kind: str, pointers: np.ndarray, mask: np.ndarray, itemsize: int, stored: Any
    ) -> np.ndarray:
        """The real addresses of `pointers`. Raising an error keeps the access from happening."""

    def last_access(self) -> Hashable:
        """Whatever the observer knows the latest access by."""

    def depends_on(self, atomics: frozenset[Any]) -> None:
        """The latest access was a write that used what these earlier accesses returned."""


def _checked_grid(grid: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid))
    except TypeError:
        sizes = ()
    if not 0 < len(sizes) <= 3 or min(sizes) < 0:
        raise TypeError(
            f"The grid must be a tuple of one to three whole numbers, such as "
            f"(triton.cdiv(n, BLOCK),), got {grid!r}"
        )
    return sizes


def _observed_launch(
    observer: Observer, launch: Callable[..., None], executor: Any, args: tuple, kwargs: dict
) -> None:
    grid = executor.grid
    executor.grid = lambda meta: _checked_grid(grid(meta) if callable(grid) else grid)
    try:
        # The interpreter's own use of torch is no part of what the launcher does.
        with _disable_current_modes():
            launch(executor, *args, **kwargs)
    finally:
        observer.end_launch()


def raised_in_a_launch(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _observed_launch.__code__ for frame, _ in frames)


def _argument_hooks(observer: Observer) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    executor_type = interpreter.GridExecutor
    launch, to_host = executor_type.__call__, executor_type._init_args_hst
    convert = interpreter._implicit_cvt
    addresses: dict[int, int] = {}

    def observe_launch(executor: Any, /, *args: Any, **kwargs: Any) -> None:
        _observed_launch(observer, launch, executor, args, kwargs)

    def place_arguments(executor: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        given = tensor_arguments(executor, args, kwargs)
        observer.begin_launch(executor.fn.__name__, {n: unwrap(t) for n, t in given.items()})
        on_host = to_host(executor, args, kwargs)
        addresses.clear()
        for name, tensor in tensor_arguments(executor, *on_host).items():
            addresses[id(tensor)] = observer.place(name, unwrap(tensor))
        return on_host

    def convert_placed(argument: Any) -> Any:
        converted = convert(argument)
        if id(argument) in addresses:
            converted.handle.data[0] = addresses[id(argument)]
        return converted

    yield executor_type, "__call__", observe_launch
    yield executor_type, "_init_args_hst", place_arguments
    yield interpreter, "_implicit_cvt", convert_placed


def _grid_hooks(observer: Observer) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    builder = interpreter.InterpreterBuilder
    set_grid, set_program = builder.set_grid_dim, builder.set_grid_idx

    def note_grid(self: Any, *grid: Any) -> None:
        observer.set_grid(grid)
        set_grid(self, *grid)

    def note_program(self: Any, *program: int) -> None:
        observer.begin_program(program)
        set_program(self, *program)

    yield builder, "set_grid_dim", note_grid
    yield builder, "set_grid_idx", note_program


def _memory_hooks(observer: Observer) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Descriptors and block pointers come down to these four functions too."""
    native, builder = interpreter._interpreter, interpreter.InterpreterBuilder
    load, store, update, swap = native.load, native.store, native.atomic_rmw, native.atomic_cas
    kinds: list[str] = []

    def real(kind: str, pointers: np.ndarray, mask: Any, values: np.ndarray) -> np.ndarray:
        mask = np.broadcast_to(np.asarray(mask, np.bool_), pointers.shape)
        kind = kinds[-1] if kinds else kind
        stored = values if kind == "store" else None
        return observer.access(kind, pointers, mask, values.itemsize, stored)

    def checked_load(pointers: np.ndarray, mask: Any, other: np.ndarray, dtype: Any) -> Any:
        return load(real("load", pointers, mask, np.empty(0, dtype)), mask, other, dtype)

    def checked_store(pointers: np.ndarray, values: np.ndarray, mask: Any) -> None:
        store(real("store", pointers, mask, values), values, mask)

    def checked_update(op: Any, pointers: Any, values: Any, mask: Any, order: Any) -> Any:
        return update(op, real("atomic", pointers, mask, values), values, mask, order)

    def checked_swap(pointers: Any, expected: Any, values: Any, order: Any) -> Any:
        return swap(real("atomic", pointers, True, values), expected, values, order)

    def as_atomic(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            kinds.append("atomic")
            try:
                return method(*args)
            finally:
                kinds.pop()

        return call

    yield native, "load", checked_load
    yield native, "store", checked_store
    yield native, "atomic_rmw", checked_update
    yield native, "atomic_cas", checked_swap
    if hasattr(builder, "create_atomic_store"):  # new in Triton 3.9, and built on a plain store
        yield builder, "create_atomic_store", as_atomic(builder.create_atomic_store)


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    hooks = [*_argument_hooks(observer), *_grid_hooks(observer), *_memory_hooks(observer)]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(patched(owner, name, hook))
        # The observer chooses the addresses, so only it can check them.
        stack.enter_context(patched(_bounds, "check", lambda *args: None))
        stack.enter_context(following_atomic_results(observer.last_access, observer.depends_on))
        yield


def undefined_lanes_poisoned() -> contextlib.AbstractContextManager:
    """Within this, a masked load of floats that gives no `other` fills with NaN, and not zero."""
    builder = interpreter.InterpreterBuilder
    load = builder.create_masked_load

    def load_poison(self: Any, ptrs: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = ptrs.get_element_ty()
        if other is None and dtype.name in ("fp16", "fp32", "fp64"):
            poison = np.full(ptrs.data.shape, np.nan, interpreter._get_np_dtype(dtype))
            other = interpreter.TensorHandle(poison, dtype)
        return load(self, ptrs, mask, other, *args, **kwargs)

    return patched(builder, "create_masked_load", load_poison)
