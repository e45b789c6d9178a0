"""A patched model learns what the stock one does, with the tools that people train with."""

import copy
import functools
import importlib
import inspect
import math
import sys

import pytest
import torch

from kernelbook import hf, packing, testing
from kernelbook.runtime import DEVICE, ON_GPU
from tests.helpers import run_python
from tests.hf.models import (
    FAMILIES,
    VOCAB,
    assert_same,
    assert_same_step,
    counting_launches,
    either_origin,
    is_unread,
    labelled,
    mask_of,
    only,
    step,
    tiny,
    tokens,
    transformers,
    twins,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_first_step_gradients_match(family):
    assert_same_step(*twins(family, layers=2), **labelled(tokens()))


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_bf16_gradients_meet_the_error_rule(weights):
    exact = tiny("Qwen3", hidden_size=64, initializer_range=0.05).bfloat16().float()
    inputs = labelled(tokens(2, 32))
    stock, patched = (copy.deepcopy(exact).to(weights) for _ in range(2))
    hf.patch(patched)
    results = []
    for model in (patched, exact, stock):
        with torch.autocast(
            DEVICE, torch.bfloat16, weights == torch.float32 and model is not exact
        ):
            loss = model(**inputs).loss
        assert loss.dtype == torch.float32
        loss.backward()
        results.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    testing.assert_close(*results)


def _curve(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for ids in batches:
        losses.append(step(model, **labelled(ids))["loss"])
        optimizer.step()
    return torch.stack(losses)


def test_the_loss_curve_matches():
    batches = [tokens()] * 5
    stock, patched = (_curve(model, batches) for model in twins())
    assert stock[-1] < 0.7 * stock[0]
    assert_same(patched, stock)


@pytest.mark.parametrize(
    ("kernel", "module", "launcher"),
    [
        ("norms", "rms_norm", "_rms_norm_backward"),
        ("rope", "rope", "_rope"),
        ("swiglu", "swiglu_linear", "_swiglu_linear_backward"),
        ("attention", "attention.op", "_attention_backward"),
        ("loss", "linear_cross_entropy", "_scale"),
    ],
)
def test_a_broken_backward_pass_is_caught(kernel, module, launcher, monkeypatch):
    module = importlib.import_module(f"kernelbook.ops.{module}")
    sound = getattr(module, launcher)

    def one_percent_out(*args):
        result = sound(*args)
        if torch.is_grad_enabled():  # RoPE's launcher serves the forward pass too
            return result
        return (1.01 * result[0], *result[1:]) if isinstance(result, tuple) else 1.01 * result

    monkeypatch.setattr(module, launcher, one_percent_out)
    stock, ids = tiny(), tokens()
    patched = copy.deepcopy(stock)
    hf.patch(patched, **only(kernel))
    with pytest.raises(AssertionError, match=r"not close[\s\S]*weight"):
        assert_same_step(stock, patched, **labelled(ids))
    actual, expected = _curve(patched, [ids] * 3), _curve(stock, [ids] * 3)
    assert_same(actual[0], expected[0])
    with pytest.raises(AssertionError, match="not close"):
        assert_same(actual, expected)


@either_origin
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_the_kernels_again(reentrant):
    stock, patched = twins()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    mask, ids = mask_of("111111100", "111111111"), tokens()
    with counting_launches() as counts:
        assert_same_step(stock, patched, **labelled(ids), attention_mask=mask)
    assert (counts["attention"], counts["rope"]) == (4, 3)


def test_checkpointing_does_not_repeat_a_layers_last_product(monkeypatch):
    _, patched = twins()
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    loss = patched(**labelled(tokens())).loss
    linear, finished = torch.nn.functional.linear, []

    def noted(x, weight, bias=None):
        out = linear(x, weight, bias)  # which raises, once all that is needed has been saved
        finished.append(weight)
        return out

    monkeypatch.setattr(torch.nn.functional, "linear", noted)
    monkeypatch.setattr(sys.modules["kernelbook.ops.swiglu_linear"], "plain_product", None)
    loss.backward()
    for layer in patched.model.layers:
        assert any(weight is layer.mlp.up_proj.weight for weight in finished)
        assert not any(weight is layer.mlp.down_proj.weight for weight in finished)


@either_origin
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("head", [False, True], ids=["frozen head", "adapted head"])
def test_peft_lora(order, head):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "gate_proj", "down_proj"] + ["lm_head"] * head
    models, base = [], tiny()
    for patched in (False, True):
        model = copy.deepcopy(base)
        if patched and order == "before":
            hf.patch(model)
        torch.manual_seed(1)
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=4, target_modules=targets, init_lora_weights=False
        )
        models.append(peft.get_peft_model(model, lora))
        if patched and order == "after":
            assert ("lm_head" in hf.patch(models[-1]).replaced["loss"]) != head
    with counting_launches() as counts:
        assert_same_step(*models, **labelled(tokens()))
    assert counts["swiglu_backward"] == counts["grad_kv"] == counts["cross_entropy"] == 1
    assert is_unread(models[1](**labelled(tokens())).logits) != head


