"""The table of corrections is right about which versions of Triton need each."""

import pytest

from kernelbook.interpreter.corrections import needed_corrections
from tests.helpers import run_python


@pytest.mark.quick
def test_this_triton_needs_just_the_corrections_that_it_gets():
    settings = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    missed = run_python("-m", "tests.interpreter.without_each_correction", **settings).stdout
    assert missed.split() == [correction.__name__ for correction in needed_corrections()]
