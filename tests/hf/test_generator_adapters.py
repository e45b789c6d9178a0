"""A Generator gives the text that PEFT's own `generate` does."""

import copy

import pytest
import torch

from kernelbook import hf
from kernelbook.runtime import DEVICE
from tests.hf.generating import NEW, PROMPT, loaded, own_tokens, twins

peft = pytest.importorskip("peft")


def _lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False,
        lora_alpha=64, **options,
    )  # fmt: skip


def _adapted(model, config):
    torch.manual_seed(2)
    return peft.get_peft_model(model, copy.copy(config)).to(DEVICE).eval()


def test_an_adapter_can_be_switched_off_and_merged():
    stock, patched = (_adapted(model, _lora(lora_dropout=0.5)) for model in twins())
    generator, count = hf.Generator(patched.train(), max_length=64), NEW // 2
    expected = own_tokens(stock, [PROMPT], count)
    assert generator.generate([PROMPT], count) == expected
    with patched.disable_adapter():
        assert generator.generate([PROMPT], count) == own_tokens(loaded(), [PROMPT], count)
    patched.merge_adapter()
    assert generator.generate([PROMPT], count) == expected != own_tokens(loaded(), [PROMPT], count)


@pytest.mark.parametrize("use_cache", [True, False])
def test_an_activated_lora_starts_at_its_invocation(use_cache):
    config, prompts = _lora(alora_invocation_tokens=[7, 8]), [[3, 4, 7, 8, 5], PROMPT]
    stock, patched = (_adapted(model, config) for model in twins(use_cache=use_cache))
    new = hf.Generator(patched, max_length=64, max_batch=3).generate(prompts, NEW)
    assert new == own_tokens(stock, prompts)
    invoked, plain = own_tokens(loaded(), prompts)
    assert new[0] != invoked
    assert new[1] == plain


def test_x_lora_mixes_its_experts(tmp_path):
    experts = {name: str(tmp_path / name) for name in "01"}
    for name, folder in experts.items():
        base = loaded()
        torch.manual_seed(int(name))
        peft.get_peft_model(base, _lora()).save_pretrained(folder)
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=32, adapters=experts)
    stock, patched = (_adapted(model, config) for model in twins(use_cache=False))
    new = hf.Generator(patched, max_length=8).generate([PROMPT], 4)
    assert new == own_tokens(stock, [PROMPT], 4) != own_tokens(loaded(), [PROMPT], 4)


def test_learned_prompts_are_refused():
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt or prefix tuning"):
        hf.Generator(peft.get_peft_model(twins()[1], tuning), max_length=8)
