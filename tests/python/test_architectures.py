"""Each architecture of the installed transformers agrees with eager and calls Foveal, or its user is told."""

import warnings

import pytest
import torch

from architectures import run, tiny
from tiny_models import tiny_model, transformers

interface = pytest.importorskip("foveal.transformers._interface")
names = transformers.models.auto.modeling_auto

ALL = [(kind, transformers.AutoModel) for kind in names.MODEL_MAPPING_NAMES]
ALL += [(kind, transformers.AutoModelForCausalLM) for kind in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
NOT_CALLED = "models call no attention backend"


def outcome(kind, auto, monkeypatch):
    """The same for both ways to ask for Foveal, or it fails."""
    if (built := tiny(kind, auto)) is None:
        return "not built"
    make, eager, inputs = built
    asked, calls = [], []
    registry = type(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS)
    for owner, name, log in (registry, "get_interface", asked), (interface, "attention", calls):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, log=log, **k: log.append(1) or real(*a, **k))
    # RecurrentGemma's state carries on the rows that see no key, which only eager fills. In transformers 5.17 Moshi's
    # eager attention forgets causality when there is no padding mask.
    # A padded query of a model that selects keys has none, and eager then gives it every key.
    selects = eager._supports_sdpa and any("indices" in (interface.keywords_of(type(x)) or ()) for x in eager.modules())
    if kind in ("recurrent_gemma", "moshi") or selects:
        eager.set_attn_implementation("sdpa")
    expected = inputs and run(eager, inputs)
    layers_ask = len(asked)

    def loaded():
        model = make("foveal")
        model.load_state_dict(eager.state_dict())
        return model

    def judge(way):
        calls.clear()
        try:
            with warnings.catch_warnings(record=True) as told:
                warnings.simplefilter("always")
                model = way()
            results = inputs and run(model, inputs)
        except ValueError as error:
            if 'use attn_implementation="eager"' not in str(error) or (NOT_CALLED in str(error) and layers_ask):
                raise
            return "refused"
        if not inputs:
            return "not run"
        for ours, theirs in zip(results, expected, strict=True):
            assert (ours - theirs).nan_to_num().norm() <= 1e-4 * theirs.nan_to_num(0, 0, 0).norm()
            assert not ours.isnan().any()
        is_told = any("do not run on Foveal" in str(each.message) for each in told)
        assert len(calls) >= layers_ask
        assert calls or is_told
        return "in part" if is_told else "agrees"

    first = judge(loaded)
    assert judge(lambda: eager.set_attn_implementation("foveal") or eager) == first
    return first


@pytest.mark.parametrize(
    ("kind", "expected"),
    {
        **dict.fromkeys(["gpt2", "vit", "whisper", "qwen2_vl", "qwen2_5_vl_vision", "deepseek_v32"], "agrees"),
        **dict.fromkeys(["git", "got_ocr2", "longt5"], "in part"),
        **dict.fromkeys(["deberta-v2", "xlnet", "wavlm", "mamba"], "refused"),
    }.items(),
)
def test_a_sample(kind, expected, monkeypatch):
    if kind not in names.MODEL_MAPPING_NAMES:
        pytest.skip("this release of transformers has no such model")
    assert outcome(kind, transformers.AutoModel, monkeypatch) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_architecture():
    outcomes, failures = [], {}
    for kind, auto in ALL:
        with pytest.MonkeyPatch.context() as monkeypatch:
            try:
                outcomes.append(outcome(kind, auto, monkeypatch))
            except Exception as error:
                failures[kind, auto.__name__] = repr(error)[:200]
    print({name: outcomes.count(name) for name in set(outcomes)})
    assert not failures
    assert outcomes.count("agrees") > len(ALL) / 2


def test_a_model_that_picks_its_layers_by_the_backends_name_is_refused():
    with pytest.raises(ValueError, match=f"gpt_neo {NOT_CALLED}"):
        tiny_model("gpt_neo", "foveal", attention_types=[[["global", "local"], 1]])


def test_a_switch_reaches_the_copies_of_a_config():
    model = transformers.T5Model(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8))
    for name in "foveal", "eager":
        model.set_attn_implementation(name)
        assert model.encoder.config._attn_implementation == model.decoder.config._attn_implementation == name


def test_a_refused_switch_changes_nothing():
    model = tiny_model("mamba")
    with pytest.raises(ValueError, match=NOT_CALLED):
        model.set_attn_implementation("foveal")
    assert model.config._attn_implementation == "eager"


def test_a_users_own_model_is_judged_by_its_layers():
    class Wrapper(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.parts = torch.nn.ModuleList([tiny_model("deberta-v2", "foveal"), tiny_model("llama", "foveal")])
            self.post_init()

    with pytest.warns(UserWarning, match="layers of Wrapper do not run on Foveal: DisentangledSelfAttention$"):
        model = Wrapper(transformers.PreTrainedConfig())
    assert [part.config._attn_implementation for part in model.parts] == ["eager", "foveal"]