def _trainer(model, folder, **options):
    pytest.importorskip("accelerate")
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 50, (n,), generator=generator) for n in (9, 3, 4, 12)]
    data = [{"input_ids": row.tolist()} for row in rows]
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        learning_rate=0.3, optim="sgd", max_grad_norm=0, logging_steps=1, save_strategy="no",
        report_to=[], disable_tqdm=True, use_cpu=not ON_GPU, dataloader_pin_memory=False, **options,
    )  # fmt: skip
    collate = transformers.DataCollatorWithFlattening()
    return transformers.Trainer(model, arguments, collate, data, data[:2])


def test_the_trainer_accumulates_gradients_as_for_the_stock_model(tmp_path):
    results = []
    for model in twins(use_cache=False):
        trainer = _trainer(model, tmp_path)
        assert trainer.model_accepts_loss_kwargs
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        losses.append(trainer.evaluate()["eval_loss"])
        results.append({"losses": torch.tensor(losses), **model.state_dict()})
    assert_same(results[1], results[0])


def test_unpatch_works_inside_accelerates_autocast_wrapper():
    accelerate = pytest.importorskip("accelerate")
    model, ids = tiny(), tokens()
    hf.patch(model, **only("loss"))
    model.forward = accelerate.utils.convert_outputs_to_fp32(model.forward)
    assert is_unread(model(ids, labels=ids).logits)
    hf.unpatch(model)
    with counting_launches() as counts:
        assert not is_unread(model(ids, labels=ids).logits)
    assert not counts
    hf.patch(model, **only("loss"))
    assert is_unread(model(ids, labels=ids).logits)


def test_a_copy_has_its_own_weights_after_training_in_bf16(tmp_path):
    stock, model = twins(use_cache=False)
    trainer = _trainer(model, tmp_path, bf16=True)
    try:
        model = trainer.accelerator.prepare(model)
    finally:
        trainer.accelerator.state._reset_state(True)  # or later trainers would be in bf16 too
    assert "attention_mask" in inspect.signature(model.forward).parameters
    prompt = tokens(1, 3)
    expected = stock.generate(prompt, max_new_tokens=2, do_sample=False)[:, 3:].tolist()
    assert hf.Generator(model, max_length=8).generate(prompt, 2) == expected

    for change in (lambda model: None, functools.partial(hf.patch, **only("loss")), hf.unpatch):
        change(model)
        twin = copy.deepcopy(model)
        twin.lm_head.weight.data.zero_()
        output = twin(prompt, labels=prompt)
        assert output.loss.item() == pytest.approx(math.log(VOCAB))
        assert is_unread(output.logits) == (change is not hf.unpatch)


def test_label_smoothing_sees_the_same_labels_as_the_loss():
    inputs = hf.model_inputs(packing.pack([[1, 2, 3], [4, 5]], total_length=8).to(DEVICE))
    output = tiny()(**inputs)
    smoother = transformers.trainer_pt_utils.LabelSmoother(epsilon=0.0)
    assert_same(smoother(output, inputs["labels"], shift_labels=True), output.loss)


@pytest.mark.parametrize(
    "batch", ["dense", "padded", "packed", "packed by position", "checkpointed"]
)
def test_compiles_to_one_graph_that_launches_our_kernels(batch):
    (stock, patched), inputs = twins(use_cache=False), labelled(tokens())
    if batch == "padded":
        inputs["attention_mask"] = mask_of("110111100", "011111111")
    elif batch != "dense":
        inputs = hf.model_inputs(packing.pack([[1, 2, 3, 4], [5, 6, 7]]).to(DEVICE))
    if batch == "packed by position":
        del inputs["cu_seq_lens_q"], inputs["cu_seq_lens_k"]
    if batch == "checkpointed":
        patched.gradient_checkpointing_enable({"use_reentrant": False})
        patched.disable_input_require_grads()  # transformers' hook for that breaks any graph
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    assert_same_step(stock, patched, **inputs)
    with counting_launches() as counts:
        step(patched, **inputs)
    assert {"rms_norm", "rope", "swiglu_again", "cross_entropy"} <= set(counts)
    assert ("grad_kv" in counts) == (batch != "padded")


def test_ddp_and_fsdp2_in_two_processes(tmp_path):
    pytest.importorskip("peft")
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = run_python("-m", "tests.hf.two_processes", tmp_path / "meeting", **variables)
    assert (result.stdout.count("_ddp"), result.stdout.count("_fsdp")) == (6, 6)
