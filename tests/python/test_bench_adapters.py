import csv

import pytest
import torch

from backends import CPU, GPU, on
from foveal.__main__ import main
from foveal._tools.bench import models, timing
from foveal_benchmarks import adapters, generate
from tiny_models import TINY


@pytest.fixture
def run(backend, monkeypatch, tmp_path):
    """Returns a command's status, and the rows of its CSV file."""

    def run(*arguments):
        monkeypatch.setattr(timing, "require_gpu", lambda: backend.device)
        status = main(["bench", *arguments, "--rounds=1", f"--csv={tmp_path / 'out.csv'}"])
        return status, list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))

    shapes = {"prefill": adapters.Shape(2, 20, 20, 4, 2, 64), "decode": adapters.Shape(2, 1, 30, 4, 2, 64)}
    monkeypatch.setattr(adapters, "SHAPES", shapes)
    return run


@on(CPU + GPU[:1])
def test_each_adapter_computes_what_the_native_call_does(run):
    pytest.importorskip("diffusers")
    status, rows = run("adapters", "--round-ms=1")
    assert (status, len(rows)) == (0, 2 * len(adapters.ADAPTERS))
    assert all(float(row["of_native"]) > 0 for row in rows)


@on(CPU)
def test_a_wrong_adapter_fails_the_run(run, monkeypatch):
    monkeypatch.setitem(adapters.ADAPTERS, "sdpa", lambda q, *_: adapters.Pair(q.clone, q.neg))
    status, rows = run("adapters", "sdpa-decode", "--round-ms=1")
    assert (status, [row["agrees"] for row in rows]) == (1, ["False"])


@on(CPU + GPU[:1])
def test_every_side_generates_the_same_number_of_tokens(backend, run, monkeypatch):
    monkeypatch.setitem(models.CONFIGS, "tiny", TINY | {"model_type": "qwen3", "initializer_range": 0.05})
    monkeypatch.setattr(generate, "CASES", [generate.Case("tiny", 2, 5)])
    status, (row,) = run("generate", "tiny*", "--new-tokens=4")
    assert (status, row["name"], float(row["speedup"]) > 0) == (0, "tiny-b2-5", True)

    with torch.compiler.set_stance("force_eager"):
        (sides,) = generate.prepare(generate.CASES, backend.device, 4, compiled=True).values()
        shapes = {name: call().shape for name, call in sides.calls.items()}
    assert shapes == dict.fromkeys(["sdpa", "fused", "compiled"], (2, 9))
