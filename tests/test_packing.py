import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import kernelbook
from kernelbook import reference
from kernelbook.packing import pack, pack_batches
from kernelbook.runtime import DEVICE
from tests.helpers import randn


def test_documents_are_laid_end_to_end_with_shifted_labels():
    batch = pack([[5, 6, 7], [], [4], [8, 9]], total_length=8, pad_id=1)
    assert batch.input_ids.tolist() == [5, 6, 7, 4, 8, 9, 1, 1]
    assert batch.shift_labels.tolist() == [6, 7, -100, -100, 9, -100, -100, -100]
    assert batch.position_ids.tolist() == [0, 1, 2, 0, 0, 1, 0, 0]
    assert batch.cu_seqlens.tolist() == [0, 3, 3, 4, 6]
    assert (batch.max_seqlen, batch.sources) == (3, (0, 1, 2, 3))


def test_any_sequence_of_integers_is_a_document():
    stored = np.frombuffer(np.array([3, 60000], np.uint16).tobytes(), np.uint16)  # read-only
    documents = [(1, 2), stored, torch.tensor([5], dtype=torch.int32, device=DEVICE), range(6, 8)]
    assert pack(iter(documents)).input_ids.tolist() == [1, 2, 3, 60000, 5, 6, 7]


def test_nothing_packs_into_nothing():
    batch = pack([])
    assert (batch.input_ids.shape, batch.cu_seqlens.tolist(), batch.max_seqlen) == ((0,), [0], 0)
    assert pack([], total_length=2).shift_labels.tolist() == [-100, -100]
    assert pack_batches([], 8) == []
    assert [batch.cu_seqlens.tolist() for batch in pack_batches([[], []], 8)] == [[0, 0, 0]]


def test_a_batch_moves_and_keeps_its_dtypes():
    batch = pack([[1, 2]]).to("meta")
    tensors = batch.input_ids, batch.shift_labels, batch.position_ids, batch.cu_seqlens
    assert all(x.is_meta for x in tensors)
    assert [x.dtype for x in tensors] == [torch.int64] * 3 + [torch.int32]
    with pytest.raises(TypeError):
        batch.to(torch.float16)


@given(st.lists(st.integers(0, 40), max_size=12), st.integers(1, 24), st.booleans())
def test_batches_hold_every_token_and_every_label_once(lengths, max_tokens, pad):
    ids = itertools.count(1)
    documents = [list(itertools.islice(ids, length)) for length in lengths]
    found, sources = [], set()
    for batch in pack_batches(documents, max_tokens, too_long="split", pad=pad):
        offsets = batch.cu_seqlens.tolist()
        assert offsets[-1] <= max_tokens
        assert len(batch.input_ids) == (max_tokens if pad else offsets[-1])
        assert (batch.shift_labels[offsets[-1] :] == -100).all()
        sources.update(batch.sources)
        for source, (a, b) in zip(batch.sources, itertools.pairwise(offsets), strict=True):
            assert batch.position_ids[a:b].tolist() == list(range(b - a))
            found += [
                (source, int(batch.input_ids[t]), int(batch.shift_labels[t])) for t in range(a, b)
            ]
    assert sources == set(range(len(documents)))
    assert sorted(found) == [
        (source, token, label)
        for source, document in enumerate(documents)
        for token, label in itertools.pairwise([*document, -100])
    ]


