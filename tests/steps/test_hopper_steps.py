import pytest
import torch

from kernelbook import reference
from kernelbook.steps.hopper_attention import STEPS, hopper_attention
from kernelbook.steps.hopper_matmul import specialised_matmul
from kernelbook.testing import check
from tests.helpers import ON_HOPPER, needs_hopper, randn


def new(*shape, dtype=torch.bfloat16):
    return randn(*shape, dtype=dtype, train=False)


@needs_hopper
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("causal", "dim"), [(False, 64), (True, 128)])
def test_each_step_of_attention(step, causal, dim):
    def ours(q, k, v, causal):
        return hopper_attention(q, k, v, step, causal)

    for length in (128, 896):
        check(ours, reference.attention, *new(3, 2, 3, length, dim), causal=causal)


@needs_hopper
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_the_product(stages):
    for k in (64, 704):
        check(lambda a, b: specialised_matmul(a, b, stages), torch.mm, new(384, k), new(k, 512))


def test_bad_arguments_are_named():
    q = new(1, 1, 128, 64)
    with pytest.raises(ValueError, match="step must be one of"):
        hopper_attention(q, q, q, "fastest")
    with pytest.raises(ValueError, match="q must have a length that is a multiple of 128"):
        hopper_attention(*new(3, 1, 1, 64, 64), "ring")
    with pytest.raises(TypeError, match=r"v must have dtype torch\.bfloat16"):
        hopper_attention(q, q, q.half(), "ring")
    with pytest.raises(ValueError, match="M a multiple of 128"):
        specialised_matmul(new(100, 64), new(64, 256))
    with pytest.raises(ValueError, match="stages must"):
        specialised_matmul(new(128, 64), new(64, 256), 5)


@pytest.mark.skipif(ON_HOPPER, reason="needs a machine without Hopper")
def test_other_machines_are_told_what_is_needed():
    with pytest.raises(RuntimeError, match="needs a Hopper GPU"):
        hopper_attention(*new(3, 1, 1, 128, 64), "ring")
    with pytest.raises(RuntimeError, match="needs a Hopper GPU"):
        specialised_matmul(new(128, 64), new(64, 256))
