import pytest
import torch

import foveal
from backends import CPU, GPU, on
from foveal._tools.bench.timing import Timer
from foveal_benchmarks import ranks, scaling, video

TINY = video.Sizes(heads=4, hidden=64, tokens=720, text_tokens=16, dim=64)
TENSOR_BYTES = 720 * 4 * 64 * 2
QUICK = Timer(rounds=1, round_ms=1)


@pytest.mark.parametrize(("model", "millions"), [("wan-1.3b", 46), ("wan-14b", 351)])
def test_a_block_has_the_size_of_wans(model, millions):
    with torch.device("meta"):
        assert sum(x.numel() for x in video.Block(video.MODELS[model]).parameters()) // 10**6 == millions


@on(CPU + GPU[1:])
def test_every_side_computes_the_same(backend):
    rows = list(video.time_block("tiny", TINY, backend.device, QUICK))
    for precision in None, "8bit":
        rows += video.time_ranks([(2, 2, 1), (3, 1)], precision, TINY, backend.device, QUICK)
    assert [row.name for row in rows if not (row.agrees and row.ms > 0)] == []
    assert {"tiny foveal 8bit", "8bit attention2d 2x2", "bfloat16 ring 3"} <= {row.name for row in rows}


@on(CPU)
def test_the_bytes_sent_are_those_of_the_manual(backend):
    shapes = [(4,), (4, 1), (2, 3, 1), (3, 2)]
    rows = list(scaling.predict(shapes, TINY, "cpu", QUICK))[1:]
    lse = 4 / (2 * TINY.dim)
    tensors = [4 * 3 / 4**2, 2 * 3 / 4, ((2 + lse) * 2 + 2 * 1) / 6, (4 * 1 / 2 + 2 * 2) / 6]
    assert [row.sent_mb * 1e6 / TENSOR_BYTES for row in rows] == pytest.approx(tensors)


def test_only_a_rings_transfers_hide_behind_its_kernels():
    one_ms, delay = int(scaling.NVLINK), scaling.LATENCY_MS
    assert scaling.predicted_ms((2, 8), 10, [[one_ms], [one_ms]], node=16) == pytest.approx(10 + 1 + delay)
    assert scaling.predicted_ms((2, 8), 10, [[one_ms], [one_ms]], node=8) == pytest.approx(9 + 5 + 1 + 2 * delay)
    assert scaling.predicted_ms((2, 8, 1), 10, [[one_ms], [one_ms], []], node=8) == pytest.approx(20 + 2 * delay)


def test_a_rank_that_fails_stops_the_others(monkeypatch):
    def attention(q, *operands, **options):
        if q.shape[1] == 3:  # only the last rank's
            raise RuntimeError("out of memory")
        return foveal.attention(q, *operands, **options)

    monkeypatch.setattr("foveal.distributed._local.attention", attention)
    with pytest.raises(RuntimeError, match="out of memory"):
        ranks.in_turn((3, 1), *torch.randn(3, 1, 11, 2, 8))
