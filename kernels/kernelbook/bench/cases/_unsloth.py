"""Unsloth as a peer. Importing it rewrites transformers, so it gets a process of its own.

It is timed there in one go: at 8B, its memory and the other contenders' do not fit together.
"""

import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from kernelbook.bench._case import Contender, RanApart
from kernelbook.bench.cases import _unsloth_process
from kernelbook.bench.cases._adapted_llama import LORA, AdaptedLlama
from kernelbook.bench.cases._llama import made_up_tokenizer
from kernelbook.bench.cases._training import Batch
from kernelbook.runtime import DEVICE


def _save_job(folder: Path, batch: Batch, llama: AdaptedLlama) -> None:
    llama.base.save_pretrained(folder / "model")
    made_up_tokenizer(llama.size.vocab).save_pretrained(folder / "model")
    adapters = {name: p.detach() for name, p in llama.stock.named_parameters() if p.requires_grad}
    job = {"batch": batch, "adapters": adapters, "checked": llama.checked}
    torch.save({**job, "lora": LORA, "nf4": llama.nf4}, folder / "job.pt")


def _unsloth_step(batch: Batch, llama: AdaptedLlama, optimizer: Any) -> RanApart:
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        _save_job(Path(folder), batch, llama)
        settings = {
            "HF_HUB_OFFLINE": "1",
            "UNSLOTH_DISABLE_STATISTICS": "1",  # or it reports each load to the Hub
            "UNSLOTH_COMPILE_LOCATION": str(Path(folder, "compiled")),
        }
        # Without -P, the files beside the script would hide libraries of the same names.
        command = [sys.executable, "-P", inspect.getfile(_unsloth_process.main), folder]
        child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(f"its process ended with: {child.stderr[-450:]}")
        return RanApart(**torch.load(Path(folder, "measured.pt"), map_location=DEVICE))


UNSLOTH = Contender("Unsloth", _unsloth_step, "peer", requires="unsloth")
