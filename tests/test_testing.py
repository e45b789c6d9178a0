"""The error rule accepts honest rounding and rejects kernels that are subtly wrong."""

import pytest
import torch
import torch.nn.functional as F

from kernelbook import reference
from kernelbook.testing import assert_close, check
from tests.helpers import DTYPES, randn


def _softmax_with_one_filler_lane(x):
    return torch.softmax(F.pad(x, (0, 1)), -1)[..., :-1]


def _softmax_missing_its_last_element(x):
    return F.pad(torch.softmax(x, -1)[..., :-1], (0, 1))


def _softmax_summed_in_its_own_dtype(x):
    exps, total = torch.exp(x - x.amax(-1, keepdim=True)), 0
    for column in exps.split(1, dim=-1):
        total = total + column
    return exps / total


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accepts_another_order_of_operations(dtype):
    def in_fp32(x):
        return torch.exp(x.float() - x.float().logsumexp(-1, keepdim=True)).to(x.dtype)

    check(in_fp32, reference.softmax, randn(16, 40, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "wrong", [_softmax_with_one_filler_lane, _softmax_missing_its_last_element]
)
def test_rejects_off_by_one(wrong, dtype):
    with pytest.raises(AssertionError, match="output"):
        check(wrong, reference.softmax, randn(16, 40, dtype=dtype))


def test_rejects_a_sum_kept_in_bf16():
    with pytest.raises(AssertionError, match="output"):
        check(
            _softmax_summed_in_its_own_dtype, reference.softmax, randn(8, 600, dtype=torch.bfloat16)
        )


def test_rejects_the_other_gelu():
    with pytest.raises(AssertionError):
        check(lambda x: F.gelu(x, approximate="tanh"), F.gelu, randn(1000))


def test_rejects_a_small_bias_that_one_large_value_would_hide():
    exact = torch.ones(1_000_000, dtype=torch.float64)
    exact[0] = 1024
    with pytest.raises(AssertionError, match="slightly wrong throughout"):
        assert_close((exact + 0.05).bfloat16(), exact, exact.bfloat16())


def test_rejects_a_wrong_gradient_under_a_right_output():
    def leaves_out_a_term(x, weight):
        return x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + 1e-6) * weight

    with pytest.raises(AssertionError, match="gradient of argument 0"):
        check(leaves_out_a_term, reference.rms_norm, randn(8, 64), randn(64))


def test_rejects_a_missing_backward_pass():
    with pytest.raises(AssertionError, match="no output has a backward pass"):
        check(lambda x: x.detach().exp(), torch.exp, randn(4))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rejects_one_bad_element_and_says_where(bad, monkeypatch):
    monkeypatch.setattr("kernelbook.testing._allowance._SLICE", 7)
    exact = torch.randn(4, 5, dtype=torch.float64)
    actual = exact.float()
    actual[3, 1] = bad
    with pytest.raises(AssertionError, match=rf"result\[3, 1\] is {bad}"):
        assert_close(actual, exact, exact.float())


def test_nan_never_passes_even_where_torch_has_it():
    nan = torch.tensor([torch.nan])
    with pytest.raises(AssertionError):
        assert_close(nan, nan.double(), nan)


def test_an_overflow_in_torch_excuses_nothing():
    exact = torch.tensor([1.0, 2.0], dtype=torch.float64)
    with pytest.raises(AssertionError):
        assert_close(torch.tensor([1.0, 3.0]), exact, torch.tensor([torch.inf, 2.0]))


def test_a_true_overflow_is_accepted():
    x = torch.tensor([6e4, 1.0], dtype=torch.float16)
    check(lambda x: x + x, lambda x: 2 * x, x)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x[None], "shape"),
        (lambda x: x.double(), "dtype"),
        (lambda x: (x, x), "expected 1 tensors"),
        (lambda x: None, "got NoneType"),
    ],
)
def test_rejects_the_wrong_kind_of_result(wrong, message):
    with pytest.raises(AssertionError, match=message):
        check(wrong, lambda x: x, torch.ones(3))


def test_neither_side_may_change_the_inputs():
    with pytest.raises(AssertionError, match="argument 0 was changed by the function"):
        check(lambda x: x.mul_(2), lambda x: x * 2, torch.randn(9))
    with pytest.raises(AssertionError, match="argument 0 was changed by the reference"):
        check(lambda x: x, torch.relu_, torch.randn(9))


def test_tensor_keywords_and_integer_outputs():
    check(F.linear, F.linear, randn(4, 8), weight=randn(3, 8))
    check(lambda x: tuple(x.max(-1)), lambda x: (x.amax(-1), x.argmax(-1)), randn(4, 8))


def test_a_tensor_keyword_may_not_be_changed_either():
    with pytest.raises(AssertionError, match="argument y was changed by the function"):
        check(lambda x, y: y.add_(x), lambda x, y: x + y, torch.randn(9), y=torch.randn(9))


def test_the_imaginary_part_counts():
    z = torch.randn(9, dtype=torch.cfloat)
    check(lambda z: z * z, torch.square, z)
    with pytest.raises(AssertionError, match="output"):
        check(lambda z: (z * z).conj(), torch.square, z)


def test_the_last_bit_of_a_large_integer_counts():
    with pytest.raises(AssertionError, match=f"is {2**60 + 1}, expected {2**60}"):
        check(lambda x: x + 1, lambda x: x, torch.tensor([2**60]))


def test_where_torch_picks_another_index_both_are_right_and_no_third_is():
    exact, plain = torch.tensor([5, 900, 7]), torch.tensor([5, 100, 7])
    for right in (exact, plain):
        assert_close(right, exact, plain)
    with pytest.raises(AssertionError, match="expected"):
        assert_close(exact + 1, exact, plain)


def _first_k(x):
    return x.sort(dim=-1, descending=True, stable=True).indices[:, :50]


def _last_k(x):
    return x.shape[-1] - 1 - _first_k(x.flip(-1))


def test_a_tie_is_named_as_the_cause():
    x = randn(4, 4096, dtype=torch.bfloat16, train=False)
    with pytest.raises(AssertionError, match="argument 0, both pick the same values: it has ties"):
        check(_last_k, _first_k, x)
    check(lambda x: x.gather(1, _last_k(x)), lambda x: x.topk(50).values, x)  # as it advises
    with pytest.raises(AssertionError, match="it has ties"):
        check(lambda x: torch.tensor([1, 1]), lambda x: x.argmax(0), torch.ones(3, 2))


@pytest.mark.parametrize("wrong", [[[0, 2]], [[0, 0]], [[0, 3]], [[0, -1]]], ids=str)
def test_a_tie_does_not_explain_a_wrong_index(wrong):
    x = torch.tensor([[5.0, 5.0, 1.0]])
    with pytest.raises(AssertionError) as failure:
        check(lambda x: torch.tensor(wrong), lambda x: torch.tensor([[0, 1]]), x)
    assert "ties" not in str(failure.value)
