"""TRL's SFTTrainer on chats of uneven length. One call is an epoch of a few steps."""

import functools
import queue
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelbook import hf
from kernelbook.bench._case import Contender
from kernelbook.bench.cases import _training
from kernelbook.bench.cases._llama import (
    LLAMA_1B,
    PrivateGlobals,
    SharedLlama,
    Size,
    made_up_tokenizer,
    needed,
)
from kernelbook.bench.cases._training import Outcome
from kernelbook.bench.cases.common import BF16, liger
from kernelbook.runtime import DEVICE


@dataclass(frozen=True)
class _Chats:
    rows: list[Tensor]
    batch: int
    tokenizer: Any


def _inputs(batch: int, length: int, steps: int, **size: int) -> tuple:
    needed("trl")
    lengths = _training.chat_lengths(steps * batch, length)
    shuffled = [lengths[i] for i in torch.randperm(len(lengths))]
    rows = [torch.randint(2, size["vocab"], (n,)) for n in shuffled]
    return _Chats(rows, batch, made_up_tokenizer(size["vocab"])), SharedLlama(**size)


def _trainer(model: Any, chats: _Chats, folder: str, use_liger: bool) -> Any:
    trl = needed("trl")
    arguments = trl.SFTConfig(
        folder,
        per_device_train_batch_size=chats.batch,
        use_liger_kernel=use_liger,
        # So that every epoch of every contender sees the same weights and the same batches,
        learning_rate=0.0,
        train_sampling_strategy="sequential",
        # and that it goes on for as long as it is wanted, and leaves nothing behind.
        num_train_epochs=10**6,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
    )
    data = needed("datasets").Dataset.from_dict({"input_ids": [r.tolist() for r in chats.rows]})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=chats.tokenizer)
    trainer.remove_callback(needed("transformers").PrinterCallback)
    return trainer


class _Stopped(Exception):
    """Leaves a trainer's loop at once."""


def _train(trainer: Any, checked: tuple[str, ...], orders: queue.Queue, ends: queue.Queue) -> None:
    """Runs the trainer's own loop. After each epoch it reports, and waits to be told to go on."""
    training_step = trainer.training_step
    last: list[Tensor] = []

    def noting_step(*args: Any, **kwargs: Any) -> Tensor:
        loss = training_step(*args, **kwargs)
        # Copies, as the trainer is about to clip them.
        last[:] = loss.bfloat16(), *(trainer.model.get_parameter(n).grad.clone() for n in checked)
        return loss

    class Pause(needed("transformers").TrainerCallback):  # type: ignore[misc]
        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            ends.put(tuple(last))
            if orders.get() == "stop":
                raise _Stopped

    trainer.training_step = noting_step
    trainer.add_callback(Pause())
    try:
        orders.get()
        trainer.train()
    except _Stopped:
        pass
    except Exception as error:
        ends.put(error)


class _Epochs:
    """A trainer that runs one more epoch at each call.

    Its loop has a thread of its own, since calling `train` again would time its setting up too.
    """

    def __init__(self, model: Any, chats: _Chats, checked: tuple[str, ...], name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(model, chats, folder, use_liger=name == "Liger")
        if name == "ours":
            hf.patch(trainer.model)
        self._orders: queue.Queue[str] = queue.Queue()
        self._ends: queue.Queue[Outcome | Exception] = queue.Queue()
        self._private = PrivateGlobals()
        arguments = (trainer, checked, self._orders, self._ends)
        thread = threading.Thread(target=_train, name="SFTTrainer", args=arguments, daemon=True)
        thread.start()
        weakref.finalize(self, _stop, thread, self._orders)

    def __call__(self) -> Outcome:
        """The outcome of the epoch's last step."""
        with self._private.in_force():
            self._orders.put("go on")
            end = self._ends.get()
        if isinstance(end, Exception):
            self._ends.put(end)  # the thread has gone, so a later call must fail too
            raise end
        return end


def _stop(thread: threading.Thread, orders: queue.Queue) -> None:
    orders.put("stop")
    if thread is not threading.current_thread():
        thread.join()


def _epoch(chats: _Chats, llama: SharedLlama, name: str) -> Outcome:
    return llama.variant(name, lambda twin: _Epochs(twin, chats, llama.checked, name))()


_stock_epoch = functools.partial(_epoch, name="stock")


def _checker(chats: _Chats, llama: SharedLlama) -> Callable[[Outcome], None]:
    last_batch = _training.padded_batch(chats.rows[-chats.batch :])
    return _training.checker_of(last_batch, llama, functools.partial(_stock_epoch, chats, llama))


def _flops(batch: int, length: int, steps: int, **size: int) -> int:
    return _training.flops_for(_training.chat_lengths(steps * batch, length), Size.of(size))


BENCHMARKS = [
    _training.job(
        "trl-sft",
        "Two steps of TRL's SFTTrainer on chats",
        {"batch": 8, "length": 1024, "steps": 2, **LLAMA_1B},  # its default batch and longest row
        needed=1.3,
        goal=2.0,
        contenders=[
            Contender("stock", _stock_epoch, "peer", requires="trl"),
            Contender(
                "ours", functools.partial(_epoch, name="ours"), "ours", requires="transformers"
            ),
            liger(functools.partial(_epoch, name="Liger")),
        ],
        inputs=_inputs,
        reference=_stock_epoch,
        checker=_checker,
        flops=_flops,
        bytes=lambda steps, **shape: steps * 10 * BF16 * Size.of(shape).weights,
    ),
]
