"""A switch takes the reader's own function."""

import copy

import pytest
import torch
import torch.nn.functional as F

import kernelbook
from kernelbook import hf, packing, reference
from kernelbook.runtime import DEVICE
from tests.hf.models import (
    assert_same,
    assert_same_step,
    counting_launches,
    either_origin,
    labelled,
    mask_of,
    only,
    tiny,
    tokens,
)

OWN = {
    "norms": lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    "rope": reference.rope,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "attention": reference.attention,
    "loss": lambda hidden, weight, target: F.cross_entropy(hidden @ weight.T, target),
}


def _twins(family="Llama", **switches):
    stock = tiny(family)
    patched = copy.deepcopy(stock)
    return stock, patched, hf.patch(patched, **only() | switches)


@either_origin
@pytest.mark.parametrize("switch", OWN)
def test_it_runs_in_place_of_ours(switch):
    stock, patched, report = _twins("Mistral", **{switch: OWN[switch]})
    with counting_launches() as counts:
        assert_same_step(stock, patched, **labelled(tokens()))
    assert not counts
    assert report.last_call().ran == report.replaced


@pytest.mark.parametrize("switch", OWN)
def test_a_wrong_one_changes_the_result(switch):
    def doubles_its_first_argument(first, *rest):
        return OWN[switch](2 * first + 1, *rest)

    def attends_to_the_future(q, k, v, causal):
        return reference.attention(q, k, v)

    wrong = attends_to_the_future if switch == "attention" else doubles_its_first_argument
    with pytest.raises(AssertionError, match="not close"):
        assert_same_step(*_twins(**{switch: wrong})[:2], **labelled(tokens()))


@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_attention_gets_each_sequence_of_an_uneven_batch(batch):
    inputs = {**labelled(tokens(2, 6)), "attention_mask": mask_of("011100", "111111")}
    if batch == "packed":
        inputs = hf.model_inputs(packing.pack([[1, 2, 3], [4, 5]], total_length=7).to(DEVICE))
    with counting_launches() as counts:
        assert_same_step(*_twins(attention=reference.attention)[:2], **inputs)
    assert not counts


class _Norm(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight, eps: OWN["norms"](x, weight, eps))


@torch.library.custom_op("tests::own_norm", mutates_args=())
def _norm_op(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return OWN["norms"](x, weight, eps)


@pytest.mark.parametrize("norm", [_Norm.apply, _norm_op], ids=["Function", "custom op"])
def test_torchs_wrappers_get_no_keyword_that_they_do_not_need(norm):
    (stock, patched, _), ids = _twins(norms=norm), tokens()
    with torch.no_grad():
        assert_same(patched(ids).logits, stock(ids).logits)


def test_a_function_that_takes_any_keyword_gets_them_all():
    seen = []

    def spy(*args, **options):
        seen.append(options)
        return kernelbook.rms_norm(*args, **options)

    _twins(norms=spy)[1](tokens(1, 2))
    assert seen == [{"cast_before_weight": True}] * 3


def test_our_own_op_is_the_same_as_true():
    with counting_launches() as counts:
        _twins(swiglu=kernelbook.swiglu)[1](**labelled(tokens())).loss.backward()
    assert counts["swiglu_again"] == 1


def test_a_function_with_no_backward_pass_serves_only_where_none_is_needed():
    stock, patched, _ = _twins(swiglu=lambda gate, up: (F.silu(gate) * up).detach())
    ids = tokens()
    with pytest.raises(RuntimeError, match="swiglu has no backward pass"):
        patched(**labelled(ids))
    with torch.no_grad():
        assert torch.equal(patched(ids).logits, stock(ids).logits)


def test_a_keyword_that_matters_cannot_be_left_out():
    with pytest.raises(
        TypeError, match="must take the keyword window, as this call needs window=5"
    ):
        _twins("Mistral", attention=lambda q, k, v, causal: q)[1](tokens())
    with pytest.raises(TypeError, match="keyword reduction"):
        _twins(loss=OWN["loss"])[1](**labelled(tokens()), num_items_in_batch=3)


def test_the_wrong_kind_of_function_is_named():
    with pytest.raises(TypeError, match=r"swiglu must be a function of \(gate, up\)"):
        _twins(swiglu=lambda x: x)
    with pytest.raises(TypeError, match="swiglu must return a tensor, got NoneType"):
        _twins(swiglu=lambda gate, up: None)[1](tokens())
    with pytest.raises(TypeError, match="swiglu is a kernel: pass the function that launches it"):
        _twins(swiglu=kernelbook.ops.swiglu._swiglu_kernel)
