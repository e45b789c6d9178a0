"""TRL's trainers take the same steps with a patched model as with a stock one."""

import pytest
import torch

from kernelbook import hf
from kernelbook.bench.cases._llama import made_up_tokenizer
from kernelbook.runtime import DEVICE, ON_GPU
from tests.hf.models import VOCAB, assert_same, counting_launches, tiny, transformers

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

TEXTS = ["w5 w6 w7 w8 w9 w10", "w11 w12", "w13 w14 w15 w16", "w17 w18 w19"]
PROMPTS = ["w20 w21 w22", "w23", "w24 w25", "w26 w27 w28 w29"]


@pytest.fixture(autouse=True)
def _small_batches_are_unpadded_too(monkeypatch):
    monkeypatch.setattr("kernelbook.hf.unpadding._TOKENS_AT_A_TIME", 1)


def _sft(model, **options):
    data = datasets.Dataset.from_dict({"text": TEXTS})
    arguments = trl.SFTConfig(**options)
    return trl.SFTTrainer(
        model, arguments, train_dataset=data, processing_class=made_up_tokenizer(VOCAB)
    )


def _packed_sft(model, **options):
    return _sft(model, packing=True, max_length=10, **options)


def _dpo(model, **options):
    answers = [f" {text}" for text in TEXTS]
    rows = {"prompt": PROMPTS, "chosen": answers, "rejected": answers[::-1]}
    data, arguments = datasets.Dataset.from_dict(rows), trl.DPOConfig(**options)
    return trl.DPOTrainer(
        model, args=arguments, train_dataset=data, processing_class=made_up_tokenizer(VOCAB)
    )


def _reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def _grpo(model, **options):
    data = datasets.Dataset.from_dict({"prompt": PROMPTS})
    arguments = trl.GRPOConfig(num_generations=2, max_completion_length=3, beta=0.1, **options)
    return trl.GRPOTrainer(
        model, _reward, arguments, data, processing_class=made_up_tokenizer(VOCAB)
    )


def _two_steps(make, start, folder, when=None, adapt=lambda model: model, **more):
    """What is logged, the weights that it leads to, and the kernels that ran. `when` to patch."""
    start.save_pretrained(folder / "model")  # DPO and GRPO load their reference from here
    options = {
        "output_dir": str(folder / "run"), "max_steps": 2, "per_device_train_batch_size": 2,
        "learning_rate": 0.3, "optim": "sgd", "bf16": False, "logging_steps": 1,
        "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not ON_GPU,
        "dataloader_pin_memory": False, "pad_to_multiple_of": 2, **more,
    }  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model").to(DEVICE)
    if when == "before the trainer is built":
        hf.patch(model)
    trainer = make(adapt(model), **options)
    if when == "after":
        hf.patch(trainer.model)
    with counting_launches() as counts:
        trainer.train()
    first, second = (entry for entry in trainer.state.log_history if "loss" in entry)
    # At first the policy is its reference, so which of DPO's rewards is larger is down to rounding.
    names = [name for name in first if "time" not in name and name != "rewards/accuracies"]
    assert {"loss", "entropy", "grad_norm"} <= set(names)
    logged = {name: torch.tensor([1.0, first[name], second[name]]) for name in names}
    return logged | model.state_dict(), set(counts)


@pytest.mark.parametrize("when", ["before the trainer is built", "after"])
@pytest.mark.parametrize("make", [_sft, _packed_sft, _dpo, _grpo])
def test_two_steps_equal_the_stock_models(make, when, tmp_path):
    start = tiny(eos_token_id=1)
    expected, _ = _two_steps(make, start, tmp_path)
    results, kernels = _two_steps(make, start, tmp_path, when)
    backward = {f"{op}_backward" for op in ("rms_norm", "swiglu", "logprobs")}
    assert {*backward, "rope", "grad_kv"} <= kernels
    assert not torch.equal(results["model.norm.weight"], start.model.norm.weight)
    assert_same(results, expected)


def _with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


@pytest.mark.parametrize("when", ["before the trainer is built", "after"])
@pytest.mark.parametrize("make", [_sft, _dpo, _grpo])  # two switch adapters for their reference
def test_two_steps_of_lora_equal_pefts(make, when, tmp_path):
    start = tiny(eos_token_id=1)
    expected, _ = _two_steps(make, start, tmp_path, adapt=_with_lora)
    results, kernels = _two_steps(make, start, tmp_path, when, _with_lora)
    assert {"adapter", "adapter_backward", "logprobs_backward"} <= kernels
    assert results["model.layers.0.mlp.up_proj.lora_B.default.weight"].any()
    assert_same(results, expected)


@pytest.mark.parametrize("when", ["before the trainer is built", "after"])
def test_our_head_runs_under_mixed_precision(when, tmp_path):
    """Accelerate wraps the forward before the trainer first calls the model."""
    start = tiny(eos_token_id=1)
    expected, _ = _two_steps(_sft, start, tmp_path, bf16=True)
    results, kernels = _two_steps(_sft, start, tmp_path, when, bf16=True)
    assert "logprobs_backward" in kernels
    for name in ("loss", "entropy", "grad_norm"):
        torch.testing.assert_close(results[name], expected[name], rtol=0.03, atol=0)


def test_grpo_at_another_temperature(tmp_path):
    start = tiny(eos_token_id=1)
    expected, _ = _two_steps(_grpo, start, tmp_path, temperature=0.7)
    assert_same(_two_steps(_grpo, start, tmp_path, "after", temperature=0.7)[0], expected)
