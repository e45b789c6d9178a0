"""Makes memory that a launcher allocated, and no kernel wrote, show in the result.

`torch.empty` hands out whatever was freed last, and that is often the reference's right answer.
"""

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_ALLOCATORS = {
    _aten.empty, _aten.empty_like, _aten.empty_strided, _aten.empty_permuted, _aten.new_empty,
    _aten.new_empty_strided, _aten.resize_,
}  # fmt: skip
_LOWEST_AND_HIGHEST = (0, 1)  # their places in `_extremes`
_MOST_KEPT_BYTES = 2**30
_settings: Any = torch.utils.deterministic
# torch's switch is for the whole process, so the first user sets it and the last puts it back.
_lock, _users, _undo = threading.Lock(), 0, contextlib.ExitStack()


@contextlib.contextmanager
def new_memory_filled() -> Iterator[None]:
    """Within this, torch fills each uninitialised tensor with NaN, or with the largest integer."""
    global _users
    with _lock:
        if _users == 0:
            _start_filling()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()


def _start_filling() -> None:
    """torch fills only while it is asked for deterministic algorithms. Level 1 refuses no other."""
    level, name = torch.get_deterministic_debug_mode(), "fill_uninitialized_memory"
    _undo.callback(torch.set_deterministic_debug_mode, level)
    _undo.callback(setattr, _settings, name, getattr(_settings, name))
    _undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", ".*[dD]eterministic")
    torch.set_deterministic_debug_mode(max(level, 1))
    setattr(_settings, name, True)


def _extremes(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return False, True
    is_float = dtype.is_floating_point or dtype.is_complex
    limits = torch.finfo(dtype) if is_float else torch.iinfo(dtype)
    return limits.min, limits.max


def holds_filler(tensor: Tensor) -> Tensor:
    """Which elements hold what `new_memory_filled` puts there."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.isnan()
    return tensor == _extremes(tensor.dtype)[1]


class _Allocations(TorchDispatchMode):
    """Watches each uninitialised tensor, or fills it with its dtype's lowest or highest value."""

    supports_higher_order_operators = True
    looks_inside_ops = True  # so the package's ops take the path that they would with no mode

    def __init__(self, extreme: int | None = None) -> None:
        super().__init__()
        self.extreme = extreme
        self._kept: deque[Tensor] = deque()
        self._kept_bytes = 0
        self._findings: list[Tensor] = []

    def _keep(self, tensor: Tensor) -> None:
        # Keeping all of a whole model's would not fit. Looking at one too early can only find
        # filler that was about to be overwritten, which costs time and hides nothing.
        self._look_at_the_oldest(until_bytes=_MOST_KEPT_BYTES)
        self._kept.append(tensor)
        self._kept_bytes += tensor.nbytes

    def _look_at_the_oldest(self, until_bytes: int) -> None:
        while self._kept_bytes > until_bytes:
            oldest = self._kept.popleft()
            self._kept_bytes -= oldest.nbytes
            self._findings.append(holds_filler(oldest).any())

    def filler_is_left(self) -> bool:
        self._look_at_the_oldest(until_bytes=0)
        return any(self._findings)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would step aside, and its code would go unchecked

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, [x for x in args if isinstance(x, Tensor)]
        if _is_custom(op) and tensors and all(map(_has_memory, tensors)):
            # Left alone, torch would run its launcher with this mode switched off.
            key = getattr(torch.DispatchKey, tensors[0].device.type.upper())
            with self:
                return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)

        kind = getattr(op, "overloadpacket", None)
        kept = tensors[0].numel() if kind is _aten.resize_ else 0
        result = op(*args, **kwargs)
        if kind in _ALLOCATORS and _has_memory(result) and result.numel() > kept:
            new = result.detach().flatten()[kept:] if kept else result.detach()
            if self.extreme is not None:
                new.fill_(_extremes(new.dtype)[self.extreme])
            # A CUDA graph would record our look at older tensors, and repeat it once they are gone.
            elif not (new.is_cuda and torch.cuda.is_current_stream_capturing()):
                self._keep(new)
        return result


def _is_custom(op: Any) -> bool:
    return getattr(op, "_defined_in_python", False)


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def check_call(judge: Callable[[Any], None], function: Callable[..., Any], *args: Any) -> None:
    """Runs `judge(function(*args))`, so that it fails if the result depends on unwritten memory.

    New tensors are filled with NaN, or the largest integer. But a maximum skips NaN, and `True` may
    be the right answer. So if any filler is left afterwards, the call is made and judged twice
    more, with the lowest and the highest value of each dtype.
    """
    with new_memory_filled(), _Allocations() as allocations:
        result = function(*args)
    filler_is_left = allocations.filler_is_left()
    judge(result)
    del result
    for extreme in _LOWEST_AND_HIGHEST if filler_is_left else ():
        with new_memory_filled(), _Allocations(extreme):
            result = function(*args)
        try:
            judge(result)
        except AssertionError as error:
            raise AssertionError(
                f"{error} It was right when new tensors began with other values, so it depends "
                "on memory that was never written."
            ) from None
