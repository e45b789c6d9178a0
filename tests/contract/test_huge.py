"""More than 2^31 elements, and so more than 65,535 rows."""

import pytest
import torch

import kernelbook
from kernelbook.reference._elementwise import _philox
from kernelbook.testing import Expectation, with_gradients
from tests.contract.entries import ENTRIES, as_tuple, is_parameter

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("most-of-the-memory")]
LAST = 4  # rows that are checked; all lie beyond element 2^31
ROW_WISE = {key: entry for key, entry in ENTRIES.items() if entry.per_row is not None}


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.get_device_properties().total_memory < 38 * 2**30:
        pytest.skip("needs a GPU of 40 GB")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("entry", ROW_WISE.values(), ids=ROW_WISE.keys())
@pytest.mark.parametrize("cols", [4096, 32768])
def test_last_rows(entry, cols):
    rows = 2**31 // cols + LAST
    options = entry.per_row | ({"chunk_size": rows} if entry.name == "linear_cross_entropy" else {})
    inputs = entry.inputs(rows, cols, torch.bfloat16)
    floats = [
        (x, is_parameter(k)) for x, k in zip(inputs, entry.kinds, strict=True) if x.requires_grad
    ]

    outputs = as_tuple(entry.op(*inputs, **options))
    incoming = [torch.zeros_like(y) for y in outputs]
    for gradient in incoming:
        gradient[-LAST:].normal_()
    gradients = torch.autograd.grad(outputs, [x for x, _ in floats], incoming)

    tails = [
        x if is_parameter(kind) else x.detach()[-LAST:].clone().requires_grad_(x.requires_grad)
        for x, kind in zip(inputs, entry.kinds, strict=True)
    ]
    reference = with_gradients(lambda *xs: entry.reference(*xs, **options), len(outputs))
    Expectation(reference, *tails, *(g[-LAST:] for g in incoming)).check(
        [y[-LAST:] for y in outputs]
        + [g if whole else g[-LAST:] for g, (_, whole) in zip(gradients, floats, strict=True)]
    )


def test_dropout_draws_new_numbers_past_2_to_the_32():
    n = 2**32 + 4099
    out = kernelbook.dropout(torch.ones((), device="cuda").half().expand(n), 0.5, 11)
    counters = torch.arange(2**30, 2**30 + 1025, device="cuda")
    assert torch.equal(out[2**32 :] != 0, _philox(11, counters).flatten()[:4099] >= 2**31)


def test_the_gradient_that_a_mean_loss_writes_early():
    logits, target = ENTRIES["cross_entropy"].inputs(2**31 // 131072 + LAST, 131072, torch.bfloat16)
    target[:-LAST] = -100
    (gradient,) = torch.autograd.grad(kernelbook.cross_entropy(logits, target), logits)
    assert not gradient[:-LAST].any()

    tail = logits.detach()[-LAST:].requires_grad_()
    step = with_gradients(kernelbook.reference.cross_entropy)
    expected = Expectation(lambda *args: step(*args)[1], tail, target[-LAST:], tail.new_ones(()))
    expected.check(gradient[-LAST:])


def test_one_chunk_of_token_logprobs():
    entry = ENTRIES["token_logprobs"]
    hidden, weight, target = entry.inputs(2**31 // 4096 + LAST, 32768, torch.bfloat16)
    target[:-LAST] = -100
    incoming = torch.randn(2, len(target), device="cuda")
    *per_token, grad_weight = entry.step([hidden, weight, target], list(incoming))

    tails = [hidden.detach()[-LAST:].requires_grad_(), weight, target[-LAST:]]
    expected = entry.expectation(tails, list(incoming[:, -LAST:]))
    expected.check([*(x[-LAST:] for x in per_token), grad_weight])


def test_a_transposed_add():
    x = torch.randn(2**31 // 32 + 64, 32, device="cuda", dtype=torch.bfloat16).T
    assert torch.equal(kernelbook.add(x, x)[:, -100:], 2 * x[:, -100:])


def test_one_row_of_more_than_2_to_the_31():
    x = torch.full((2**31 + 16,), -100.0, device="cuda", dtype=torch.bfloat16)
    x[0] = x[-1] = 0
    out = kernelbook.softmax(x)
    assert (out[0].item(), out[-1].item(), out[1:-1].max().item()) == (0.5, 0.5, 0.0)
