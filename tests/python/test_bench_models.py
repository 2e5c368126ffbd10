import pytest
import torch

from backends import CPU, GPU, on
from foveal._tools.bench import models, timing
from tiny_models import TINY, transformers


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama3.2-1b", 1_235_814_400), ("qwen2.5-0.5b", 494_032_768), ("qwen3-0.6b", 596_049_920)],
)
def test_the_configs_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**models.CONFIGS[name]))
    assert model.num_parameters() == parameters


@on(CPU + GPU[:1])
def test_both_sides_repeat_the_same_step(backend, monkeypatch):
    monkeypatch.setitem(models.CONFIGS, "tiny", TINY | {"model_type": "qwen3", "initializer_range": 0.05})
    cases = [models.Case("tiny", 1, 8), models.Case("tiny", 2, 5)]
    rows = list(models.measure(cases, backend.device, compiled=False, timer=timing.Timer(2, 1)))
    assert [row.agrees and row.speedup > 0 for row in rows] == [True, True]
