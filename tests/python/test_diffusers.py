"""Tiny random diffusers models, on Foveal and on their default attention."""

import copy
import inspect
import re
import warnings
from contextlib import contextmanager, suppress
from functools import cache, partial

import pytest
import torch

import foveal
from backends import CPU, GPU, on

diffusers = pytest.importorskip("diffusers", reason="diffusers is not installed; pip install '.[diffusers]'")

from diffusers.hooks import HookRegistry, ModelHook  # noqa: E402
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook  # noqa: E402
from diffusers.models.attention_dispatch import attention_backend  # noqa: E402
from diffusers.models.attention_processor import Attention, AttnProcessor  # noqa: E402
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock  # noqa: E402
from diffusers.models.transformers.transformer_kandinsky import Kandinsky5Attention  # noqa: E402

from foveal._runtime import _launch  # noqa: E402
from foveal.diffusers import disable, enable  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*off Foveal", "ignore:flex_attention called without")

KEEP = torch.arange(8) < torch.tensor([[8], [3]])  # of the text
JOINT = {  # of the transformers in which image and text attend together
    "in_channels": 4,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "joint_attention_dim": 32,
    "pooled_projection_dim": 32,
}


def joint_inputs(*image):
    return {
        "hidden_states": torch.randn(2, *image),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([1, 500]),
    }


def flux():
    model = diffusers.FluxTransformer2DModel(**JOINT, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8))
    ids = {"img_ids": torch.randint(10, (100, 3)), "txt_ids": torch.zeros(8, 3)}
    return model, joint_inputs(100, 4) | ids | {"timestep": torch.rand(2)}


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, text_dim=32, ffn_dim=32, num_layers=1
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 12, 12),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "timestep": torch.tensor([1, 500]),
    }


def sd3():
    model = diffusers.SD3Transformer2DModel(**JOINT, sample_size=20, num_layers=2, caption_projection_dim=32)
    return model, joint_inputs(4, 20, 20)


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(80,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=32,
        attention_head_dim=2,  # which counts the heads, so each has 40 channels
        norm_num_groups=8,
    )
    return model, {"sample": torch.randn(2, 4, 10, 10), "timestep": 1, "encoder_hidden_states": torch.randn(2, 8, 32)}


def cosmos():
    """Its processors name no backend."""
    sizes = {"text_embed_dim": 32, "adaln_lora_dim": 4, "max_size": (4, 16, 16), "concat_padding_mask": False}
    model = diffusers.CosmosTransformer3DModel(4, 4, 2, 24, num_layers=1, **sizes)
    return model, {
        "hidden_states": torch.randn(2, 4, 3, 12, 12),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "timestep": torch.tensor([1, 500]),
    }


def anyflow():
    model = diffusers.AnyFlowFARTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        in_channels=4,
        out_channels=4,
        text_dim=32,
        ffn_dim=32,
        num_layers=1,
    )
    return model, {
        "hidden_states": torch.randn(1, 2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(1, 8, 32),
        "timestep": torch.full((1, 2), 600.0),
        "r_timestep": torch.full((1, 2), 300.0),
        "chunk_partition": [1, 1],
    }


CALLS = {flux: 2, wan: 2, sd3: 2, unet: 4, cosmos: 2}  # one for each attention layer


def built(make, device="cpu"):
    model, inputs = make()
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    return model.to(device).eval().requires_grad_(False), inputs


@contextmanager
def counted():
    """The options of each call that reaches the engine."""
    calls, attend = [], _launch.attend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_launch, "attend", lambda *args, **named: calls.append(args[3]) or attend(*args, **named))
        yield calls


def difference(out, expected):
    return float((out - expected).norm() / expected.norm())


