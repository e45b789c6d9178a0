"""The parts of Gluon that differ between Triton's versions, under their newest names.

Tested on Triton 3.6, 3.8 and 3.9 by compiling the kernels that use them.
"""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def _async_atomic_add(desc: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    # Triton 3.6 can compile this, but has no function for it.
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coordinates, source.handle
    )


async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_atomic_add = getattr(tma, "async_atomic_add", _async_atomic_add)
