import csv
import math
import re
import sys
from dataclasses import replace
from statistics import geometric_mean
from xml.etree import ElementTree

import pytest
import torch

import foveal
import stand_in_peers
from foveal.__main__ import main
from foveal._api._sweep import Gpu, kernels_of
from foveal._tools.bench import limits, timing
from foveal._tools.bench.measure import Result
from foveal_benchmarks.race import command, drawn, flashinfer_calls, goals, listed, measure, ours
from foveal_benchmarks.race.inputs import Check, Inputs
from foveal_benchmarks.race.peers import CASCADE, FLASHINFER_FA2, FLASHMLA, PEERS, TORCH, VLLM, XQA
from foveal_benchmarks.race.step import Layer, Request, Step

H100 = Gpu(90, 132, 227 << 10)
LAYER, LATENT = Layer(4, 2, 64), Layer(4, 1, 96, latent=64, page_size=64)


def step_of(layer, *requests, **rest):
    return Step("listed", "step", layer, tuple(Request(*each) for each in requests), (), device="cpu", **rest)


SMALL = {
    "window": step_of(LAYER._replace(window=20), (1, 70), (1, 16), (1, 33)),
    "fp8": step_of(LAYER._replace(fp8=True), (1, 170), (1, 128)),
    "mixed": step_of(LAYER._replace(window=20, softcap=1.0), (30, 90), (1, 48), (4, 50), (9, 9), bound=500),
    "pages of 1": step_of(LAYER._replace(page_size=1), (5, 5), (3, 40)),
    "prefix": step_of(LAYER, (2, 64), (1, 49), (1, 75), shared=48, with_prefixes=True),
    "latent": step_of(LATENT, (2, 64), (2, 130)),
}
SPARSE = Layer(8, 1, 576, latent=512, page_size=64, selected=20)
SELECTED = {
    "records": step_of(SPARSE._replace(records=True), (1, 64), (1, 130)),
    "selecting prompt": step_of(SPARSE, (5, 100)),
}


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    monkeypatch.setattr(limits, "GEMM_SIZE", {"cpu": 64, "cuda": 64})
    monkeypatch.setattr(limits, "READ_BYTES", {"cpu": 4096, "cuda": 4096})
    monkeypatch.setattr(measure, "ROTATED_BYTES", 100_000)
    monkeypatch.setattr(flashinfer_calls, "WORKSPACE_BYTES", 16)