@on(CPU + GPU[:1])
@pytest.mark.parametrize("make", CALLS, ids=lambda make: make.__name__)
def test_a_model_agrees_with_its_default_attention(backend, make, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs = built(make, backend.device)
    expected = model(**inputs).sample
    for precision, least, most in (None, 0, 1e-5), ("8bit", 1e-5, 0.02):
        with counted() as calls:
            out = enable(model, precision=precision)(**inputs).sample
        assert ["precision" in options for options in calls] == [bool(precision)] * CALLS[make]
        assert least <= difference(out, expected) <= most
    with counted() as calls:
        assert torch.equal(disable(model)(**inputs).sample, expected)
    assert not calls


@pytest.mark.parametrize(
    ("make", "masks"),
    [
        (unet, {"encoder_attention_mask": KEEP}),
        (flux, {"joint_attention_kwargs": {"attention_mask": torch.cat([KEEP, torch.ones(2, 100).bool()], 1)}}),
    ],
    ids=["unet", "flux"],
)
def test_masks_are_kept(make, masks):
    model, inputs = built(make)
    expected = model(**inputs, **masks).sample
    assert difference(model(**inputs).sample, expected) > 1e-3
    with counted() as calls:
        assert difference(enable(model)(**inputs, **masks).sample, expected) <= 1e-5
    assert any("mask" in options for options in calls)


def test_a_pipeline_has_its_denoiser_moved_and_its_autoencoder_left():
    model, _ = built(unet)
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=8)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=vae, unet=model, scheduler=scheduler, requires_safety_checker=False, **absent
    )
    inputs = {"prompt_embeds": torch.randn(1, 8, 32), "latents": torch.randn(1, 4, 8, 8), "height": 8, "width": 8}

    def image_and_calls():
        with counted() as calls:
            return pipeline(**inputs, num_inference_steps=2, guidance_scale=1, output_type="pt").images, len(calls)

    expected, _ = image_and_calls()
    for change, count in (lambda: enable(pipeline), 8), (lambda: disable(pipeline), 0), (lambda: enable(vae), 1):
        change()
        image, calls = image_and_calls()
        assert calls == count
        assert difference(image, expected) <= 1e-4


def test_an_attention_block_with_no_processor_is_found():
    block = WanAttentionBlock(16).requires_grad_(False)
    video = torch.randn(1, 16, 2, 4, 4)
    expected = block(video)
    with counted() as calls:
        torch.testing.assert_close(enable(block)(video), expected)
    assert len(calls) == 1


def test_other_models_and_copies_go_their_own_way():
    model, inputs = built(wan)
    twin = copy.deepcopy(enable(model))
    disable(model).blocks[0].attn1.to_v.weight.zero_()
    with counted() as calls:
        out = twin(**inputs).sample
    assert len(calls) == 2
    assert difference(out, disable(twin)(**inputs).sample) <= 1e-5


def test_another_backend_gives_way_and_comes_back():
    model, inputs = built(flux)
    processor = model.transformer_blocks[0].attn.processor
    model.transformer_blocks[0].attn.set_attention_backend("flex")
    with attention_backend("flex"), counted() as calls:
        enable(model)(**inputs)
    assert len(calls) == 2
    disable(model)
    assert processor._attention_backend == "flex"

    enable(model).transformer_blocks[0].attn.set_attention_backend("_native_math")
    disable(model)
    assert processor._attention_backend == "_native_math"


def test_the_backend_of_the_process_gives_way_only_inside_the_model():
    (model, inputs), (other, _) = built(cosmos), built(cosmos)
    expected = model(**inputs).sample
    enable(model)
    with attention_backend("flex"), counted() as calls, pytest.MonkeyPatch.context() as patch:
        assert difference(model(**inputs).sample, expected) <= 1e-5
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
        other(**inputs)
    assert len(calls) == 2


def test_layers_that_need_flex_stay_as_they_are():
    model, inputs = built(anyflow)
    expected = model(**inputs).sample
    with pytest.warns(UserWarning, match="layers with AnyFlowCausalAttnProcessor need their own backend"):
        enable(model)
    with counted() as calls:
        assert difference(model(**inputs).sample, expected) <= 1e-5
    assert len(calls) == 1  # of cross attention


