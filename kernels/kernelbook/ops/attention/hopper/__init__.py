"""Attention for Hopper, in Gluon: each group of warps in a program has a role of its own."""

from kernelbook.ops.attention.hopper._backward import KEYS_IN_BACKWARD, launch_backward
from kernelbook.ops.attention.hopper._choice import suits, suits_backward
from kernelbook.ops.attention.hopper._forward import launch_forward

__all__ = ["KEYS_IN_BACKWARD", "launch_backward", "launch_forward", "suits", "suits_backward"]
