import pytest
import torch

from backends import CPU, GPU, on
from foveal._tools.bench import host


@on(CPU + GPU[1:])
@pytest.mark.parametrize("shape", host.SHAPES)
def test_every_call_computes_the_same(backend, shape, monkeypatch):
    calls = host.calls_on(*host.SHAPES[shape], backend.device)
    expected = calls["sdpa"]()
    for name, call in calls.items():
        out = call() if name in ("sdpa", "foveal.scaled_dot_product_attention") else call().transpose(1, 2)
        torch.testing.assert_close(out, expected, atol=0.02, rtol=0)
    monkeypatch.setattr(host, "CALLS", 1)
    assert host.measure(calls, backend.device, rounds=1, round_ms=0).keys() == calls.keys()
