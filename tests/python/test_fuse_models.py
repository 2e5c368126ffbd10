"""Models of many kinds fuse by one mechanism, and give their eager logits."""

import copy

import pytest
import torch

from architectures import tiny
from backends import CPU, on
from test_fuse import CACHE, FP8, assert_alike, causal_model, everywhere, fuse, generate
from tiny_models import TINY, assert_close, prompts, tiny_model, transformers

pytestmark = pytest.mark.filterwarnings("ignore:the fused model runs without CUDA graphs")

KINDS = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LFM = WINDOWS | {"mlp_layer_types": ["dense"] * 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}

# Each model's settings, and what the kernel takes over in each of its attention layers.
MODELS = {
    "qwen3_moe": (EXPERTS, ["norm rope"] * 2),
    "qwen3_next": (LINEAR | EXPERTS | {"shared_expert_intermediate_size": 16}, ["norm rope gate"]),
    "qwen3_5_text": (LINEAR, ["norm rope gate"]),
    "afmoe": (WINDOWS | {"num_dense_layers": 2}, ["norm rope gate", "norm gate"]),
    "lfm3": (LFM, ["norm rope gate"] * 2),  # a gate for each head
    "mixtral": ({"num_local_experts": 2, "sliding_window": 4}, ["rope"] * 2),
    "gemma2": ({}, ["rope"] * 2),
    "gemma3_text": ({}, ["norm rope"] * 2),
    "gemma4_text": (
        {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 4,
            "layer_types": WINDOWS["layer_types"] * 2,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": TINY["vocab_size"],
            "hidden_size_per_layer_input": 8,
        },
        ["norm rope", "norm rope", "", ""],
    ),
    "gpt_oss": ({}, ["rope"] * 2),
    "llama4_text": (
        {
            "num_local_experts": 2,
            "intermediate_size_mlp": 16,
            "attention_chunk_size": 6,
            "no_rope_layers": [1, 0],
            "floor_scale": 8,
        },
        ["norm", ""],
    ),
    "phi3": (
        {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.5}, "original_max_position_embeddings": 32},
        ["rope"] * 2,
    ),
    "olmo3": (WINDOWS, ["norm rope"] * 2),
    "smollm3": ({"no_rope_layers": [1, 0]}, ["rope", ""]),
    "granite": ({"attention_multiplier": 0.4, "residual_multiplier": 0.7, "embedding_multiplier": 3.0}, ["rope"] * 2),
    "glm4": ({}, ["rope"] * 2),
    "deepseek_v3": ({}, ["latent"] * 2),
    "llama": (
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 23},
        ["rope"] * 2,
    ),
    "gpt2": ({}, ["", ""]),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def model_of(kind, device="cpu"):
    if kind not in KINDS:
        pytest.skip("this release of transformers has no such model")
    return causal_model(kind, device, **copy.deepcopy(MODELS.get(kind, [{}])[0]))


def taken_over(model):
    plan = next(vars(x)["_foveal_fusion"] for x in model.modules() if "_foveal_fusion" in vars(x)).state.plan
    fields = {"norm": "norms", "rope": "rotation", "gate": "is_gated"}
    steps = [
        {name: getattr(x.deferral, field, None) for name, field in fields.items()} | {"latent": x.expansion}
        for x in plan.layers
    ]
    return [" ".join(name for name, step in each.items() if step) for each in steps]


@on(CPU)
@pytest.mark.parametrize(
    ("kind", "count", "heads"), [("qwen3", 2, False), ("olmo3", 2, True), ("gemma4_text", 3, False)]
)
def test_which_norms_the_kernel_takes(backend, kind, count, heads):
    eager, inputs = model_of(kind), prompts(backend, [7, 4])
    ours = fuse(copy.deepcopy(eager))
    norms = ours.model._foveal_fusion.state.plan.layers[0].deferral.norms
    assert [norm.heads is not None for norm in norms] == [heads] * count

    for model in ours, eager:  # a hook brings the last of them back
        attention = model.model.layers[0].self_attn
        getattr(attention, "v_norm", attention.k_norm).register_forward_hook(lambda _, __, out: out * 3)
    assert_alike(generate(ours, inputs), generate(eager, inputs))


