import csv
import sys
from unittest import mock

import pytest
import torch

import foveal
import stand_in_peers
from backends import CPU, GPU, on
from foveal.__main__ import main
from foveal._tools.bench import timing
from foveal_benchmarks import scaling, video, video_blocks, video_sparse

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


@pytest.fixture
def run_sparse(monkeypatch, tmp_path):
    """On 512 tokens. Returns the exit status, and the rows of the CSV file by work and contender."""

    def run(device, *arguments):
        monkeypatch.setattr(timing, "require_gpu", lambda: device)
        path = tmp_path / "out.csv"
        with mock.patch.multiple(video_sparse, HEADS=2, DIM=64, GRID=(1, 2, 4), WINDOW=(1, 1, 3)):
            status = main(["bench", "video", "--sparse", *arguments, "--rounds=1", "--round-ms=0", f"--csv={path}"])
        return status, {(row["work"], row["contender"]): row for row in csv.DictReader(path.read_text().splitlines())}

    return run


@pytest.mark.parametrize(("model", "millions"), [("wan-1.3b", 46), ("wan-14b", 351)])
def test_a_block_has_the_size_of_wans(model, millions):
    with torch.device("meta"):
        assert sum(x.numel() for x in video.Block(video.MODELS[model]).parameters()) // 10**6 == millions


@on(CPU + GPU[1:])
def test_every_side_computes_the_same(backend, run):
    rows = run("video", backend.device, IN_TURN=[(2, 2, 1), (3, 1)], MODELS={"tiny": TINY})
    assert all(float(row["ms"]) > 0 for row in rows.values())
    assert float(rows.pop(f"tiny {video.SOL}")["difference"]) > float(rows["tiny foveal"]["difference"])
    assert {row["agrees"] for name, row in rows.items() if name.startswith("tiny")} == {"True"}
    assert {"tiny foveal 8bit", "8bit attention2d 2x2", "bfloat16 ring 3"} <= rows.keys()


@on(CPU)
def test_the_bytes_sent_are_those_of_the_manual(backend, run):
    _, *rows = run("scaling", backend.device, SCALED=[(4,), (4, 1), (2, 3, 1), (3, 2)]).values()
    lse = 4 / (2 * TINY.dim)
    tensors = [4 * 3 / 4**2, 2 * 3 / 4, ((2 + lse) * 2 + 2 * 1) / 6, (4 * 1 / 2 + 2 * 2) / 6]
    assert [float(row["sent_mb"]) * 1e6 / TENSOR_BYTES for row in rows] == pytest.approx(tensors)


@on(CPU)
def test_every_contender_of_the_sparse_race_is_checked_and_timed(backend, run_sparse, monkeypatch):
    for name, module in stand_in_peers.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch, "compile", lambda *_, **options: stand_in_peers.compiled_flex)
    status, rows = run_sparse(backend.device)
    assert (status, [row["note"] for row in rows.values()]) == (0, [""] * 21)
    for work, kept in ("random-64", 1 / 8), ("random-128", 1 / 4), ("window-64", 3 / 8):
        row = rows[work, "key_list"]
        assert float(row["kept"]) == kept
        assert float(row["error"]) < 0.01 < float(rows[work, "block_map int8"]["error"])
        for column, rival in ("flex", (work, "flex")), ("fa4", (work, "fa4")), ("dense_fa3", ("dense", "fa3")):
            assert float(row[f"over_{column}"]) == pytest.approx(float(rows[rival]["ms"]) / float(row["ms"]))


@on(CPU + GPU[1:])
def test_a_missing_peer_fails_the_sparse_race_and_leaves_the_other_times(backend, run_sparse, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", None)
    status, rows = run_sparse(backend.device, "--peers", "fa4")
    assert (status, len(rows)) == (1, 17)
    assert all(bool(row["ms"]) == (name != "fa4") for (_, name), row in rows.items())


@on(CPU)
def test_dense_attention_is_wrong_in_the_sparse_race(backend, run_sparse, monkeypatch):
    attention = foveal.attention
    monkeypatch.setattr(foveal, "attention", lambda *qkv, **options: attention(*qkv))
    status, rows = run_sparse(backend.device, "--peers")
    assert (status, [(row["status"], row["ms"]) for row in rows.values()]) == (1, [("wrong", "")] * 14)


def test_the_window_keeps_as_many_tiles_at_an_edge():
    (keep,) = video_blocks.in_window(1, video_sparse.GRID, video_sparse.WINDOW)
    assert keep.sum(1).tolist() == [75] * 512
    assert keep.view(8, 8, 8, 8, 8, 8)[0, 4, 7, :3, 2:7, 3:].all()


def test_peers_need_the_sparse_race(capsys):
    assert main(["bench", "video", "--peers", "flex"]) == 1
    assert "add --sparse" in capsys.readouterr().err


def test_only_a_rings_transfers_hide_behind_its_kernels():
    one_ms, delay = int(scaling.NVLINK), scaling.LATENCY_MS
    assert scaling.predicted_ms((2, 8), 10, [[one_ms], [one_ms]], node=16) == pytest.approx(10 + 1 + delay)
    assert scaling.predicted_ms((2, 8), 10, [[one_ms], [one_ms]], node=8) == pytest.approx(9 + 5 + 1 + 2 * delay)
    assert scaling.predicted_ms((2, 8, 1), 10, [[one_ms], [one_ms], []], node=8) == pytest.approx(20 + 2 * delay)
