import argparse
import copy
import csv
import math
import re

import pytest
import torch

import foveal
from foveal._tools.bench import limits, mixed, series, timing, workloads
from foveal._tools.bench import rows as bench
from foveal._tools.bench.contenders import foveal_on
from foveal._tools.bench.features import CACHE_DTYPES, FEATURES, Feature, baseline_of
from foveal._tools.bench.inputs import Inputs
from foveal._tools.bench.measure import measure

CACHE_FEATURES = "ring", "beams", "latent", *CACHE_DTYPES
PROMPT_FEATURES = workloads.PAGED_READ, workloads.PAGED_APPEND, workloads.MIXED
ROWS = """\
suite,name,batch,q_len,kv_len,q_heads,kv_heads,head_dim,v_dim,mask
{0},full,2,48,80,4,2,32,32,none
{0},prompt,1,64,64,4,4,32,32,causal
{0},chunk,1,32,96,4,2,32,32,causal
{0},local,1,64,64,2,2,32,32,window16
{0},padded,4,32,32,2,2,32,32,padding
{0},documents,1,64,64,2,2,32,32,documents
{0},bias,2,32,32,2,2,32,32,bias
{0},step,2,1,50,4,2,32,32,causal
{0},draft,2,4,50,4,2,32,32,causal
{0},ragged,3,1,300,4,2,32,32,ragged
"""
FEATURE_ROWS = "suite,name,batch,q_len,kv_len,q_heads,kv_heads,head_dim,v_dim,mask,feature\n" + "".join(
    [
        f"{{0}},prefill-{name},1,96,96,4,2,32,32,causal,{name}\n"
        for name in FEATURES
        if name not in (*CACHE_FEATURES, *PROMPT_FEATURES)
    ]
    + [f"{{0}},chunk-{name},3,40,100,4,2,32,32,causal,{name}\n" for name in PROMPT_FEATURES]
    + [
        f"{{0}},decode-{name},4,{5 if name == 'tree' else 1},70,4,2,32,16,causal,{name}\n"
        for name in FEATURES
        if name not in PROMPT_FEATURES
    ]
    + [f"{{0}},ragged-{name},3,1,300,4,2,32,32,ragged,{name}\n" for name in ("invariant", "fp8-cache", "nvfp4-cache")]
)
EIGHT_BIT_ROWS = """\
suite,name,batch,q_len,kv_len,q_heads,kv_heads,head_dim,v_dim,mask,feature
{0},full,2,100,300,2,2,64,64,none,8-bit
{0},prompt,1,200,200,4,2,64,64,causal,8-bit
"""
GROWTH_ROWS = """\
suite,name,batch,q_len,kv_len,q_heads,kv_heads,head_dim,v_dim,mask,feature
{0},short,1,64,64,2,2,64,64,causal,paged-append
{0},long,1,128,128,2,2,64,64,causal,paged-append
{0},rounded,1,128,128,2,2,64,64,causal,8-bit
"""
BUILT_IN = {workload.name: workload for workload in workloads.read(workloads.BUILT_IN)}
NEEDS_GPU = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def run_bench(tmp_path, monkeypatch):
    """Returns the exit status, and the lines of the CSV file by row and contender."""
    monkeypatch.setattr(limits, "GEMM_SIZE", {"cpu": 64, "cuda": 64})
    monkeypatch.setattr(limits, "READ_BYTES", {"cpu": 4096, "cuda": 4096})

    def run(*arguments, suite="cpu", rows=ROWS, dtype="bfloat16"):
        (tmp_path / "rows.csv").write_text(rows.format(suite))
        parser = argparse.ArgumentParser()
        bench.add_arguments(parser)
        files = f"--workloads={tmp_path / 'rows.csv'}", f"--csv={tmp_path / 'results.csv'}"
        status = bench.run(parser.parse_args([*arguments, *files, "--rounds=1", "--round-ms=0", f"--dtypes={dtype}"]))
        lines = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
        return status, {(line["name"], line["contender"]): line for line in lines}

    return run


@pytest.mark.parametrize("suite", ["cpu", pytest.param("gpu", marks=NEEDS_GPU)])
def test_every_kind_of_row_is_checked_and_timed(run_bench, capsys, suite):
    status, results = run_bench(suite, "--peers", "math", suite=suite)
    assert status == 0
    assert results.pop(("ragged", "math"))["note"] == "ValueError: needs sequences of one length"
    assert len(results) == 19
    assert all(line["status"] == "ok" and float(line["microseconds"]) > 0 for line in results.values())
    assert "x best peer (9 of 10 rows)" in capsys.readouterr().out


def test_onnx_runtime_is_timed_on_the_causal_rows(run_bench):
    pytest.importorskip("onnxruntime")
    rows = ROWS + "{0},long,1,1,8192,8,2,128,128,causal\n"  # on which its sums miss Foveal's contract
    status, results = run_bench("cpu", "--peers", "onnx", rows=rows, dtype="float32")
    found = {row: line["status"] for (row, name), line in results.items() if name == "onnx"}
    assert status == 0
    assert {row for row in found if found[row] == "ok"} >= {"prompt", "chunk", "local", "step", "long"}
    assert "wrong" not in found.values()


