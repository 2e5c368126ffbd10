import csv
from unittest import mock

import pytest
import torch

from backends import CPU, GPU, on
from foveal.__main__ import main
from foveal._tools.bench import timing
from foveal_benchmarks import scaling, video

TINY = video.Sizes(heads=4, hidden=64, tokens=720, text_tokens=16, dim=64)
TENSOR_BYTES = 720 * 4 * 64 * 2


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command on the tiny model, and returns the rows of its CSV file by name."""

    def run(command, device, **constants):
        monkeypatch.setattr(timing, "require_gpu", lambda: device)
        with mock.patch.multiple(f"foveal_benchmarks.{command}", DISTRIBUTED=TINY, **constants):
            assert main(["bench", command, "--rounds=1", "--round-ms=1", f"--csv={tmp_path / 'out.csv'}"]) == 0
        return {row["name"]: row for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())}

    return run


@pytest.mark.parametrize(("model", "millions"), [("wan-1.3b", 46), ("wan-14b", 351)])
def test_a_block_has_the_size_of_wans(model, millions):
    with torch.device("meta"):
        assert sum(x.numel() for x in video.Block(video.MODELS[model]).parameters()) // 10**6 == millions


@on(CPU + GPU[1:])
def test_every_side_computes_the_same(backend, run):
    rows = run("video", backend.device, IN_TURN=[(2, 2, 1), (3, 1)], MODELS={"tiny": TINY})
    assert all(float(row["ms"]) > 0 for row in rows.values())
    assert {row["agrees"] for name, row in rows.items() if name.startswith("tiny")} == {"True"}
    assert {"tiny foveal 8bit", "8bit attention2d 2x2", "bfloat16 ring 3"} <= rows.keys()


@on(CPU)
def test_the_bytes_sent_are_those_of_the_manual(backend, run):
    _, *rows = run("scaling", backend.device, SCALED=[(4,), (4, 1), (2, 3, 1), (3, 2)]).values()
    lse = 4 / (2 * TINY.dim)
    tensors = [4 * 3 / 4**2, 2 * 3 / 4, ((2 + lse) * 2 + 2 * 1) / 6, (4 * 1 / 2 + 2 * 2) / 6]
    assert [float(row["sent_mb"]) * 1e6 / TENSOR_BYTES for row in rows] == pytest.approx(tensors)


def test_only_a_rings_transfers_hide_behind_its_kernels():
    one_ms, delay = int(scaling.NVLINK), scaling.LATENCY_MS
    assert scaling.predicted_ms((2, 8), 10, [[one_ms], [one_ms]], node=16) == pytest.approx(10 + 1 + delay)
    assert scaling.predicted_ms((2, 8), 10, [[one_ms], [one_ms]], node=8) == pytest.approx(9 + 5 + 1 + 2 * delay)
    assert scaling.predicted_ms((2, 8, 1), 10, [[one_ms], [one_ms], []], node=8) == pytest.approx(20 + 2 * delay)
