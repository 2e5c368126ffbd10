"""Python's signal handlers, such as Ctrl-C's, run during a long call on the CPU."""

import signal
from contextlib import contextmanager

import pytest
import torch

import foveal


@contextmanager
def alarm(handler):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupt():
    raise KeyboardInterrupt


def ones(tokens):
    return torch.ones(1, 1, 1, 64).expand(1, tokens, 1, 64)


@pytest.mark.parametrize(
    ("backend", "queries", "keys"),
    [("cpu", 1 << 17, 1 << 17), ("cpu", 384, 1 << 26), ("reference", 1 << 13, 1 << 13)],
    ids=["many tasks", "long tasks", "reference"],
)
def test_a_handler_that_raises_ends_the_call(backend, queries, keys):
    out = torch.zeros(1, queries, 1, 64)
    with foveal.use_backend(backend):
        with pytest.raises(KeyboardInterrupt), alarm(interrupt):
            foveal.attention(ones(queries), ones(keys), ones(keys), out=out)
        torch.testing.assert_close(foveal.attention(ones(40), ones(40), ones(40)), ones(40))
    assert not out.any(-1).all()


@pytest.mark.parametrize(("backend", "tokens"), [("cpu", 1 << 18), ("reference", 1 << 13)])
def test_a_call_that_is_ended_evicts_nothing_from_a_ring(backend, tokens):
    k, v = torch.zeros(2, 1, tokens, 1, 64)
    cache = foveal.KVCache(k, v, torch.tensor([tokens], dtype=torch.int32), ring=foveal.Ring())
    with foveal.use_backend(backend), pytest.raises(KeyboardInterrupt), alarm(interrupt):
        foveal.cached_attention(ones(tokens), ones(tokens), ones(tokens), cache, window=tokens)
    assert not k.any()
    assert not v.any()


def test_a_handler_that_calls_foveal_leaves_the_call_whole():
    q, k, v = torch.randn(1, 768, 1, 64), *torch.randn(2, 1, 1 << 19, 1, 64)
    inner = []
    with alarm(lambda: inner.append(foveal.attention(ones(100), ones(100), ones(100)))):
        out = foveal.attention(q, k, v)
    assert torch.equal(out, foveal.attention(q, k, v))
    for each in inner:  # none on a machine so fast that the call ends before the alarm
        torch.testing.assert_close(each, ones(100))