def test_a_call_with_a_block_mask_stays_with_flex():
    layer, x = Kandinsky5Attention(32, 16).requires_grad_(False), torch.randn(1, 128, 32)
    layer.set_attention_backend("flex")
    sparse = {"sta_mask": torch.eye(2, dtype=torch.bool), "P": 0.1}
    expected, dense = layer(x, sparse_params=sparse), layer(x)
    enable(layer)
    with counted() as calls:
        with pytest.warns(UserWarning, match="layers with Kandinsky5AttnProcessor stay off Foveal"):
            assert torch.equal(layer(x, sparse_params=sparse), expected)
        torch.testing.assert_close(layer(x), dense)
    assert len(calls) == 1


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("channels", "dtype", "reason"),
    [(640, torch.float32, "more than 576"), (1024, torch.float32, "more than 576"), (16, torch.float64, "float64")],
)
def test_what_foveal_cannot_take_stays_with_torch(channels, dtype, reason, compiles):
    """Wan 2.2's autoencoder has one head of 640 or 1,024 channels."""
    block = WanAttentionBlock(channels).to(dtype).requires_grad_(False)
    video = torch.randn(1, channels, 2, 4, 4, dtype=dtype)
    model = torch.nn.Sequential(block)
    expected = model(video)
    enable(model)
    with pytest.warns(UserWarning, match=f"layers with WanAttentionBlock stay off Foveal: .*{reason}"):
        out = (compiled_with_counts(model)[0] if compiles else model)(video)
    assert torch.equal(out, expected)


def test_a_tensor_that_foveal_refuses_stays_with_torch():
    layer, x, mask = Attention(16, heads=1).requires_grad_(False), torch.randn(1, 5, 16), torch.randn(1, 5, 5)
    expected = layer(x, attention_mask=mask)
    with pytest.warns(UserWarning, match="stay off Foveal: mask is a lazily negated view"):
        torch.testing.assert_close(enable(layer)(x, attention_mask=torch._neg_view(-mask)), expected)


def test_a_layer_that_never_calls_sdpa_says_so():
    layer = enable(Attention(16, processor=diffusers.models.attention_processor.SanaLinearAttnProcessor2_0()))
    with pytest.warns(UserWarning, match="layers with SanaLinearAttnProcessor2_0 stay off Foveal"):
        layer(torch.randn(1, 5, 16))


@pytest.mark.parametrize("enables_first", [False, True])
def test_guidance_that_skips_attention_still_does(enables_first):
    def skip(model):
        hooks = HookRegistry.check_if_exists_or_initialize(model.blocks[0].attn1)
        hooks.register_hook(AttentionProcessorSkipHook(None, skip_attention_scores=True), "skip")
        return model

    model, inputs = built(wan)
    whole, expected = model(**inputs).sample, skip(copy.deepcopy(model))(**inputs).sample
    assert difference(whole, expected) > 1e-2
    skip(enable(model)) if enables_first else enable(skip(model))
    with counted() as calls:
        assert difference(model(**inputs).sample, expected) <= 1e-5
        HookRegistry.check_if_exists_or_initialize(model).remove_hook("skip")
        assert difference(model(**inputs).sample, whole) <= 1e-5
    assert len(calls) == 1 + 2


def test_a_model_exports():
    model, x = torch.nn.Sequential(Attention(16, heads=2, dim_head=8)).requires_grad_(False), torch.randn(1, 5, 16)
    expected = model(x)
    program = torch.export.export(enable(model), (x,))
    torch.testing.assert_close(program.module()(x), expected)
    assert "foveal.attention" in str(program.graph)


def test_a_later_hook_survives_and_an_error_leaves_torch_alone():
    model, inputs = built(wan)
    layer, hook = enable(model).blocks[0].attn1, ModelHook()
    with pytest.raises(RuntimeError):
        layer(torch.zeros(1, 1, 1))
    assert not torch._C._is_torch_function_mode_enabled()

    outputs = []
    hook.post_forward = lambda _, output: outputs.append(output) or output
    HookRegistry.check_if_exists_or_initialize(layer).register_hook(hook, "later")
    with counted() as calls:
        disable(model)(**inputs)
    assert (len(outputs), len(calls)) == (1, 0)


