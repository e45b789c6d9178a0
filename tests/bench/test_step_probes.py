import json
import random

import pytest

from kernelbook import hf
from kernelbook.bench.cases import _training
from kernelbook.bench.cases._trace import Kernel, kernels_in, short_name
from kernelbook.bench.cases.step_clocks import idling_between_layers
from kernelbook.bench.cases.step_timeline import pack, unpack

_NATIVE = "void at::native::vectorized_elementwise_kernel<8, at::native::"


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("_rope_kernel", "_rope_kernel"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD"),
        ("void pytorch_flash::flash_fwd_kernel<Traits<64, 128>>(Params)", "flash_fwd_kernel"),
        (f"{_NATIVE}CUDAFunctor_add<c10::BFloat16>, std::array<char*, 3ul> >", "CUDAFunctor_add"),
        (f"{_NATIVE}BinaryFunctor<float, at::native::binary_internal::MulFunctor<", "MulFunctor"),
        (f"{_NATIVE}(anonymous namespace)::silu_kernel(at::TensorIteratorBase&)", "silu_kernel"),
        (f"{_NATIVE}gpu_kernel_impl_nocast<at::native::neg_kernel_cuda(", "neg_kernel_cuda"),
        ("void at::native::reduce_kernel<512, 1, ReduceOp<float, at::native::MeanOps<", "MeanOps"),
    ],
)
def test_a_short_name_says_what_the_kernel_does(name, short):
    assert short_name(name) == short


def test_a_timeline_comes_back_from_a_trace_to_the_microsecond():
    def event(category, name, start, duration, number):
        times = {"ts": 1e12 + start, "dur": duration}
        return {"cat": category, "name": name, **times, "args": {"correlation": number}}

    events = [
        {"ph": "M", "name": "process_name"},
        event("kernel", "_rope_kernel", 40.2, 3.0, 3),
        event("cuda_runtime", "cudaLaunchKernel", 0, 4, 1),
        event("kernel", "nvjet_tst", 10.4, 20.3, 1),
        event("gpu_memset", "Memset (Device)", 29.0, 1.0, 2),
        event("cuda_driver", "cuLaunchKernelEx", 12.0, 4, 3),
    ]
    assert [tuple(kernel.values()) for kernel in unpack(pack(kernels_in(events)))] == [
        ("nvjet_tst", "matrix products", 10, 21, 0),
        ("Memset", "the rest", 29, 1, None),
        ("_rope_kernel", "norms, RoPE and SwiGLU", 40, 3, 12),
    ]


def test_the_timelines_of_four_steps_are_small_enough_to_ship():
    rng = random.Random(0)
    kernels = [
        Kernel(f"kernel_{rng.randrange(60)}", 400 * i + 9, rng.uniform(1, 399), 30 * i)
        for i in range(8000)
    ]
    assert len(json.dumps(pack(kernels), indent=1)) < 130_000


def test_idling_between_layers_changes_no_kernel():
    pytest.importorskip("transformers")
    batch, llama, optimizer = _training.text_inputs(2, 16, layers=2, hidden=64, vocab=48)
    model, idles = llama.variant("idling", lambda twin: twin), []
    report = hf.patch(model)
    _training.train(model, batch, llama, optimizer)
    without = report.last_call()
    idling_between_layers(model, lambda: idles.append(None))
    _training.train(model, batch, llama, optimizer)
    assert report.last_call() == without
    assert len(idles) == 4