@pytest.mark.parametrize("suite", ["cpu", pytest.param("gpu", marks=NEEDS_GPU)])
def test_every_feature_is_checked_and_timed_beside_a_plain_call(run_bench, capsys, suite):
    status, results = run_bench(suite, suite=suite, rows=FEATURE_ROWS)
    assert status == 0
    assert len(results) == 2 * len(FEATURE_ROWS.splitlines()[1:]) - 1  # a latent cache has no plain call
    assert all(float(line["microseconds"]) > 0 for line in results.values())
    assert "% for invariant over 2 decode rows" in capsys.readouterr().out


@pytest.mark.parametrize("suite", ["cpu", pytest.param("gpu", marks=NEEDS_GPU)])
def test_each_precision_is_timed_beside_16_bits(run_bench, capsys, suite):
    status, results = run_bench(suite, "--peers", "math", suite=suite, rows=EIGHT_BIT_ROWS)
    assert status == 0
    for row in "full", "prompt":
        errors = {name: float(results[row, name]["error"]) for name in ("foveal", "math", "int8", "fp8")}
        assert max(errors["foveal"], errors["math"]) < 0.01 < errors["int8"] < errors["fp8"]
    assert re.search(r"mean, 8bit: [\d.]+x foveal, [\d.]+x best peer, [\d.]+x math\n", capsys.readouterr().out)


@pytest.mark.parametrize("suite", ["cpu-growth", pytest.param("growth", marks=NEEDS_GPU)])
def test_growth_is_relative_to_the_first_row_of_its_kind(run_bench, capsys, suite):
    status, results = run_bench(suite, suite=suite, rows=GROWTH_ROWS)
    assert status == 0
    rates = {name: float(line["rate"]) for (name, _), line in results.items()}
    printed = [float(ratio) for ratio in re.findall(r"(\d+\.\d{3})x", capsys.readouterr().out)]
    assert printed == pytest.approx([1, rates["short"] / rates["long"], 1], abs=2e-3, rel=2e-3)
    assert float(results["rounded", "foveal"]["error"]) > 0.01


def test_the_lengths_of_a_curve_run_in_one_race(run_bench, monkeypatch):
    races, race = [], timing.Timer.time_bursts
    monkeypatch.setattr(timing.Timer, "time_bursts", lambda *args: races.append(len(args[1])) or race(*args))
    run_bench("short", "long", suite="cpu-growth", rows=GROWTH_ROWS)
    assert races[0] == 2


@pytest.mark.parametrize("token", [0, -1])
def test_both_parts_of_a_mixed_batch_are_checked(token):
    workload = workloads.Workload("cpu", "row", 3, 40, 100, 4, 2, 32, 32, "causal", workloads.MIXED)
    inputs = mixed.MixedInputs(workload, torch.float32, rotated_bytes=0)
    out = mixed.together("cpu", inputs)(0)
    out[token] = 0
    error, limit = inputs.error(out)
    assert error > limit


@pytest.mark.parametrize(
    "feature", [name for name in FEATURES if name not in ("invariant", "latent", *CACHE_DTYPES, *PROMPT_FEATURES)]
)
def test_a_call_without_its_feature_is_wrong(feature):
    batch, q_len = (4, 1) if feature in CACHE_FEATURES else (1, 96)
    inputs = Inputs(workloads.Workload("cpu", "row", batch, q_len, 96, 4, 2, 32, 32, "causal", feature), torch.bfloat16)
    without = copy.copy(inputs)
    without.feature = Feature()
    error, limit = inputs.error(foveal_on("cpu", without)(0))
    assert error > limit


@pytest.mark.parametrize(
    ("feature", "shape", "plain_shape"),
    [
        ("softcap", (2, 64, 64), (2, 64, 64)),
        ("chunk", (1, 64, 64), (4, 16, 16)),
        ("window", (1, 65, 256), (1, 65, 96)),
        ("window", (3, 1, 256), (3, 1, 64)),
        ("tree", (3, 7, 107), (3, 7, 105)),
    ],
)
def test_the_plain_call_sees_as_many_keys(feature, shape, plain_shape):
    rest = 4, 2, 32, 32, "causal"
    expected = workloads.Workload("cpu", "row", *plain_shape, *rest)
    assert baseline_of(workloads.Workload("cpu", "row", *shape, *rest, feature)) == expected


def test_a_share_is_of_the_limit_that_bounds_the_row(run_bench, monkeypatch, tmp_path):
    monkeypatch.setattr(timing.Timer, "time_bursts", lambda timer, bursts, device: dict.fromkeys(bursts, 1.0))
    _, results = run_bench("prefill-sinks", "decode-fp8-cache", rows=FEATURE_ROWS)
    operations, cache_bytes = 2 * 4 * 64 * 96 * 97 // 2, 4 * 70 * 2 * 48
    prefill, decode = operations / (2 * 64**3), cache_bytes / 4096
    assert [float(line["share"]) for line in results.values()] == pytest.approx(
        [prefill, prefill, decode, 2 * decode], rel=1e-3
    )
    (costs,) = series.read([tmp_path / "results.csv"]).series.values()
    assert [bar.ratio for bar in costs.bars.values()] == [1, 1]