def compiled_with_counts(model):
    """Also lists how many of Foveal's ops each graph has."""
    counts = []

    def count(graph, _):
        counts.append(sum("foveal" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=count), counts


def test_a_model_compiles_to_one_graph():
    model, inputs = built(wan)
    compiled, counts = compiled_with_counts(enable(model, precision="8bit"))
    torch.testing.assert_close(compiled(**inputs).sample, model(**inputs).sample)
    assert counts == [CALLS[wan]]


def test_a_model_that_is_already_compiled_follows_each_change():
    model = torch.nn.Sequential(Attention(16, heads=1, dim_head=16)).requires_grad_(False)
    x = torch.randn(1, 100, 16)
    compiled, _ = compiled_with_counts(model)
    compiled(x)
    for change, precisions in (enable, [False]), (partial(enable, precision="8bit"), [True]), (disable, []):
        with counted() as calls:
            change(compiled)(x)
        assert ["precision" in options for options in calls] == precisions


def test_what_cannot_be_moved_is_reported():
    model, _ = built(unet)
    with pytest.raises(ValueError, match="precision is 'int4'"):
        enable(model, precision="int4")
    with pytest.raises(ValueError, match="Linear has no attention module"):
        enable(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="pass a diffusers pipeline or model"):
        enable("flux")
    model.set_attn_processor(AttnProcessor())
    with pytest.warns(UserWarning, match="AttnProcessor do not call SDPA"):
        enable(model)


@cache
def calls_sdpa(kind):
    calls = re.compile(r"(scaled_dot_product_attention|dispatch_attention_fn)\(")
    methods = [inspect.unwrap(method) for _, method in inspect.getmembers(kind, inspect.isfunction)]
    return any(x.__module__.startswith("diffusers") and calls.search(inspect.getsource(x)) for x in methods)


def on_meta(kind):
    """With its default sizes and few layers, or None if it has no such configuration."""
    parameters = inspect.signature(kind.__init__).parameters.values()
    layers = {x.name: 2 for x in parameters if re.fullmatch(r"num_\w*layers", x.name) and type(x.default) is int}
    for settings in layers, {}:
        with suppress(Exception), torch.device("meta"):
            return kind(**settings)
    return None


@pytest.mark.slow
def test_every_model_has_each_caller_of_sdpa_moved_or_named():
    kinds = [getattr(diffusers.models, name, None) for name in dir(diffusers.models)]
    models = filter(None, (on_meta(x) for x in kinds if inspect.isclass(x) and issubclass(x, diffusers.ModelMixin)))
    missed, tried = set(), 0
    for model in models:
        callers = [x for x in model.modules() if calls_sdpa(type(x)) or calls_sdpa(type(getattr(x, "processor", x)))]
        if not callers:
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            enable(model)
        moved = {inner for x in model.modules() if hasattr(x, "_foveal_forward") for inner in x.modules()}
        names = {type(getattr(x, "processor", x)).__name__ for x in callers if x not in moved}
        missed |= {name for name in names if not any(name in str(each.message) for each in caught)}
        tried += 1
    assert not missed
    assert tried > 100


def wan_pipeline():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 32, "num_layers": 3}
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(**sizes).eval(),
    )
    pipeline.set_progress_bar_config(disable=True)
    prompts = dict(zip(("prompt_embeds", "negative_prompt_embeds"), torch.randn(2, 1, 8, 32), strict=True))

    def generate():
        """600 tokens, in three steps of two calls each."""
        sizes = {"height": 160, "width": 160, "num_frames": 21, "num_inference_steps": 3}
        return pipeline(**prompts, **sizes, output_type="latent", generator=torch.Generator().manual_seed(0)).frames

    return pipeline, generate


def test_sparsity_spares_the_first_steps_and_blocks_and_cross_attention():
    pipeline, generate = wan_pipeline()
    expected = generate()
    enable(pipeline, sparsity=foveal.Sol(), dense_steps=1, dense_layers=1)
    for _ in "one generation", "and the next":
        with counted() as calls:
            assert 1e-5 < difference(generate(), expected) < 0.05
        sparse_call = [False, False, True, False, True, False]  # self-attention and cross attention of each block
        assert ["sparsity.tau" in options for options in calls] == [False] * 12 + sparse_call * 4
    disable(pipeline)
    assert not pipeline.transformer._forward_pre_hooks
    assert torch.equal(generate(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 1.0}, "pass a foveal.Sol"),
        ({"dense_steps": 2}, "and a sparsity"),
        ({"sparsity": foveal.Sol(), "dense_layers": -1}, "dense_layers is -1"),
        ({"sparsity": foveal.Sol(), "dense_steps": 1}, "takes no timestep"),
    ],
)
def test_bad_settings_of_sparsity_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        enable(WanAttentionBlock(16), **options)
