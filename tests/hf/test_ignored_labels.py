"""Rows whose label is ignored are left out of the last product."""

import copy

import pytest
import torch

import kernelbook
from kernelbook import hf
from kernelbook.runtime import DEVICE
from tests.hf.models import assert_same, assert_same_step, only, step, tiny, tokens


@pytest.fixture
def rows_seen(monkeypatch):
    monkeypatch.setattr("kernelbook.hf.loss._ROWS_AT_A_TIME", 4)
    return []


def _twins(rows_seen):
    def loss(hidden, weight, target, **options):
        rows_seen.append(len(hidden))
        return kernelbook.linear_cross_entropy(hidden, weight, target, **options)

    stock = tiny(use_cache=False)
    patched = copy.deepcopy(stock)
    hf.patch(patched, **only() | {"loss": loss})
    return stock, patched


def _batch(n_counted, ignore_index=-100):
    ids = tokens(2, 12)
    labels = ids.flatten().clone()
    scattered = torch.arange(1, 25, device=DEVICE) * 7 % 24
    labels[scattered[n_counted:]] = ignore_index
    return {"input_ids": ids, "labels": ids, "shift_labels": labels.view(2, 12)}


@pytest.mark.parametrize(("n_counted", "n_rows"), [(1, 4), (8, 8), (9, 12), (21, 24)])
def test_only_the_rows_that_count_are_multiplied(n_counted, n_rows, rows_seen):
    assert_same_step(*_twins(rows_seen), **_batch(n_counted))
    assert rows_seen == [n_rows]


def test_another_ignore_index_and_accumulated_gradients(rows_seen):
    batch = _batch(5, ignore_index=0)
    assert_same_step(*_twins(rows_seen), **batch, ignore_index=0, num_items_in_batch=11)
    assert rows_seen == [8]


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 3}], ids=["mean", "sum"])
def test_a_batch_with_no_labels_that_count(options, rows_seen):
    batch = _batch(0)
    expected, actual = (step(model, **batch, **options) for model in _twins(rows_seen))
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert rows_seen == [4]


def test_a_compiled_graph_takes_every_row(rows_seen):
    stock, patched = _twins(rows_seen)
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="eager")
    assert_same_step(stock, patched, **_batch(5))
    assert rows_seen == [24]


@pytest.mark.gpu
def test_a_cuda_graph_takes_every_row(rows_seen):
    (stock, patched), batch = _twins(rows_seen), _batch(5)
    hidden = torch.randn(2, 12, 32, device=DEVICE, requires_grad=True)

    def loss_of(model, labels):
        return model.loss_function(model.lm_head(hidden), None, 50, shift_labels=labels)

    loss_of(patched, batch["input_ids"])  # which compiles the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = loss_of(patched, batch["shift_labels"])
    batch["shift_labels"].copy_(batch["input_ids"])
    graph.replay()
    assert_same(loss, loss_of(stock, batch["shift_labels"]))
    assert rows_seen == [24, 24]
