"""Which problems go to the Hopper kernels."""

from torch import Tensor

from kernelbook.ops.attention._addressing import count_sequences
from kernelbook.runtime._device import gpu_of
from kernelbook.runtime._mode import INTERPRETING
from kernelbook.runtime._tables import is_hopper

HEAD_SIZES = range(48, 129, 16)  # padded to 64 or 128
FEWEST_QUERIES = 65  # with fewer, the second consumer would have none


def suits(q: Tensor, offsets: Tensor | None) -> bool:
    """For queries of [batch, heads, length, head size]. Gluon has no interpreter."""
    n_batches, n_heads, length, dim = q.shape
    padded_rows = n_batches * n_heads * (length + 128 * (count_sequences(offsets) + 1))
    return (
        not INTERPRETING
        and is_hopper(gpu_of(q))
        and q.element_size() == 2
        and dim in HEAD_SIZES
        and length >= FEWEST_QUERIES
        and padded_rows < 2**30  # TMA finds the two statistics of each with an int32
    )
