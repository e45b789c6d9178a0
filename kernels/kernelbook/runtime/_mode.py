"""Chooses between compiled kernels and Triton's interpreter, before Triton is imported."""

import importlib.util
import os
import sys

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
HOW_TO_GET_TRITON = (
    "On Linux, run `pip install triton`. Triton has no macOS or Windows build: "
    "use Colab, WSL or a Linux container."
)

_requested = os.environ.get("TRITON_INTERPRET", "").lower()
_automatic = not _requested and not torch.cuda.is_available()

INTERPRETING = _automatic or _requested in ("1", "true", "on", "yes", "y")
"""Whether kernels run in Triton's interpreter."""

ON_GPU = not INTERPRETING and torch.cuda.is_available()
"""Whether kernels are compiled and run on a GPU. Only then is there anything to time."""

DEVICE = "cuda" if ON_GPU else "cpu"
"""Where to create the tensors that you give to a kernel."""


def prepare_triton() -> None:
    if _automatic:
        os.environ["TRITON_INTERPRET"] = "1"
        print(
            "kernelbook: no GPU found, so kernels run in Triton's interpreter: right, but slow. "
            "`kernelbook doctor` says more.",
            file=sys.stderr,
        )
