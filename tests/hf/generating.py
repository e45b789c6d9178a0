"""Tiny models that came from `from_pretrained`, and what their own `generate` gives."""

import tempfile

import pytest
import torch

from kernelbook import hf
from kernelbook.runtime import DEVICE, ON_GPU

transformers = pytest.importorskip("transformers")

VOCAB = 50
NEW = 40 if ON_GPU else 4
PROMPT = [3, 4, 5]


def loaded(family="Llama", layers=1, settings=None, **options):
    """The same weights every time. `settings` are saved as its generation_config."""
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=48, head_dim=16,
        num_hidden_layers=layers, num_attention_heads=2, num_key_value_heads=1,
        initializer_range=0.2, pad_token_id=0, bos_token_id=None, eos_token_id=None, **options,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(**settings or {})
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


def twins(*args, every_kernel=ON_GPU, **options):
    """A stock model and a patched one. The interpreter is quicker with only our attention."""
    stock, patched = loaded(*args, **options), loaded(*args, **options)
    hf.patch(patched, norms=every_kernel, rope=every_kernel, swiglu=every_kernel)
    return stock, patched


def own_tokens(model, prompts, count=NEW, **options):
    """The new tokens from the model's own `generate`, for one batch that is padded on the left."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=DEVICE)
    mask = (ids != 0).long()
    rows = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=count, **options)
    end = options.get("eos_token_id", model.generation_config.eos_token_id)
    return [row[: row.index(end) + 1] if end in row else row for row in rows[:, width:].tolist()]
