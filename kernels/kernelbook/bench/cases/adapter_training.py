"""One step of training LoRA adapters: a small one, a large one, and a large one on NF4."""

import functools

from kernelbook.bench.cases import _training
from kernelbook.bench.cases._adapted_llama import AdaptedLlama
from kernelbook.bench.cases._llama import LLAMA_1B, LLAMA_8B, Size
from kernelbook.bench.cases._training import COMPILED, LIGER, OURS, STOCK
from kernelbook.bench.cases._unsloth import UNSLOTH
from kernelbook.bench.cases.common import BF16


def _inputs(batch: int, length: int, nf4: bool = False, **size: int) -> tuple:
    llama = AdaptedLlama(nf4, **size)
    return _training.text_batch(batch, length, size["vocab"]), llama, _training.optimizer_for(llama)


def _flops(batch: int, length: int, **size: int) -> int:
    """A frozen weight has no gradient. The adapters' own products, under 1%, are left out."""
    return _training.flops_for([length] * batch, Size.of(size), products=2)


_job = functools.partial(
    _training.job,
    inputs=_inputs,
    flops=_flops,
    bytes=lambda **shape: 2 * BF16 * Size.of(shape).weights,  # each pass reads them
)
_LARGE = {"batch": 2, "length": 2048, **LLAMA_8B}
BENCHMARKS = [
    _job(
        "lora-small",
        "A step of LoRA on two short texts",
        {"batch": 2, "length": 512, **LLAMA_1B},
        needed=1.2,
        goal=2.0,
        contenders=[STOCK, OURS, LIGER, _training.LIGER_UNFUSED, UNSLOTH],
    ),
    _job(
        "lora-8b",
        "A step of LoRA on a Llama of 8B",
        _LARGE,
        needed=1.1,
        goal=1.4,
        contenders=[STOCK, OURS, COMPILED, LIGER, UNSLOTH],
    ),
    _job(
        "qlora-8b",
        "A step of QLoRA on a Llama of 8B",
        _LARGE,
        needed=1.05,
        goal=1.3,
        contenders=[STOCK, OURS, COMPILED, LIGER, UNSLOTH],
        inputs=functools.partial(_inputs, nf4=True),
        bytes=lambda **shape: Size.of(shape).weights,  # half a byte, in each pass
    ),
]
