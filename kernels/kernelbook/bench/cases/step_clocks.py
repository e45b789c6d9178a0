"""Why the same matrix products take longer in a faster step: the GPU's clock and its power.

The controls are the patched step, slowed to the stock step's pace by idling. If the products speed
up again, then what slowed them was how closely they were packed, and not which kernels ran.
"""

import functools
import importlib.util
import math
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from kernelbook.bench._case import Probe, Unavailable
from kernelbook.bench.cases import _training
from kernelbook.bench.cases._llama import patched
from kernelbook.bench.cases._trace import KINDS, Kernel, kind_of, trace
from kernelbook.bench.cases.full_training import LARGE
from kernelbook.bench.cases.step_timeline import wall_ms

_SECONDS, _SECONDS_BETWEEN_SAMPLES = 3.0, 0.02
_REASONS = {  # NVML's bits for why the clock is below its highest
    "idle": 0x1, "application's setting": 0x2, "power cap": 0x4, "hardware slowdown": 0x8,
    "sync boost": 0x10, "heat": 0x20, "heat, in hardware": 0x40, "power brake": 0x80,
}  # fmt: skip


class _Sensors:
    def __init__(self) -> None:
        if importlib.util.find_spec("pynvml") is None:
            raise Unavailable("It needs NVML: pip install nvidia-ml-py")
        nvml = self._nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        gpu = self._gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        self.highest_mhz = nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM)
        self.limit_watts = nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1e3
        self.power_is_instant = self._instant_power().nvmlReturn == nvml.NVML_SUCCESS

    def _instant_power(self) -> Any:
        fields = [self._nvml.NVML_FI_DEV_POWER_INSTANT]
        return self._nvml.nvmlDeviceGetFieldValues(self._gpu, fields)[0]

    def _milliwatts(self) -> int:
        if self.power_is_instant:
            return self._instant_power().value.uiVal
        return self._nvml.nvmlDeviceGetPowerUsage(self._gpu)  # a mean over the last second

    def sample_until(self, done: threading.Event) -> dict[str, list[int]]:
        nvml, gpu, began = self._nvml, self._gpu, time.perf_counter()
        samples = defaultdict(list)
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            samples["ms"].append(round((time.perf_counter() - began) * 1e3))
            samples["mhz"].append(nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM))
            samples["watts"].append(round(self._milliwatts() / 1e3))
            samples["celsius"].append(nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU))
            samples["reasons"].append(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
        return dict(samples)


def _watch(step: Callable[[], Any], sensors: _Sensors) -> dict[str, Any]:
    """Repeats a step for a few seconds. The figures are from the settled second half."""
    step()
    torch.cuda.synchronize()
    half = math.ceil(_SECONDS / 2 * 1e3 / wall_ms(step))
    steps_ms: list[float] = []
    samples: dict[str, list[int]] = {}

    def repeat() -> None:
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            sampling = pool.submit(sensors.sample_until, done)
            try:
                steps_ms.extend(wall_ms(step) for _ in range(2 * half))
            finally:
                done.set()
        samples.update(sampling.result())

    kernels = trace(repeat)
    settled = {key: values[len(values) // 2 :] for key, values in samples.items()}
    return {
        "ms": round(statistics.median(steps_ms[half:]), 3),
        **_per_step(kernels[len(kernels) // 2 :], half),
        "mhz": round(statistics.mean(settled["mhz"])),
        "watts": round(statistics.mean(settled["watts"])),
        "held_back_by": {
            reason: round(statistics.mean(bool(bits & bit) for bits in settled["reasons"]), 3)
            for reason, bit in _REASONS.items()
        },
        "steps_ms": [round(ms, 3) for ms in steps_ms],
        "samples": samples,
    }


def _per_step(kernels: list[Kernel], steps: int) -> dict[str, Any]:
    working = [kernel for kernel in kernels if "spin_kernel" not in kernel.name]
    by_kind, products = dict.fromkeys(KINDS, 0.0), defaultdict(list)
    for kernel in working:
        by_kind[kind := kind_of(kernel.name)] += kernel.duration / 1e3 / steps
        if kind == "matrix products":
            products[kernel.name].append(kernel.duration / 1e3)
    return {
        "launches": round(len(working) / steps),
        "kernels_ms": {kind: round(ms, 3) for kind, ms in by_kind.items()},
        # By name, since the two models do not multiply by the last layer in the same pieces.
        "products": {
            name: {"launches": round(len(ms) / steps), "ms": round(sum(ms) / steps, 3)}
            for name, ms in products.items()
        },
    }


def idling_between_layers(model: Any, idle: Callable[[], None]) -> Any:
    """Calls `idle` once for each layer in each pass."""

    def before(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        idle()
        inputs[0].register_hook(lambda gradient: idle())

    for layer in model.model.layers:
        layer.register_forward_pre_hook(before)
    return model


def _clocks() -> dict[str, Any]:
    sensors = _Sensors()
    inputs = batch, llama, optimizer = _training.text_inputs(**LARGE)
    ours = functools.partial(_training.patched_step, *inputs)
    runs = {"stock": _watch(functools.partial(_training.stock_step, *inputs), sensors)}
    runs["ours"] = _watch(ours, sensors)
    saved_ms = max(0.0, runs["stock"]["ms"] - runs["ours"]["ms"])

    def spin(ms: float) -> None:
        """One thread counts cycles, and the rest of the GPU draws next to nothing."""
        torch.cuda._sleep(int(ms * 1e3 * sensors.highest_mhz))

    def then_idle() -> None:
        ours()
        spin(saved_ms)

    gap = functools.partial(spin, saved_ms / (2 * llama.size.layers))
    model = llama.variant("idling", lambda twin: idling_between_layers(patched(twin), gap))
    idling = functools.partial(_training.train, model, batch, llama, optimizer)
    runs["ours, idle between layers"] = _watch(idling, sensors)
    runs["ours, idle between steps"] = _watch(then_idle, sensors)
    return {
        "shape": LARGE,
        "highest_mhz": sensors.highest_mhz,
        "limit_watts": sensors.limit_watts,
        "power_is_instant": sensors.power_is_instant,
        "reason_bits": _REASONS,
        "idle_ms": round(saved_ms, 3),
        "runs": runs,
    }


BENCHMARKS = [Probe(name="train-clocks", title="A step's clock and power", function=_clocks)]
