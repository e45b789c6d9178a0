"""What the training jobs share: a step, the contenders that take it, and its check."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelbook.bench._case import FASTEST_PEER, Case, Contender, Shape, Target
from kernelbook.bench.cases._llama import (
    SharedLlama,
    Size,
    keep_no_activations,
    patched,
    with_liger,
)
from kernelbook.bench.cases.common import BF16, liger
from kernelbook.runtime import DEVICE
from kernelbook.testing import assert_close

Batch = dict[str, Tensor]  # a model's keywords
Outcome = tuple[Tensor, ...]  # the loss, and the gradients that are checked
IGNORED = -100


def optimizer_for(llama: SharedLlama) -> torch.optim.AdamW:
    """At a rate of zero, AdamW does all its work, and every contender sees the same weights."""
    trained = [parameter for parameter in llama.stock.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=0.0, fused=True)


def text_batch(batch: int, length: int, vocab: int) -> Batch:
    ids = torch.randint(vocab, (batch, length), device=DEVICE)
    return {"input_ids": ids, "labels": ids}


def text_inputs(batch: int, length: int, **size: int) -> tuple:
    llama = SharedLlama(**size)
    return text_batch(batch, length, size["vocab"]), llama, optimizer_for(llama)


def loss_of(model: Any, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).loss


def update(loss: Tensor, llama: SharedLlama, optimizer: Any) -> Outcome:
    """The rest of a step, once the parameters have their gradients."""
    optimizer.step()
    gradients = [llama.stock.get_parameter(name).grad for name in llama.checked]
    optimizer.zero_grad()
    return loss.detach().bfloat16(), *gradients


def train(model: Any, batch: Batch, llama: SharedLlama, optimizer: Any) -> Outcome:
    loss = loss_of(model, batch)
    loss.backward()
    return update(loss, llama, optimizer)


def stock_step(batch: Batch, llama: SharedLlama, optimizer: Any) -> Outcome:
    return train(llama.stock, batch, llama, optimizer)


def patched_step(batch: Batch, llama: SharedLlama, optimizer: Any) -> Outcome:
    return train(llama.variant("ours", patched), batch, llama, optimizer)


def liger_step(batch: Batch, llama: SharedLlama, optimizer: Any, fused: bool = True) -> Outcome:
    change = functools.partial(
        with_liger, fused_linear_cross_entropy=fused, cross_entropy=not fused
    )
    model, private = llama.variant(("Liger", fused), change)
    with private.in_force():
        return train(model, batch, llama, optimizer)


def _compiled_by_layer(model: Any) -> Any:
    """The layers share one graph, which saves minutes of compiling.

    And a model that is compiled whole always gives SDPA a mask, which rules out its fastest kernel.
    """
    torch.compiler.reset()  # past eight shapes, torch.compile would quietly run eagerly
    llama = model.get_base_model() if hasattr(model, "peft_config") else model
    for module in (*llama.model.layers, llama.model.norm):
        module.compile(dynamic=False)
    llama.loss_function = torch.compile(llama.loss_function, dynamic=False)
    return model


def _compiled_step(batch: Batch, llama: SharedLlama, optimizer: Any) -> Outcome:
    return train(llama.variant("compiled", _compiled_by_layer), batch, llama, optimizer)


STOCK = Contender("stock", stock_step, "peer")
OURS = Contender("ours", patched_step, "ours", requires="transformers")
LIGER = liger(liger_step)
# With few tokens the logits are small, and Liger's loss can be faster if it stores them.
LIGER_UNFUSED = Contender(
    "Liger, unfused loss",
    functools.partial(liger_step, fused=False),
    "peer",
    requires="liger_kernel",
)
COMPILED = Contender("torch.compile", _compiled_step, "peer")


def _exact_outcome(batch: Batch, llama: SharedLlama) -> Outcome:
    model = llama.in_fp32().requires_grad_(False)
    keep_no_activations(model)
    wanted = [model.get_parameter(name).requires_grad_() for name in llama.checked]
    counted = (batch["labels"][:, 1:] != IGNORED).sum()
    loss = torch.zeros((), device=DEVICE)
    for row in range(len(batch["labels"])):  # one at a time, to fit
        one = {key: value[row : row + 1] for key, value in batch.items()}
        share = loss_of(model, {**one, "num_items_in_batch": counted})
        share.backward()
        loss += share.detach()
    return loss, *(parameter.grad for parameter in wanted)


def checker_of(
    batch: Batch, llama: SharedLlama, stock: Callable[[], Outcome]
) -> Callable[[Outcome], None]:
    exact, names = _exact_outcome(batch, llama), ("loss", *llama.checked)
    gc.collect()  # the copy in fp32 must be gone before anything else runs
    torch.cuda.empty_cache()
    plain = stock()

    def check(result: Outcome) -> None:
        for arguments in zip(result, exact, plain, names, strict=True):
            assert_close(*arguments)

    return check


def _step_checker(batch: Batch, llama: SharedLlama, optimizer: Any) -> Callable[[Outcome], None]:
    return checker_of(batch, llama, functools.partial(stock_step, batch, llama, optimizer))


def flops_for(lengths: Sequence[int], size: Size, products: int = 3) -> int:
    """Each weight is in a product forward, one for its input's gradient, and one for its own."""
    attention = sum(7 * size.attention_flops(length) // 2 for length in lengths)
    return 2 * products * sum(lengths) * size.weights + attention


def _flops(batch: int, length: int, **size: int) -> int:
    return flops_for([length] * batch, Size.of(size))


def _bytes(**shape: int) -> int:
    """Each pass reads the weights, and AdamW reads four tensors of their size and writes three."""
    return 10 * BF16 * Size.of(shape).weights


def _footprint(batch: int, length: int, **shape: int) -> int:
    """The stock model's, which is the most."""
    size = Size.of(shape)
    return batch * length * (64 * size.layers * size.hidden + 16 * size.vocab) + 12 * size.weights


def job(name: str, title: str, shape: Shape, *, needed: float, goal: float, **fields: Any) -> Case:
    """A case of one shape, and its row of the scoreboard. Most train every weight on plain text."""
    usual = {"inputs": text_inputs, "reference": stock_step, "checker": _step_checker}
    return Case(
        name=name,
        title=title,
        sweep=[shape],
        axis="batch",
        short=[shape["batch"]],
        shrink=["layers", "vocab"],
        footprint=_footprint,
        clock="step",
        targets=[Target(name, shape["batch"], needed, goal, peak_within=FASTEST_PEER)],
        **{**usual, "bytes": _bytes, "flops": _flops, **fields},
    )


def chat_lengths(rows: int, longest: int) -> list[int]:
    """Evenly spread, from an eighth of the longest."""
    return torch.linspace(longest // 8, longest, rows).round().int().tolist()


def padded_batch(rows: Sequence[Tensor]) -> Batch:
    def pad(tensors: Sequence[Tensor], value: int) -> Tensor:
        padded = torch.nn.utils.rnn.pad_sequence(list(tensors), True, value)
        return padded.to(DEVICE)

    mask = pad([torch.ones_like(row) for row in rows], 0)
    return {"input_ids": pad(rows, 0), "attention_mask": mask, "labels": pad(rows, IGNORED)}
