import pytest
import torch

from backends import CPU, GPU, on
from foveal.__main__ import main
from foveal._tools.bench import host, series, timing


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


def test_the_command_saves_what_the_charts_read(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(timing, "require_gpu", lambda: "cpu")
    monkeypatch.setattr(host, "CALLS", 1)
    assert main(["bench", "--rounds=1", "host", "--round-ms=0", f"--csv={tmp_path / 'host.csv'}"]) == 0
    assert "foveal.cached_attention" in capsys.readouterr().out
    assert len(series.read([tmp_path / "host.csv"]).series[series.Key("host", "bfloat16")].bars) == 10