def in_pieces(model, inputs, ends):
    """The logits of the real tokens, from calls that continue one cache."""
    (tokens, real), cache, logits = inputs.values(), transformers.DynamicCache(config=model.config), []
    positions = (real.cumsum(1) - 1).clamp(min=0)
    for start, end in zip([0, *ends], ends, strict=False):
        given = {"attention_mask": real[:, :end], "position_ids": positions[:, start:end], CACHE: cache}
        logits.append(model(tokens[:, start:end], **given).logits)
    return torch.cat(logits, 1)[real[:, : ends[-1]].bool()]


@everywhere
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_gives_its_eager_logits(backend, kind):
    """The text outgrows the rings, and the lengths at which RoPE's frequencies or Llama 4's temperature change."""
    eager = model_of(kind, backend.device)
    ours = fuse(copy.deepcopy(eager), cuda_graph=backend.device == "cuda")
    assert taken_over(ours) == MODELS[kind][1]
    inputs = prompts(backend, [21, 18])
    assert_alike(generate(ours, inputs), generate(eager, inputs))
    inputs = prompts(backend, [40, 35])
    assert_close(*(in_pieces(model, inputs, [9, 10, 30, 31, 34, 40]) for model in (ours, eager)))
    assert_close(*(model(inputs["input_ids"], use_cache=False).logits for model in (ours, eager)))


@on(CPU)
@pytest.mark.sweep
@pytest.mark.parametrize("kind", [x for x in MODELS if x not in ("llama", "phi3")])  # RoPE branches on positions
def test_a_step_compiles_as_one_graph(backend, kind):
    torch.compiler.reset()
    eager = model_of(kind)
    ours, tokens = fuse(copy.deepcopy(eager)), prompts(backend, [20])["input_ids"]
    cache = ours(tokens[:, :19])[CACHE]
    logits = torch.compile(ours, fullgraph=True, backend="eager")(tokens[:, 19:], **{CACHE: cache}).logits
    assert_close(logits, eager(tokens).logits[:, 19:])


@on(CPU)
@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v3", "qwen3_next"])
def test_beams_reorder_rings_latents_and_recurrent_states(backend, kind):
    eager, inputs = model_of(kind), prompts(backend, [18, 15])
    assert_alike(*(generate(model, inputs, num_beams=2) for model in (fuse(copy.deepcopy(eager)), eager)))


@on(CPU)
def test_deepseek_caches_only_its_latents(backend):
    eager, tokens = model_of("deepseek_v3"), prompts(backend, [8])["input_ids"]
    ours = fuse(copy.deepcopy(eager))
    cache = copy.deepcopy(ours(tokens[:, :6])[CACHE])
    for layer in cache.layers[0].store.layers:
        assert layer.k.shape[2:] == (1, 32 + 8)
        assert layer.v.data_ptr() == layer.k.data_ptr()
    assert_close(ours(tokens[:, 6:], **{CACHE: cache}).logits, eager(tokens).logits[:, 6:])


@on(CPU)
def test_a_failed_call_spoils_recurrent_states(backend):
    ours, tokens = fuse(model_of("qwen3_next")), prompts(backend, [4])["input_ids"]
    cache = transformers.DynamicCache(config=ours.config)

    def fail():
        with ours.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            ours(tokens, **{CACHE: cache})

    fail()
    assert_close(ours(tokens, **{CACHE: cache}).logits, ours(tokens).logits)
    fail()
    with pytest.raises(ValueError, match="recurrent states; pass an empty cache"):
        ours(tokens, **{CACHE: cache})


@on(CPU)
@pytest.mark.parametrize("kind", ["gemma3_text", "gemma4_text", "phi3", "gpt_oss"])
def test_an_fp8_cache_finds_its_bounds_in_any_layout(backend, kind):
    """Each stored byte stays below the largest, and the largest of a layer is no more than 200 times smaller."""
    ours = fuse(model_of(kind), cache_dtype=FP8)
    store = ours(**prompts(backend, [12, 12]))[CACHE].layers[0].store
    for x in (x[:, :12].float().abs() for layer in store.layers for x in (layer.k, layer.v)):
        assert 448 / 200 < x.max() < 448