@pytest.fixture
def stand_ins(monkeypatch):
    for name, module in stand_in_peers.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def run_race(tmp_path, monkeypatch):
    """On the CPU. Returns the exit status, and the lines of the CSV file by step and contender."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*arguments):
        path = tmp_path / "race.csv"
        status = main(["race", *arguments, "--rounds=1", "--round-ms=0", f"--csv={path}"])
        lines = csv.DictReader(path.read_text().splitlines()) if path.exists() else None
        return status, lines and {(line["name"], line["contender"]): line for line in lines}

    return run


def race(step, *peers):
    timer = timing.Timer(1, 0)
    return measure.race(step, peers, timer, limits.Limits(timer)).results


def test_a_race_has_a_table_a_file_and_a_chart(run_race, capsys, tmp_path):
    status, lines = run_race("drawn", "prompts-softcap", "mla-16-*", "prefix-8k-*", "--seed=7", "--steps=12")
    assert status == 0
    assert lines.pop(("prompts-softcap/32", TORCH))["status"] == "refused"
    assert [line["status"] for line in lines.values()] == ["ok"] * 29
    times = {key: float(line["microseconds"]) for key, line in lines.items()}
    ratios = {name: time / times[name, "foveal"] for (name, peer), time in times.items() if peer == TORCH}
    ratios = {name: ratio for name, ratio in ratios.items() if name.startswith("seed7-")}

    printed = capsys.readouterr().out
    mean, worst, name = re.search(r"\ndrawn +12 of 12 +\d+ +([\d.]+)x +([\d.]+)x +(\S+)", printed).groups()
    expected = geometric_mean(ratios.values()), min(ratios.values())
    assert (float(mean), float(worst)) == pytest.approx(expected, abs=1e-3, rel=1e-4)
    assert ratios[name] == min(ratios.values())
    assert "torch, refused on prompts-softcap/32: takes no step with a softcap" in printed
    assert "verdict" not in printed

    pytest.importorskip("matplotlib")
    assert main(["bench", "--draw", str(tmp_path / "race.csv"), "--into", str(tmp_path)]) == 0
    chart = " ".join(ElementTree.parse(tmp_path / "drawn-bfloat16.svg").getroot().itertext())
    assert f"{ratios[name]:.2f}x  {name}" in chart
    assert f"Lost: {sum(ratio < 1 for ratio in ratios.values())} of 12." in chart
    assert {path.stem for path in tmp_path.glob("*.svg")} >= {"headline", "mla-bfloat16", "prefix-bfloat16"}


def test_a_cost_is_measured_from_a_plain_step_in_the_same_rounds(run_race, monkeypatch, capsys):
    calls, races, attend, time_bursts = [], [], foveal.cached_attention, timing.Timer.time_bursts

    def recording(*operands, **options):
        calls.append((options["max_kv_len"], "prefixes" in options))
        return attend(*operands, **options)

    monkeypatch.setattr(foveal, "cached_attention", recording)
    monkeypatch.setattr(timing.Timer, "time_bursts", lambda *args: races.append(list(args[1])) or time_bursts(*args))
    status, lines = run_race("unshared-decode-b96-chat", "keys-32k-to-320k", "--shrink=64")
    assert (status, races.count(["foveal", "plain"])) == (0, 2)
    (keys, _), *_ = calls
    assert list(dict.fromkeys(calls)) == [(keys, True), (keys, False), (5121, False), (513, False)]
    printed = capsys.readouterr().out
    for name in "unshared-decode-b96-chat/64", "keys-32k-to-320k/64":
        own, plain = (float(lines[name, contender]["microseconds"]) for contender in ("foveal", "plain"))
        cost = float(re.search(rf"\n{name} .* (\S+)%", printed)[1])
        assert cost == pytest.approx(100 * (own / plain - 1), abs=0.1, rel=1e-3)


@pytest.mark.parametrize(("time", "met"), [(101, 15), (105, 1), (111, 0)])
def test_each_cost_has_a_goal(time, met):
    results = {"foveal": Result("ok", time), "plain": Result("ok", 100)}
    cells = [goals.cost_cells(measure.Raced(step, results), is_judged=True) for step in listed.STEPS if step.plain]
    assert [each["verdict"] for each in cells] == ["missed"] * (15 - met) + ["met"] * met


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_race_runs_on_a_gpu(tmp_path):
    arguments = "drawn --steps=3 --shrink=8 --peers=torch --rounds=1 --round-ms=0"
    assert main(["race", *arguments.split(), f"--csv={tmp_path / 'race.csv'}"]) == 0


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_is_asked_for_the_step_that_the_oracle_computes(stand_ins, peer):
    results = {name: race(step, peer) for name, step in (SMALL | SELECTED).items()}
    assert {each["foveal"].status for each in results.values()} == {"ok"}
    assert {name: each[peer].note for name, each in results.items() if each[peer].status in ("wrong", "failed")} == {}
    taken = {name for name, each in results.items() if each[peer].microseconds}
    expected = {
        CASCADE: {"prefix"},
        FLASHMLA: {"latent", *SELECTED},
        XQA: {"window", "fp8"},
        FLASHINFER_FA2: set(SMALL),
    }
    assert taken == expected[peer] if peer in expected else taken >= {"window", "pages of 1", "prefix"}


def test_each_step_names_peers_that_take_it():
    for step in (*listed.STEPS, *(drawn.draw(0, number) for number in range(50))):
        assert step.peers or step.plain
        assert [PEERS[name].refusal(step) for name in step.peers] == [""] * len(step.peers), step.name


def test_a_missing_peer_is_reported_and_fails_the_race(run_race, monkeypatch, capsys):
    monkeypatch.setitem(PEERS, TORCH, replace(PEERS[TORCH], module="absent_peer"))
    status, lines = run_race("drawn", "--steps=5")
    assert status == 1
    assert [line["status"] for line in lines.values()] == ["ok", "failed"] * 5
    printed = capsys.readouterr().out
    assert "torch is missing" in printed
    assert "torch, failed on seed0-000/32, seed0-001/32, seed0-002/32 and 2 more: ModuleNotFoundError" in printed


def test_an_interrupted_race_keeps_its_steps(run_race, monkeypatch, capsys, tmp_path):
    def race_once(*arguments):
        if len((tmp_path / "race.csv").read_text().splitlines()) == 3:
            raise KeyboardInterrupt
        return measure.race(*arguments)

    monkeypatch.setattr(command, "race", race_once)
    with pytest.raises(KeyboardInterrupt):
        run_race("drawn", "--steps=5")
    assert re.search(r"\ndrawn +1 of 1 ", capsys.readouterr().out)


@pytest.mark.parametrize("option", ["window", "softcap", "causal"])
def test_a_call_without_an_option_is_wrong_and_not_timed(monkeypatch, option):
    attend, absent = foveal.cached_attention, {option: False if option == "causal" else None}
    monkeypatch.setattr(foveal, "cached_attention", lambda *operands, **options: attend(*operands, **options | absent))
    result = race(SMALL["pages of 1" if option == "causal" else "mixed"])["foveal"]
    assert (result.status, result.microseconds) == ("wrong", None)


@pytest.mark.parametrize("in_eight_bits", [False, True])
@pytest.mark.parametrize(("token", "value"), [(0, 0), (299, 0), (300, 0), (301, 0), (150, math.nan)])
def test_a_wrong_group_of_heads_in_any_request_is_found(token, value, in_eight_bits):
    inputs = Inputs(step_of(LAYER._replace(window=200), (300, 600), (1, 3000), (1, 2)))
    out, error_of = ours.prepare(inputs)(0), Check(inputs).error_of(in_eight_bits)
    error, limit = error_of(out)
    assert error < limit
    out[token, 2:] = value
    error, limit = error_of(out)
    assert error > limit


def test_only_a_peer_that_rounds_q_gets_the_limit_of_eight_bits(stand_ins, monkeypatch):
    assert race(SMALL["fp8"], VLLM)[VLLM].status == "ok"
    monkeypatch.setitem(PEERS, VLLM, replace(PEERS[VLLM], rounds_q=False))
    assert race(SMALL["fp8"], VLLM)[VLLM].status == "wrong"


def test_requests_share_only_their_prefix_and_hold_no_page_behind_a_window():
    table = Inputs(SMALL["prefix"]).page_table
    assert table[:, :3].eq(table[0, :3]).all()
    assert sorted([*table[0, :3], *table[:, 3:][table[:, 3:] > 0]]) == list(range(1, 8))
    assert Inputs(SMALL["window"]).page_table[0].nonzero().flatten().tolist() == [3, 4]
    assert Inputs(SMALL["mixed"]).page_table.shape == (4, 512 // 16)


def test_only_histories_rotate_through_copies():
    history, fresh = (Inputs(step_of(LAYER, (tokens, 48)), 10**5) for tokens in (1, 48))
    assert len({k.data_ptr() for k, _ in history.pools}) == 10**5 // (64 * 2 * 64 * 2 * 2) + 1
    assert len(fresh.pools) == 1


@pytest.mark.parametrize(
    ("name", "pairs", "keys", "tokens"),
    [("window", 20 + 16 + 20, 56, 3), ("prefix", 63 + 64 + 49 + 75, 48 + 16 + 1 + 27, 4)],
)
def test_work_counts_visible_pairs_and_each_key_once(name, pairs, keys, tokens):
    assert (SMALL[name].operations, SMALL[name].moved_bytes) == (pairs * 4 * 256, keys * 512 + tokens * 4 * 256)


@pytest.mark.parametrize("name", ["decode-fp8-b96-chat", "mixed-drafts", "prompts-pages1", "mla-128-heads-draft2"])
def test_kernels_are_named_ahead_without_memory(name):
    (step,) = (replace(step.shrunk(16), device="cpu") for step in listed.STEPS if step.name == name)
    assert ours.kernels_for([step], H100) == kernels_of(ours.calls_of(Inputs(step)), H100, with_smaller=False) != set()


def test_compiling_ahead_calls_each_kind_of_module_once_and_outlasts_a_failure(monkeypatch, capsys):
    def compile_each(jobs):
        raise OSError(f"no room for sm_{next(jobs)[2]}")

    called = []
    recording = replace(PEERS[XQA], module="math", call=lambda _, inputs: lambda copy: called.append(inputs.step.layer))
    monkeypatch.setitem(PEERS, XQA, recording)
    monkeypatch.setattr(measure, "compile_each", compile_each)
    monkeypatch.setattr(Gpu, "of", lambda device: H100)
    for name in "current_device", "synchronize":
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    measure.compile_ahead({step: [XQA, VLLM] for step in (*SMALL.values(), SMALL["fp8"].shrunk(2))})
    assert sorted(called, key=lambda layer: layer.fp8) == [SMALL["window"].layer, SMALL["fp8"].layer]
    assert "after this failure: no room for sm_90" in capsys.readouterr().out


def test_a_shrunk_step_keeps_its_kinds_of_request():
    step = step_of(LAYER, (4, 1604), (1, 500), (16, 916), (2000, 2320), shared=320).shrunk(2)
    assert (step.name, step.shared, step.requests) == ("step/2", 160, ((4, 804), (9, 459), (1000, 1160)))


def test_a_seed_gives_the_same_steps_and_another_seed_others():
    assert drawn.draw(1, 5) == drawn.draw(1, 5)
    assert len({drawn.draw(seed, number).requests for seed in (1, 11) for number in (1, 11)}) == 4


def test_the_draw_covers_its_ranges():
    steps = [drawn.draw(0, number) for number in range(1000)]
    layers = [step.layer for step in steps]
    assert {layer.q_heads / layer.kv_heads for layer in layers} == {2, 4, 5, 7, 8, 16}
    assert {layer.head_dim for layer in layers} == {64, 128, 256}
    assert {layer.window for layer in layers} == {None, 128, 1024}
    assert sum(layer.fp8 for layer in layers) == pytest.approx(1000 / 3, rel=0.15)

    decodes = [[each.tokens for each in step.requests if each.decodes] for step in steps]
    assert min(map(len, decodes)) == 0
    assert 150 < max(map(len, decodes)) <= 160
    assert sum(4 in each for each in decodes) == pytest.approx(sum(map(bool, decodes)) / 4, rel=0.15)
    assert {len(step.requests) - len(each) for step, each in zip(steps, decodes, strict=True)} == {0, 1, 2, 6}

    chunks = [each for step in steps for each in step.requests if not each.decodes]
    assert min(chunks).tokens == 16
    assert 1900 < max(chunks).tokens <= 2000
    assert sum(each.keys > each.tokens for each in chunks) == pytest.approx(len(chunks) / 2, rel=0.1)
    histories = {keys - tokens for step in steps for tokens, keys in step.requests} - {0}
    assert min(histories) == 100
    assert 25_000 < max(histories) <= 30_000


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ([(11, 20), (12, 12), (20, 11), (11, 11)], "met"),
        ([(10.5, 20)] * 4, "missed"),
        ([(20, 20)] * 3 + [(20, 9.9)], "missed"),
        ([(20, 20)] * 3 + [(20, None)], "incomplete: 3 of 4 count"),
        ([(20, 20)] * 2, "incomplete: 2 of 4 count"),
    ],
)
def test_a_goal_needs_its_mean_its_worst_and_every_peer(times, verdict):
    steps = [step for step in listed.STEPS if step.suite == "mla"]
    races = [
        measure.Raced(step, {"foveal": Result("ok", 10)} | {name: Result("ok", time) for name, time in peers})
        for step, each in zip(steps, times, strict=False)
        for peers in [zip(step.peers, each, strict=True)]
    ]
    (record,) = goals.records(races, is_judged=True)
    assert (record["goals"], record["verdict"]) == ("1.1x, 1x", verdict)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "no row matches 'nothing'; use a suite (drawn, listed, mla, sparse, prefix, cost)"),
        ("mla --seed 0", "--seed applies only to drawn steps"),
        ("mla --steps 9", "--steps applies only to drawn steps"),
        ("--peers xqa", "peer xqa needs a GPU"),
        ("decode-b1-3k --shrink 1 --max-kv-len 3000", "decode-b1-3k needs at least 3001"),
    ],
)
def test_bad_arguments_are_refused_before_the_file_is_written(run_race, capsys, arguments, message):
    assert run_race(*arguments.split()) == (1, None)
    assert message in capsys.readouterr().err