def test_nvfp4_is_timed_beside_fp8_and_against_its_own_bytes(run_bench, monkeypatch):
    formats, attend = [], foveal.cached_attention
    monkeypatch.setattr(
        foveal, "cached_attention", lambda *x, **rest: formats.append(x[3].k.dtype) or attend(*x, **rest)
    )
    monkeypatch.setattr(timing.Timer, "time_bursts", lambda timer, bursts, device: dict.fromkeys(bursts, 1.0))
    status, results = run_bench("decode-nvfp4-cache", rows=FEATURE_ROWS)
    assert (status, list(dict.fromkeys(formats))) == (0, [torch.float4_e2m1fn_x2, torch.float8_e4m3fn])
    own, plain = (float(line["share"]) for line in results.values())
    assert own / plain == pytest.approx(9 / 16, rel=1e-3)


def test_a_wrong_result_is_not_timed(run_bench, monkeypatch, capsys):
    attention = foveal.attention
    monkeypatch.setattr(foveal, "attention", lambda *tensors, **options: attention(*tensors))
    status, results = run_bench("prom*", "--peers", "flash")
    assert status == 1
    assert [(line["status"], bool(line["microseconds"])) for line in results.values()] == [
        ("wrong", False),
        ("ok", True),
    ]
    assert "WRONG" in capsys.readouterr().out


def test_a_nan_outside_the_sample_is_wrong():
    inputs = Inputs(workloads.Workload("cpu", "long", 1, 2000, 8, 1, 1, 8, 8, "none"), torch.float32)
    out = foveal_on("cpu", inputs)(0)
    error, limit = inputs.error(out)
    assert error < limit
    out[0, 1234] = math.nan
    assert inputs.error(out)[0] == math.inf


def test_decode_visits_its_copies_of_the_cache_in_turn():
    visited = []

    def recording(inputs):
        run = foveal_on("cpu", inputs)
        return lambda copy: visited.append(copy) or run(copy)

    workload = workloads.Workload("cpu", "step", 1, 1, 20, 2, 1, 8, 8, "causal")
    assert measure({"foveal": (workload, recording)}, torch.float32, timing.Timer(3, 0))["foveal"].status == "ok"
    assert visited == list(range(8))  # the check, the estimate, and in each round a call to warm up and a timed one


@pytest.mark.parametrize(
    ("name", "work", "unit"),
    [
        ("mla-prefill", 2 * 32 * (192 + 128) * 4096 * 4097 // 2, "TFLOP/s"),
        ("gemma-window", 2 * 16 * 512 * (8192 * 1024 - 1024 * 1023 // 2), "TFLOP/s"),
        ("key-padding", 2 * 24 * 256 * 4096 * (4096 + 3072 + 2048 + 1024), "TFLOP/s"),
        ("documents", 2 * 16 * 256 * 8 * 1024 * 1025 // 2, "TFLOP/s"),
        ("mla-b128-4k", 2 * 576 * 128 * 4096, "GB/s"),
        ("llama8b-ragged", 2 * 8 * 256 * (65536 + 128 * 31 * 32 // 2), "GB/s"),
    ],
)
def test_rates_count_only_visible_work(name, work, unit):
    per_second = work / (1e12 if unit == "TFLOP/s" else 1e9)
    assert BUILT_IN[name].rate(1e6, torch.bfloat16) == (pytest.approx(per_second), unit)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no row matches 'nothing'; use a suite \\(cpu\\)"),
        (["--peers", "cudnn"], "peer cudnn is not installed for these rows; use some of flash, math, flex"),
        (["--backends", "cuda-hopper"], "some rows run on cpu"),
    ],
)
def test_bad_arguments_are_refused_before_the_file_is_written(run_bench, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_bench(*arguments)
    assert not (tmp_path / "results.csv").exists()


def test_a_name_stays_text_in_a_spreadsheet_and_keeps_its_spelling_in_a_chart(run_bench, tmp_path, capsys):
    names = ["=1+1", "+1", "-1", "@A1", "'[/b]:smile:", "café"]
    rows = ROWS.splitlines()[0] + "".join(f"\n{{0}},{name},1,32,32,2,2,32,32,none" for name in names)
    status, lines = run_bench("CPU", "--peers=math", suite="CPU", rows=rows)
    assert status == 0
    assert [name for name, contender in lines if contender == "foveal"] == [
        *(f"'{name}" for name in names[:-1]),
        "café",
    ]
    printed = capsys.readouterr().out
    assert all(f"\n{name} bfloat16" in printed for name in names)
    assert list(series.read([tmp_path / "results.csv"]).series[series.Key("cpu", "bfloat16")].bars) == names