@everywhere
@pytest.mark.parametrize(
    ("kind", "targets", "steps"),
    [("gemma3_text", ["q_proj", "k_proj", "v_proj"], "norm rope"), ("deepseek_v3", ["kv_b_proj"], "")],
)
def test_a_peft_model(backend, kind, targets, steps):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    eager = peft.get_peft_model(model_of(kind, backend.device), config).eval()
    ours, inputs = fuse(copy.deepcopy(eager), cuda_graph=backend.device == "cuda"), prompts(backend, [7, 4])
    assert taken_over(ours) == [steps] * 2
    assert_alike(generate(ours, inputs), generate(eager, inputs))
    with ours.disable_adapter(), eager.disable_adapter():
        assert_alike(generate(ours, inputs), generate(eager, inputs))


def with_an_image(kind, device):
    """A vision-language model, and two prompts with an image of four tokens each."""
    sight = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    tokens, real = torch.randint(1, 90, (2, 20)), (torch.arange(20) >= torch.tensor([[0], [2]])).long()
    tokens[:, 4:10] = torch.tensor([95, 96, 96, 96, 96, 94])
    inputs, is_image = {"input_ids": tokens, "attention_mask": real}, (tokens == 96).long()
    if kind == "gemma3":  # an image's tokens see one another
        sight |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
        text, settings = TINY | WINDOWS, {"mm_tokens_per_image": 4, "image_token_index": 96}
        inputs |= {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": is_image}
    else:  # they have three positions each
        sight |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
        text = TINY | {"rope_parameters": {"rope_theta": 1e2, "mrope_section": [4, 2, 2]}}
        settings = {"image_token_id": 96, "vision_start_token_id": 95}
        grid = torch.tensor([[1, 4, 4]] * 2)
        inputs |= {"pixel_values": torch.randn(32, 96), "image_grid_thw": grid, "mm_token_type_ids": is_image}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=sight, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model.eval().requires_grad_(False).to(device), {name: x.to(device) for name, x in inputs.items()}


@everywhere
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_the_text_part_of_a_vision_language_model(backend, kind):
    eager, inputs = with_an_image(kind, backend.device)
    ours = fuse(copy.deepcopy(eager), cuda_graph=backend.device == "cuda")
    assert taken_over(ours) == ["norm rope"] * 2
    assert ours.config.vision_config._attn_implementation == "eager"
    assert_alike(generate(ours, inputs), generate(eager, inputs))


@on(CPU)
def test_a_base_model(backend):
    eager, inputs = tiny_model("gemma2"), prompts(backend, [9])
    assert_close(fuse(copy.deepcopy(eager))(**inputs).last_hidden_state, eager(**inputs).last_hidden_state)


def outcome(kind):
    """What becomes of a model of this type. It fails if the model fuses and is wrong."""
    _, model, calls = tiny(kind, transformers.AutoModelForCausalLM) or [None] * 3
    if not calls:
        return "not built"
    if kind == "recurrent_gemma":  # its state carries on the rows that see no key, which only eager fills
        model.set_attn_implementation("sdpa")
    for module in model.modules():  # BERT and its relatives are causal only on request
        for owner in module, getattr(module, "config", None):
            if getattr(owner, "is_decoder", None) is False and hasattr(model.config, "add_cross_attention"):
                owner.is_decoder = True
    tokens, padded = torch.randint(3, 60, (2, 19)), (torch.arange(19) >= torch.tensor([[0], [3]])).long()
    inputs = [{"input_ids": tokens, "attention_mask": mask} for mask in (padded, torch.ones_like(padded))]
    expected = [generate(model, each, max_new_tokens=3, min_new_tokens=3, use_cache=True) for each in inputs]
    try:
        fuse(model)
    except ValueError as error:
        if not str(error).startswith(f"cannot fuse {type(model).__name__}: it"):
            raise
        return "refused"
    for each, eager in zip(inputs, expected, strict=True):
        ours = generate(model, each, max_new_tokens=3, min_new_tokens=3, use_cache=True)
        assert any(type(layer).__name__ == "FusedLayer" and layer.store.length == 21 for layer in ours[CACHE].layers)
        ours, eager = (torch.stack(x.logits).nan_to_num(neginf=0) for x in (ours, eager))
        assert (ours - eager).norm() <= 1e-4 * eager.norm()
    return "fused"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_causal_model():
    outcomes, failures = [], {}
    for kind in KINDS:
        try:
            outcomes.append(outcome(kind))
        except Exception as error:
            failures[kind] = repr(error)[:200]
    print({name: outcomes.count(name) for name in set(outcomes)})
    assert not failures
    assert outcomes.count("fused") >= 80
