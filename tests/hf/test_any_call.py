"""Whatever the mix of masks, positions, labels, caches, adapters and hooks, the stock model's loss,
logits and gradients come out.

The oracle is the stock model with a mask that is written out here, one pair of tokens at a time.
"""

import copy
import functools
import random

import pytest
import torch

from kernelbook import hf
from kernelbook.runtime import DEVICE, ON_GPU
from tests.hf.models import FAMILIES, assert_same, tiny, tokens, transformers

HOOKED = ("mlp.act_fn", "mlp.down_proj", "mlp", "input_layernorm", "self_attn.k_proj", "lm_head")
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")
ADAPTERS = (
    {}, {}, {"use_rslora": True}, {"rank_pattern": {"v_proj": 5, "up_proj": 1}},
    {"lora_bias": True}, {"use_dora": True},
)  # fmt: skip
PARTS = ("base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default")


@functools.cache
def _stock(family):
    torch.manual_seed(0)
    # Every layer has one window, so that one written-out mask serves them all.
    return tiny(family, **{"max_window_layers": 0} if family == "Qwen3" else {})


def _draw_mask(draw, length):
    match draw.choice(["ones", "left", "right", "both", "gaps"]):
        case "gaps":
            return [draw.random() < 0.7 for _ in range(length)]
        case side:
            start = draw.randrange(length // 2) if side in ("left", "both") else 0
            stop = draw.randint(length // 2, length) if side in ("right", "both") else length
            return [start <= i < stop for i in range(length)]


def _draw_documents(draw, mask, packed):
    """Each token's position and document. Padding belongs to the document before it."""
    positions, documents, position, document = [], [], -1, 0
    for real in mask:
        if real and position >= 0 and packed and draw.random() < 0.3:
            position, document = 0, document + 1
        elif real:
            position += 1
        positions.append(position if real else draw.randrange(3))
        documents.append(document)
    return positions, documents


def _written_out(mask, documents, window):
    places = range(len(mask))
    return [
        [mask[k] and documents[k] == documents[q] and 0 <= q - k < window for k in places]
        for q in places
    ]


def _models(draw, family):
    peft = pytest.importorskip("peft")
    targets, options = draw.sample(TARGETS, draw.choice([0, 0, 2, 6])), draw.choice(ADAPTERS)
    hooked_part = draw.choice(PARTS) if targets and draw.random() < 0.3 else None
    hooked, patch_first = draw.sample(HOOKED, draw.choice([0, 0, 1, 2])), draw.random() < 0.5
    for patched in (False, True):
        model = inner = copy.deepcopy(_stock(family))
        if patched and patch_first:
            hf.patch(model)
        if targets:
            torch.manual_seed(1)
            lora = peft.LoraConfig(
                r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False, **options
            )
            model = peft.get_peft_model(model, lora)
        modules = [
            inner.get_submodule(n if n == "lm_head" else f"model.layers.0.{n}") for n in hooked
        ]
        if hooked_part:
            adapted = next(m for name, m in inner.named_modules() if name.endswith(targets[0]))
            modules.append(adapted.get_submodule(hooked_part))
        for module in modules:
            module.register_forward_hook(lambda _, x, y: 0.5 * y + 0.1)
        if patched and not patch_first:
            hf.patch(model)
        yield model


def _results(model, output, reads_logits):
    loss = output.loss + (output.logits.square().mean() if reads_logits else 0)
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach(), "logits": output.logits.detach(), **gradients}


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied|lora_bias)")
@pytest.mark.parametrize("seed", range(200 if ON_GPU else 40))
def test_the_patch_changes_nothing_but_what_documents_see(seed, monkeypatch):
    monkeypatch.setattr("kernelbook.hf.loss._ROWS_AT_A_TIME", 2)  # or no batch here would lose any
    draw = random.Random(seed)
    family = draw.choice(list(FAMILIES))
    stock, patched = _models(draw, family)
    torch.manual_seed(seed)
    n_rows, length = draw.randint(1, 3), draw.randint(6, 12)
    padded, packed = draw.random() < 0.6, draw.random() < 0.5
    n_cached = draw.choice([0, 0, draw.randint(1, length - 3)])
    masks = [_draw_mask(draw, length) if padded else [True] * length for _ in range(n_rows)]
    for mask in masks if packed and n_cached else ():
        # The second call's first position must be able to say whose the cache is.
        mask[: n_cached + 1] = [*sorted(mask[:n_cached]), True]
    positions, documents = zip(*(_draw_documents(draw, m, packed) for m in masks), strict=True)
    window = FAMILIES[family].get("sliding_window", length)
    matrix = [_written_out(*row, window) for row in zip(masks, documents, strict=True)]
    mask, positions, matrix = (torch.tensor(x, device=DEVICE) for x in (masks, positions, matrix))

    ids = tokens(n_rows, length)
    labels = ids.masked_fill(torch.rand(ids.shape, device=DEVICE) < draw.choice([0, 0.5]), -100)
    labels[:, -1] = ids[:, -1]
    options = {"num_items_in_batch": 7} if draw.random() < 0.3 else {}
    reads_logits = draw.random() < 0.3
    if not padded and draw.random() < 0.5:
        mask = None

    cache = transformers.DynamicCache() if n_cached or draw.random() < 0.5 else None
    for start, stop in [(0, n_cached)] * bool(n_cached) + [(n_cached, length)]:
        output = patched(
            ids[:, start:stop], None if mask is None else mask[:, :stop].long(),
            positions[:, start:stop], cache, labels=labels[:, start:stop],
            use_cache=cache is not None, **options,
        )  # fmt: skip
    # Only the last call's loss counts, but its gradient flows back through the cache.
    expected = stock(
        ids, matrix[:, None], positions, labels=labels[:, n_cached:],
        logits_to_keep=length - n_cached, **options,
    )  # fmt: skip
    results = _results(patched, output, reads_logits), _results(stock, expected, reads_logits)
    # If each query that counts sees one key, q's gradient is 0, and both hold only rounding errors.
    assert_same(*results, noise=1e-7)
