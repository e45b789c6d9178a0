"""A Generator beside other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelbook import hf
from tests.hf.generating import NEW, PROMPT, own_tokens, twins


@pytest.mark.parametrize("n_generators", [1, 2])
def test_each_thread_gets_its_own_tokens(n_generators):
    (stock, patched), prompts = twins(), [PROMPT, [9, 8]]
    generators = [hf.Generator(patched, max_length=64) for _ in range(n_generators)]
    together = threading.Barrier(2)

    def generate(i):
        together.wait(60)
        return generators[i % n_generators].generate([prompts[i]], NEW)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate, range(2))) == [own_tokens(stock, [p]) for p in prompts]


def test_dropout_is_off_for_the_generator_and_stays_on_for_another_thread():
    (stock, patched), dropout, elsewhere = twins(), torch.nn.Dropout(1.0), []
    patched.lm_head = torch.nn.Sequential(patched.lm_head, dropout)
    patched.train()

    def train():
        return all(m.training for m in patched.modules()), dropout(torch.ones(1)).item()

    def choose(logits):
        with ThreadPoolExecutor(1) as pool:
            elsewhere.append(pool.submit(train).result())
        return logits.argmax(dim=-1)

    new = hf.Generator(patched, max_length=8).generate([PROMPT], 2, choose=choose)
    assert new == own_tokens(stock, [PROMPT], 2)
    assert elsewhere == [(True, 0)] * 2
    assert patched.training
    assert "training" not in vars(torch.nn.Module)


def test_an_error_in_one_thread_leaves_the_generator_to_the_next():
    stock, patched = twins()
    generator = hf.Generator(patched, max_length=8)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        pool.submit(generator.generate, [PROMPT], 2, choose=lambda logits: 1 / 0).result()
    assert generator.generate([PROMPT], 2) == own_tokens(stock, [PROMPT], 2)


@pytest.mark.gpu
def test_another_thread_may_pin_memory_during_the_capture(monkeypatch):
    (stock, patched), pinned = twins(), []
    generator = hf.Generator(patched, max_length=64)
    step = generator._step

    def step_beside_a_loader(n_rows):
        if torch.cuda.is_current_stream_capturing():
            batch = torch.zeros(2**27, dtype=torch.uint8)  # too large for torch to have one cached
            with ThreadPoolExecutor(1) as pool:
                pinned.append(pool.submit(batch.pin_memory).result())
        return step(n_rows)

    monkeypatch.setattr(generator, "_step", step_beside_a_loader)
    assert generator.generate([PROMPT], NEW) == own_tokens(stock, [PROMPT])
    assert [batch.is_pinned() for batch in pinned] == [True]
