"""Qwen3's norms of q and k go inside the RoPE kernel, unless someone could tell."""

import copy

import pytest
import torch

from kernelbook import hf, reference
from kernelbook.runtime import ON_GPU
from tests.hf.models import (
    assert_same,
    assert_same_step,
    counting_launches,
    either_origin,
    labelled,
    mask_of,
    step,
    tiny,
    tokens,
)

NORMS = {f"model.layers.0.self_attn.{name}" for name in ("q_norm", "k_norm")}
FUSED = {"normed_rope": 1, "normed_rope_backward": 1}


def _twins(**switches):
    stock = tiny("Qwen3")
    stock.model.layers[0].self_attn.k_norm.variance_epsilon = 0.3
    patched = copy.deepcopy(stock)
    return stock, patched, hf.patch(patched, **switches)


def _launches(stock, patched, **inputs):
    with counting_launches() as counts:
        assert_same_step(stock, patched, **inputs or labelled(tokens()))
    return counts


def _rotations(counts):
    return {name: count for name, count in counts.items() if "rope" in name}


@either_origin
@pytest.mark.parametrize("frozen", [False, True])
def test_one_launch_each_way_and_the_report_says_that_the_norms_ran(frozen):
    stock, patched, report = _twins()
    for model in (stock, patched):
        for name in NORMS:
            model.get_submodule(name).requires_grad_(not frozen)
    counts = _launches(stock, patched)
    assert _rotations(counts) == FUSED
    assert (counts["rms_norm"], counts["column_sum"]) == (3, 3 if frozen else 4)
    assert set(report.last_call().ran["norms"]) >= NORMS


def test_a_padded_batch_and_checkpointing(monkeypatch):
    monkeypatch.setattr("kernelbook.hf.unpadding._TOKENS_AT_A_TIME", 4)
    stock, patched, report = _twins()
    patched.gradient_checkpointing_enable()
    ids, mask = tokens(2, 12), mask_of("111111111100", "111000000000")
    labels = ids.masked_fill(mask == 0, -100)
    counts = _launches(stock, patched, input_ids=ids, attention_mask=mask, labels=labels)
    assert _rotations(counts) == FUSED | {"normed_rope": 2}
    assert report.last_call().ran["unpad"]


def test_lora():
    peft = pytest.importorskip("peft")
    models = []
    for model in _twins()[:2]:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    counts = _launches(*models)
    assert _rotations(counts) == FUSED
    assert "column_sum" not in counts


def test_a_compiled_model():
    stock, patched, _ = _twins()
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    inputs = labelled(tokens())
    step(patched, **inputs)
    assert _rotations(_launches(stock, patched, **inputs)) == FUSED


def _hook(layer):
    layer.q_norm.register_forward_hook(lambda module, args, out: out * 2)


def _backward_hook(layer):
    layer.k_norm.register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,))


def _wrap(layer):
    forward = layer.k_norm.forward
    layer.k_norm.forward = lambda x: forward(x) * 2


def _replace(layer):
    layer.q_norm = torch.nn.Identity()


@pytest.mark.parametrize("change", [_hook, _backward_hook, _wrap, _replace])
def test_a_norm_that_someone_has_changed_is_called(change):
    stock, patched, _ = _twins()
    for model in (stock, patched):
        change(model.model.layers[0].self_attn)
    assert _rotations(_launches(stock, patched)) == {"rope": 2}


@pytest.mark.parametrize(
    ("switches", "rotations", "norms"),
    [
        ({"norms": False}, {"rope": 2}, 0),
        ({"norms": reference.rms_norm}, {"rope": 2}, 0),
        ({"rope": False}, {}, 5),
        ({"rope": reference.rope}, {}, 5),
    ],
)
def test_both_switches_must_hold_the_books_ops(switches, rotations, norms):
    counts = _launches(*_twins(**switches)[:2])
    assert (_rotations(counts), counts["rms_norm"]) == (rotations, norms)


def test_a_cache_holds_the_stock_keys():
    (stock, patched, _), ids = _twins(), tokens(2, 4)
    with torch.no_grad(), counting_launches() as counts:
        caches = [model(ids, use_cache=True).past_key_values for model in (patched, stock)]
    assert _rotations(counts) == {"normed_rope": 1}
    assert_same(*(cache.layers[0].keys for cache in caches))
