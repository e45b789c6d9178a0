"""Attention for Hopper, in Gluon: each group of warps in a program has a role of its own.

Importing this package does not import Gluon.
"""

from kernelbook.ops.attention.hopper._choice import KEYS_IN_BACKWARD, suits, suits_backward
from kernelbook.ops.attention.hopper._loading import try_backward, try_forward

__all__ = ["KEYS_IN_BACKWARD", "suits", "suits_backward", "try_backward", "try_forward"]
