"""`token_logprobs` means by its options and its results what TRL's chunked head does."""

import pytest
import torch

import kernelbook
from kernelbook.testing import with_gradients
from tests.helpers import labels, randn

trl_kernels = pytest.importorskip("trl.kernels")


@pytest.mark.parametrize(("temperature", "softcap"), [(1.0, None), (0.7, 3.0)])
def test_results_and_gradients_equal_trls(temperature, softcap):
    def ours(*inputs):
        return kernelbook.token_logprobs(*inputs, temperature=temperature, softcap=softcap)

    def theirs(hidden, weight, target):
        head = trl_kernels.ChunkedLogProbFunction
        return head.apply(hidden, weight, None, target, temperature, 128, softcap)[:2]

    inputs = (randn(5, 16), randn(200, 16, scale=0.5), labels(5, 200), *randn(2, 5, train=False))
    results = [with_gradients(function, 2)(*inputs) for function in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
