"""The facts about a GPU that launch configs and benchmarks depend on."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelbook.runtime._mode import ON_GPU


@dataclass(frozen=True)
class Gpu:
    """What the launchers need to know about a GPU.

    `capability` is NVIDIA's compute capability. An AMD GPU has (0, 0), so that it passes no test
    for one of NVIDIA's features, and an `amd_architecture` such as "gfx942".
    """

    name: str
    capability: tuple[int, int]
    sm_count: int
    shared_memory_bytes: int  # the most that one program may use
    l2_bytes: int
    memory_bytes: int
    amd_architecture: str | None = None


@functools.cache
def _describe(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    # ROCm reports gfx942 as capability 9.4, which would pass for Hopper.
    amd_architecture = properties.gcnArchName.partition(":")[0] if torch.version.hip else None
    return Gpu(
        name=properties.name,
        capability=(0, 0) if amd_architecture else (properties.major, properties.minor),
        sm_count=properties.multi_processor_count,
        # ROCm builds of torch have no opt-in limit.
        shared_memory_bytes=getattr(properties, "shared_memory_per_block_optin", 0)
        or properties.shared_memory_per_block,
        l2_bytes=properties.L2_cache_size,
        memory_bytes=properties.total_memory,
        amd_architecture=amd_architecture,
    )


def current_gpu() -> Gpu | None:
    """The GPU that kernels run on, or None when they are interpreted."""
    return _describe(torch.cuda.current_device()) if ON_GPU else None


# Two SMs keep the interpreter quick, and still give each program several tiles to loop over.
_stand_in = _INTERPRETER = Gpu("interpreter", (0, 0), 2, 0, 0, 0)


def gpu_of(tensor: torch.Tensor) -> Gpu:
    """The GPU to choose a launch config for."""
    return _describe(tensor.get_device()) if tensor.is_cuda else _stand_in


def is_shape_only(tensor: torch.Tensor) -> bool:
    """Whether this is a "meta" tensor, with no memory, and kernels are really being run."""
    return tensor.is_meta and _stand_in is _INTERPRETER


@contextlib.contextmanager
def configs_for(gpu: Gpu) -> Iterator[None]:
    """Within this, tensors that are on no GPU get the launch configs of `gpu`."""
    global _stand_in
    previous, _stand_in = _stand_in, gpu
    try:
        yield
    finally:
        _stand_in = previous
