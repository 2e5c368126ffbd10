import pytest
import torch

from backends import CPU, GPU, on
from foveal.__main__ import main
from foveal._tools.bench import models, series, timing
from tiny_models import TINY, transformers


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama3.2-1b", 1_235_814_400),
        ("qwen2.5-0.5b", 494_032_768),
        ("qwen3-0.6b", 596_049_920),
        ("gemma3-1b", 999_885_952),
    ],
)
def test_the_configs_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**models.CONFIGS[name]))
    assert model.num_parameters() == parameters


@on(CPU + GPU[:1])
def test_both_sides_repeat_the_same_step(backend, monkeypatch, tmp_path):
    monkeypatch.setitem(models.CONFIGS, "tiny", TINY | {"model_type": "qwen3", "initializer_range": 0.05})
    monkeypatch.setattr(models, "CASES", [*models.CASES, models.Case("tiny", 1, 8), models.Case("tiny", 2, 5)])
    monkeypatch.setattr(timing, "require_gpu", lambda: backend.device)
    assert main(["bench", "models", "model-tiny*", "--rounds=2", "--round-ms=1", f"--csv={tmp_path / 'out.csv'}"]) == 0
    bars = series.read([tmp_path / "out.csv"]).series[series.Key("models", "bfloat16")].bars
    assert [bar.ratio > 0 for bar in bars.values()] == [True, True]
