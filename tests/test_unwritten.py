"""`check` fails a result that depends on unwritten memory, whatever that memory held."""

import pytest
import torch
import triton
import triton.language as tl

from kernelbook.runtime import DEVICE
from kernelbook.testing import check, check_call
from tests.helpers import DTYPES, randn

BLOCK = 1024


@triton.jit
def _copy_kernel(x_ptr, out_ptr, n, STEP: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * STEP + tl.arange(0, BLOCK)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, offsets < n), offsets < n)


def _copy(x, out, step):
    """With a step of 1, as if `* BLOCK` had been left out, most of `out` is never written."""
    _copy_kernel[(triton.cdiv(len(x), BLOCK),)](x, out, len(x), step, BLOCK)
    return out


ALLOCATORS = {
    "empty_like": torch.empty_like,
    "empty": lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device),
    "new_empty": lambda x: x.new_empty(x.shape),
    "new_empty_strided": lambda x: x.new_empty_strided(x.shape, x.stride()),
    "empty_strided": lambda x: torch.empty_strided(x.shape, [1], dtype=x.dtype, device=x.device),
    "new": lambda x: x.new(len(x)),
    "resize_": lambda x: x.new_empty(0).resize_(len(x)),
    "a slice": lambda x: x.new_empty(2 * len(x))[len(x) :],
}


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.int32], ids=str)
def test_an_unwritten_output_fails_every_time(allocate, dtype):
    x = randn(5000, dtype=dtype, train=False)
    for _ in range(3):  # a right call first, so that freed memory holds the right answer
        check(lambda x: _copy(x, allocate(x), BLOCK), torch.clone, x)
        with pytest.raises(AssertionError, match=r"3,972 of its 5,000 .* never written"):
            check(lambda x: _copy(x, allocate(x), 1), torch.clone, x)


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bool, 1), (torch.bool, 0), (torch.uint8, 255), (torch.int8, 127)]
)
def test_even_where_the_filler_is_the_right_answer(allocate, dtype, value):
    x = torch.full([2000], value, dtype=dtype, device=DEVICE)
    check(lambda x: _copy(x, allocate(x), BLOCK), torch.clone, x)
    with pytest.raises(AssertionError, match="output"):
        check(lambda x: _copy(x, allocate(x), 1), torch.clone, x)


def test_an_unwritten_gradient_fails():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: _copy(x, torch.empty_like(x), BLOCK))
        backward = staticmethod(lambda ctx, grad: _copy(grad, torch.empty_like(grad), 1))

    with pytest.raises(AssertionError, match=r"gradient of argument 0.* never written"):
        check(Copy.apply, torch.clone, randn(5000))


@triton.jit
def _extreme_kernel(x_ptr, out_ptr, LARGEST: tl.constexpr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(out_ptr, tl.max(x) if LARGEST else tl.min(x))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("room", [0, 2**30])
def test_an_unwritten_workspace_fails_though_its_nan_would_be_skipped(largest, room, monkeypatch):
    monkeypatch.setattr("kernelbook.testing._unwritten._MOST_KEPT_BYTES", room)

    def extreme(x):
        workspace, out = x.new_empty(16), x.new_empty(())
        _extreme_kernel[(1,)](_copy(x, workspace, BLOCK), out, largest, 16)
        return out

    plain = torch.max if largest else torch.min
    check(extreme, plain, randn(16, train=False))
    with pytest.raises(AssertionError, match="never written"):
        check(extreme, plain, randn(15, train=False))


@pytest.mark.gpu
def test_a_graph_that_the_function_captures_holds_none_of_the_checks_work(monkeypatch):
    looks_in_a_capture = []

    def look(tensor):
        looks_in_a_capture.append(torch.cuda.is_current_stream_capturing())
        return tensor.isnan()

    monkeypatch.setattr("kernelbook.testing._unwritten._MOST_KEPT_BYTES", 0)
    monkeypatch.setattr("kernelbook.testing._unwritten.holds_filler", look)

    def replayed(x):
        first, graph = torch.empty_like(x).copy_(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            second = torch.empty_like(x).copy_(first)
        graph.replay()
        return second.clone()

    x = randn(16, train=False)
    check_call(lambda result: torch.testing.assert_close(result, x), replayed, x)
    assert looks_in_a_capture
    assert not any(looks_in_a_capture)


def test_spare_room_that_nothing_reads_is_no_fault():
    check(lambda x: _copy(x, x.new_empty(64), BLOCK)[:9], torch.clone, randn(9, train=False))


@torch.library.custom_op("tests::careless_copy", mutates_args=())
def _careless_copy(x: torch.Tensor) -> torch.Tensor:
    return _copy(x, torch.empty_like(x), 1)


_careless_copy.register_fake(torch.empty_like)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_inside_a_custom_op(dtype):
    with pytest.raises(AssertionError, match="never written"):
        check(_careless_copy, torch.clone, torch.ones(5000, dtype=dtype, device=DEVICE))


def test_compiled_code_stays_compiled():
    calls = []

    def backend(graph, _):
        return lambda *args: calls.append(graph) or graph(*args)

    with pytest.raises(AssertionError, match="never written"):
        check(torch.compile(_careless_copy, backend=backend), torch.clone, randn(5000, train=False))
    assert calls


def test_a_right_function_is_called_once_and_torchs_settings_are_put_back():
    results = []
    check_call(results.append, lambda x: _copy(x, torch.empty_like(x), BLOCK), randn(9))
    with pytest.raises(ZeroDivisionError):
        check_call(results.append, lambda: 1 / 0)
    assert len(results) == 1
    assert not torch.are_deterministic_algorithms_enabled()
