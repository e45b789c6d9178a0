"""Generates from a patched model, with a paged cache and a CUDA graph of one step."""

from kernelbook.hf.generation._generator import Generator

__all__ = ["Generator"]
