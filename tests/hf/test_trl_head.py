"""Our head stands in for TRL's in one model, and says so when it cannot."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch

import kernelbook
from kernelbook import hf
from kernelbook.hf import trl_head, unpadding
from tests.hf.models import VOCAB, assert_same, counting_launches, mask_of, only, tiny, tokens

trl, utils = pytest.importorskip("trl"), pytest.importorskip("trl.trainer.utils")
accelerate = pytest.importorskip("accelerate")

OUTPUTS = ("log_probs", "entropy", "mean_logits", "is_top1")


def _twins(model=None, switches=None, **options):
    stock = model or tiny()
    patched = copy.deepcopy(stock)
    for model in (stock, patched):
        utils.add_fused_lm_head(model, **{"outputs": OUTPUTS} | options)
    return stock, patched, hf.patch(patched, **only("loss") | (switches or {}))


def _step(model, ids, labels=None, **inputs):
    model.zero_grad()
    output = model(ids, labels=ids if labels is None else labels, fused_lm_head=True, **inputs)
    (output.loss + 0.1 * output.entropy.sum()).backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return {name: value.detach().float() for name, value in output.items()} | gradients


def _runs_ours(model):
    with counting_launches() as counts:
        _step(model, tokens())
    return "logprobs" in counts


@pytest.mark.parametrize("ignored", [slice(0), slice(0, 6), slice(None)], ids=str)
def test_every_output_and_gradient_equals_trls(ignored):
    stock, patched, report = _twins(temperature=0.7)
    ids = tokens()
    labels = ids.clone()
    labels[:, 1::2] = stock(ids).logits.argmax(-1)[:, :-1:2]
    labels[:, ignored] = -100
    expected = _step(stock, ids, labels)
    assert expected["is_top1"].any() == (labels != -100).any()
    assert_same(_step(patched, ids, labels), expected)
    assert report.last_call().ran["loss"] == ("lm_head", "the model")


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("more", [(), ("log_sum_sq_probs",)], ids=["our head", "TRL's head"])
def test_a_padded_batch_runs_on_its_real_tokens(more, shifted, monkeypatch):
    monkeypatch.setattr(unpadding, "_TOKENS_AT_A_TIME", 4)
    stock, patched, report = _twins(switches={"attention": True}, outputs=(*OUTPUTS, *more))
    ids, mask = tokens(3, 9), mask_of("001111100", "111111111", "000011000")
    labels = ids.masked_fill(mask == 0, -100)
    inputs = {"attention_mask": mask} | ({"shift_labels": labels} if shifted else {})
    assert_same(_step(patched, ids, labels, **inputs), _step(stock, ids, labels, **inputs))
    assert report.last_call().ran["unpad"]
    with torch.no_grad():  # as for a reference model
        outs = [m.eval()(ids, mask, labels=labels, fused_lm_head=True) for m in (patched, stock)]
    assert_same(*(out.log_probs for out in outs))
    assert report.last_call().ran["unpad"]


def test_ignored_rows_cost_no_product():
    _, patched, _ = _twins()
    labels = (ids := tokens(2, 9)).clone()
    labels[:, :6] = -100
    with mock.patch.object(trl_head, "score_tokens", wraps=trl_head.score_tokens) as op:
        patched(ids, labels=labels, fused_lm_head=True)
    assert len(op.call_args.args[0]) == 2 * 3


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_only_the_patched_model_changes_and_only_until_it_is_unpatched(mixed_precision):
    before = dict(vars(utils))
    stock, patched, _ = _twins()
    if mixed_precision:
        _wrap_as_accelerate_does(patched)
    assert _runs_ours(patched)
    assert not _runs_ours(stock)
    assert all(vars(utils)[name] is value for name, value in before.items())
    hf.unpatch(patched)
    assert not _runs_ours(patched)
    hf.patch(patched, **only("loss"))
    assert _runs_ours(patched)
    hf.patch(patched, **only("norms"))
    assert not _runs_ours(patched)


def _wrap_as_accelerate_does(model):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    on_cpu = model.device.type == "cpu"
    accelerate.Accelerator(mixed_precision="bf16", cpu=on_cpu).prepare_model(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert "_original_forward" in vars(model)


def test_a_second_trainer_gets_our_head_too():
    _, patched, _ = _twins()
    utils.add_fused_lm_head(patched, outputs=OUTPUTS)
    assert _runs_ours(patched.train())


def test_a_copy_of_a_patched_model_trains_itself():
    model = tiny()
    hf.patch(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.eval() is twin
        assert model.training
        assert not twin.lm_head.training


def test_it_can_be_compiled():
    stock, patched, _ = _twins()
    ids = tokens()
    patched.compile(backend="aot_eager")
    assert_same(_step(patched, ids), _step(stock, ids))


def _assert_trls_head_runs(stock, patched, report, reason, **inputs):
    ids = tokens()
    with counting_launches() as counts:
        assert_same(_step(patched, ids, **inputs), _step(stock, ids, **inputs))
    assert "logprobs" not in counts
    assert reason in report.last_call().skipped["loss"]["the model"]


def test_an_output_that_ours_lacks():
    twins = _twins(outputs=(*OUTPUTS, "log_sum_sq_probs"))
    _assert_trls_head_runs(*twins, "asked for log_sum_sq_probs")


def test_other_words_to_score():
    score_ids = tokens()[..., None]
    _assert_trls_head_runs(*_twins(), "score_ids", score_ids=score_ids)


def test_a_head_with_a_bias():
    model = tiny()
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB, device=model.device))
    _assert_trls_head_runs(*_twins(model), "more than a product")


def test_a_function_of_your_own():
    own = functools.partial(kernelbook.linear_cross_entropy)
    _assert_trls_head_runs(*_twins(switches={"loss": own}), "your function")


def test_another_version_of_trl(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    _assert_trls_head_runs(*_twins(), "TRL 1.21.0 runs its own head")


def test_a_strangers_wrapper():
    stock, patched, _ = _twins()
    hf.unpatch(patched)
    patched.forward = torch.enable_grad()(patched.forward)
    _assert_trls_head_runs(stock, patched, hf.patch(patched), "not called")


@pytest.mark.parametrize("second_trainer", [False, True])
def test_a_copy_that_is_made_after_trl_gets_its_own_gradients(second_trainer):
    """TRL's forward still leads to the original, for any call but a fused one."""
    stock, original, _ = _twins()
    twin, ids = copy.deepcopy(original), tokens()
    if second_trainer:
        utils.add_fused_lm_head(twin, outputs=OUTPUTS)
    assert_same(_step(twin.train(), ids), _step(stock, ids))
    assert all(parameter.grad is None for parameter in original.parameters())
