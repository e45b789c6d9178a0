"""One step of training every weight of a Llama: on long text, on chats, and on one short text."""

import functools
from typing import Any

import torch

from kernelbook import hf
from kernelbook.bench._case import Contender
from kernelbook.bench.cases import _training
from kernelbook.bench.cases._llama import LLAMA_1B, SharedLlama, Size
from kernelbook.bench.cases._training import COMPILED, LIGER, OURS, STOCK, Batch, Outcome, job

KERNELS = ("norms", "rope", "swiglu", "attention", "loss")
LARGE = {"batch": 8, "length": 2048, **LLAMA_1B}
SMALL = {"batch": 1, "length": 512, **LLAMA_1B}


def _partly_patched_step(
    batch: Batch, llama: SharedLlama, optimizer: Any, kernels: tuple[str, ...]
) -> Outcome:
    def change(model: Any) -> Any:
        hf.patch(model, **{kernel: kernel in kernels for kernel in KERNELS})
        return model

    return _training.train(llama.variant(kernels, change), batch, llama, optimizer)


def _with_kernels_up_to(kernel: str) -> Contender:
    so_far = KERNELS[: KERNELS.index(kernel) + 1]
    function = functools.partial(_partly_patched_step, kernels=so_far)
    return Contender(f"+ {kernel}", function, "step", requires="transformers")


def _chat_inputs(batch: int, length: int, **size: int) -> tuple:
    llama = SharedLlama(**size)
    rows = [torch.randint(size["vocab"], (n,)) for n in _training.chat_lengths(batch, length)]
    chats = _training.padded_batch(rows)
    for labels, row in zip(chats["labels"], rows, strict=True):
        labels[: len(row) // 2] = _training.IGNORED
    return chats, llama, _training.optimizer_for(llama)


def _chat_flops(batch: int, length: int, **shape: int) -> int:
    """Padding needs none, and the last layer needs none for a token with no label."""
    size, lengths = Size.of(shape), _training.chat_lengths(batch, length)
    unlabelled = sum(n // 2 for n in lengths)
    return _training.flops_for(lengths, size) - 6 * unlabelled * size.vocab * size.hidden


BENCHMARKS = [
    job(
        "train-step",
        "One training step of a Llama",
        LARGE,
        needed=1.1,
        goal=1.25,
        contenders=[STOCK, *map(_with_kernels_up_to, KERNELS[:-1]), OURS, COMPILED, LIGER],
    ),
    job(
        "train-chat",
        "A training step on padded chats",
        {"batch": 16, "length": 1024, **LLAMA_1B},
        needed=1.6,
        goal=2.0,
        contenders=[STOCK, OURS, COMPILED, LIGER],
        inputs=_chat_inputs,
        flops=_chat_flops,
    ),
    job(
        "train-small",
        "A training step on one short text",
        SMALL,
        needed=1.15,
        goal=1.8,
        contenders=[STOCK, OURS, LIGER, _training.LIGER_UNFUSED],
    ),
]