def test_batches_waste_little():
    generator = random.Random(0)
    lengths = [min(1024, int(generator.lognormvariate(5, 1))) for _ in range(1000)]
    batches = pack_batches([torch.ones(n, dtype=torch.int64) for n in lengths], 1024)
    assert sum(lengths) / (1024 * len(batches)) > 0.99


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pack(None), TypeError, "documents must be an iterable"),
        (lambda: pack([1, 2]), ValueError, r"documents\[0\] .* a single number"),
        (lambda: pack([[1], "hello"]), TypeError, r"documents\[1\] .* tokenise it first"),
        (lambda: pack([[1, None]]), TypeError, r"documents\[0\] must be a sequence of token ids"),
        (lambda: pack([[2**70]]), TypeError, r"documents\[0\] must be a sequence of token ids"),
        (lambda: pack([[[1, 2]]]), ValueError, r"shape \(1, 2\)"),
        (lambda: pack([[1.5]]), TypeError, "must hold integers"),
        (lambda: pack([[1, -100]]), ValueError, "no negative token ids, got -100"),
        (lambda: pack([[1, 2]], total_length=1), ValueError, "2 tokens, .* total_length=1"),
        (lambda: pack([[1]], total_length=2.0), TypeError, "total_length must be an int"),
        (lambda: pack([[1]], pad_id=None), TypeError, "pad_id must be an int"),
        (lambda: pack([range(10**10)]), ValueError, "more than 268,435,456 tokens"),
        (lambda: pack(range(10**10)), ValueError, "a single number"),
        (lambda: pack([[1], range(10**30)]), ValueError, "more than 268,435,456 tokens"),
        (lambda: pack([[range(10**10)]]), ValueError, r"shape \(1, 10000000000\)"),
        (lambda: pack([itertools.count()]), TypeError, "must be a sequence of token ids"),
        (lambda: pack(itertools.repeat(range(1000))), ValueError, "268,435,456 tokens"),
        (lambda: pack([[1]], total_length=2**31 - 1), ValueError, "between 0 and 268435456"),
        (lambda: pack_batches([[1]], 2**31 - 1, pad=True), ValueError, "Padded to max_tokens"),
        (
            lambda: pack_batches([torch.ones(2**22 + 1, dtype=torch.uint8)], 1, too_long="split"),
            ValueError,
            "more than 4,194,304 pieces",
        ),
        (lambda: pack_batches([[1]], 0), ValueError, "max_tokens must be between 1"),
        (lambda: pack_batches([[1], [1, 2, 3]], 2), ValueError, r"documents\[1\] has 3 tokens"),
        (lambda: pack_batches([[1]], 2, too_long="drop"), ValueError, "too_long must be"),
        (lambda: pack_batches([[1]], 2, pad=2), TypeError, "pad must be True or False"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_empty_documents_without_end_are_refused(monkeypatch):
    monkeypatch.setattr("kernelbook.packing._MOST_DOCUMENTS", 100)
    assert len(pack([[]] * 100).sources) == 100
    with pytest.raises(ValueError, match="more than 100 sequences"):
        pack_batches(itertools.repeat([]), 8)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_generator_may_reuse_its_buffer(kind):
    def documents():
        buffer = kind([0, 0])
        for buffer[0] in (1, 2):
            yield buffer

    assert pack(documents()).input_ids.tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("total_length", [None, 80])
def test_a_packed_batch_trains_as_its_documents_do_one_at_a_time(total_length):
    vocab, heads, dim = 50, 2, 16
    documents = [torch.randint(vocab, (n,), device=DEVICE) for n in (37, 0, 1, 9, 20)]
    embedding, head = randn(vocab, 3, heads, dim), randn(vocab, heads * dim, scale=0.3)

    def project(ids, positions):
        q, k, v = embedding[ids].permute(1, 2, 0, 3)[:, None]  # each [1, heads, length, dim]
        return *reference.rope(q, k, *reference.rope_tables(positions[None], dim)), v

    total, n_labels = 0, 0
    for ids in filter(len, documents):
        qkv = project(ids, torch.arange(len(ids), device=DEVICE))
        hidden = reference.attention(*qkv, causal=True)[0].transpose(0, 1).flatten(1)
        total += F.cross_entropy(hidden[:-1] @ head.T, ids[1:], reduction="sum")
        n_labels += len(ids) - 1
    expected = total / n_labels

    batch = pack(documents, total_length=total_length).to(DEVICE)
    q, k, v = (x[0].transpose(0, 1) for x in project(batch.input_ids, batch.position_ids))
    offsets, longest = batch.cu_seqlens, batch.max_seqlen
    out = kernelbook.attention_varlen(q, k, v, offsets, offsets, longest, longest, causal=True)
    loss = kernelbook.linear_cross_entropy(out.flatten(1), head, batch.shift_labels)

    torch.testing.assert_close(loss, expected)
    unfused = kernelbook.cross_entropy(out.flatten(1) @ head.T, batch.shift_labels)
    torch.testing.assert_close(unfused, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, (embedding, head)) for value in (loss, expected))
    )
