"""vLLM's real MLAAttention layer with top-k lists. Its indexer needs a GPU, so the lists are drawn."""

import os
import random
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm.envs")

from mla_layers import CPU, MIXED, PAGE, WIDTH, Batch, engine_config, new_layer
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backends.mla.index_group import SparseMLAIndexGroupBuilder
from vllm.v1.attention.selector import get_attn_backend

import foveal
from emulator import emulate
from foveal._api._sweep import Call, Gpu, blank, kernels_of
from foveal.vllm import _faults, _sparse_builder, _sparse_layer, _start

pytestmark = pytest.mark.skipif("FOVEAL_VLLM_OPS" not in os.environ, reason="needs the CPU ops of `make vllm`")

TOP = 24
GARBAGE = 2**30  # vLLM's buffer starts uninitialised
CACHES = "auto", "fp8", "fp8_ds_mla"
STEPS = {
    "decode": ((37, 1), (5, 1), (127, 1)),
    "drafts": ((37, 4), (5, 4), (100, 4)),
    "prefill": ((0, 100),),
    "mixed": MIXED,
}


@pytest.fixture
def config(tmp_path):
    with engine_config(tmp_path) as config:
        config.scheduler_config.max_num_batched_tokens = 2048
        yield config


def new_buffer(top=TOP):
    return torch.full((2048, top), GARBAGE, dtype=torch.int32)


def sparse_layer(config, name="layers.0", *, top=TOP, **keywords):
    buffer = new_buffer(top)
    lists = {"topk_indices_buffer": buffer, "index_group_builder": SparseMLAIndexGroupBuilder(buffer)}
    return new_layer(config, name, use_sparse=True, **{"latent": 512} | lists | keywords)


def new_builder(config, layer, width=WIDTH):
    spec = layer.get_kv_cache_config(config).spec.copy_with_new_block_size(PAGE)
    return layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, CPU, block_table_width=width)


def pick(batch, buffer=None):
    """Fills the buffer as an indexer does, but in any order, and returns the lists as masks."""
    buffer = batch.layer.impl.topk_indices_buffer if buffer is None else buffer
    rows, listed = iter(buffer), [torch.zeros(new, older + new, dtype=torch.bool) for older, new in batch.sizes]
    for (older, _), masks in zip(batch.sizes, listed, strict=True):
        for query, mask in enumerate(masks):
            keys = torch.randperm(older + query + 1)[:TOP]
            mask[keys] = True
            next(rows).fill_(-1)[torch.randperm(TOP)[: len(keys)]] = keys.int()
    return listed


def as_stored(tokens, layer):
    """A record has the scales that vLLM's own kernels choose."""
    if layer.kv_cache_dtype == "fp8":
        return (tokens * (1 / layer._k_scale)).to(torch.float8_e4m3fn).float() * layer._k_scale
    if layer.kv_cache_dtype == "fp8_ds_mla":
        blocks = tokens[:, :512].unflatten(1, (4, 128))
        scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        latents = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
        return torch.cat([latents.flatten(1), tokens[:, 512:].bfloat16().float()], 1)
    return tokens


def check(config, batch, step, **meaning):
    listed = pick(batch)
    out = batch.run(config, step)
    batch.tokens = [as_stored(tokens, batch.layer) for tokens in batch.tokens]
    torch.testing.assert_close(out, batch.expected(listed=listed, **meaning)[0])


@pytest.mark.parametrize("cache_dtype", CACHES)
@pytest.mark.parametrize("step", STEPS)
def test_a_step_follows_the_formula(config, step, cache_dtype):
    config.cache_config.cache_dtype = cache_dtype
    layer = sparse_layer(config)
    layer._k_scale.fill_(0.03)  # which records do not have
    batch = Batch(layer, STEPS[step])
    check(config, batch, batch.describe(new_builder(config, layer)))


@pytest.mark.parametrize(
    "keywords", [{"rotated": 0}, {"latent": 256}, {"sinks": torch.tensor([-1.0, 0.0, 2.0, 4.0])}], ids=str
)
def test_other_kinds_of_layer(config, keywords):
    layer = sparse_layer(config, **keywords)
    batch = Batch(layer, MIXED)
    assert layer.attn_backend.supports_sink()  # or Hunyuan V4 would take another backend, or drop its sinks
    check(config, batch, batch.describe(new_builder(config, layer)), sinks=keywords.get("sinks"))


def test_a_long_step_takes_several_calls(config, monkeypatch):
    for module in _sparse_layer, _sparse_builder:
        monkeypatch.setattr(module, "TOKENS_OF_A_CALL", 32)
    layer = sparse_layer(config)
    batch = Batch(layer, MIXED)
    step = batch.describe(new_builder(config, layer))
    assert [len(table) for _, table in step.calls()] == [32, 32, 32, 12]
    check(config, batch, step)


def test_records_are_read_in_vllms_layout(config):
    """On a GPU the model's own kernel writes them. Here another layer's pages lie between them, too."""
    config.cache_config.cache_dtype = "fp8_ds_mla"
    layer = sparse_layer(config)
    layer.kv_cache = torch.stack([layer.kv_cache] * 2, 1)[:, 1]
    batch = Batch(layer, MIXED)
    for tokens, slots in zip(batch.tokens, batch.slots, strict=True):
        codes, rotated = (tokens[:, :512] * 50).to(torch.float8_e4m3fn), tokens[:, 512:].bfloat16()
        scales = 0.01 + 0.02 * torch.rand(len(tokens), 4)
        layer.kv_cache[slots // PAGE, slots % PAGE] = torch.cat(
            [x.view(torch.uint8) for x in (codes, scales, rotated)], 1
        )
        tokens.copy_(torch.cat([codes.float() * scales.repeat_interleave(128, 1), rotated.float()], 1))
    step, listed = batch.describe(new_builder(config, layer)), pick(batch)
    step.slot_mapping.fill_(-1)
    torch.testing.assert_close(batch.run(config, step), batch.expected(listed=listed)[0])


@pytest.mark.parametrize("refresh", ["build", "update"])
def test_a_captured_step_serves_the_next(config, refresh):
    """As under a CUDA graph: the runner's buffers change in place, and the layer keeps the metadata of the capture."""
    layer = sparse_layer(config)
    builder, common = new_builder(config, layer), Batch(layer, ((9, 2),) * 4).common()
    captured = builder.build_for_cudagraph_capture(common)

    batch = Batch(layer, ((50, 1), (70, 4)))  # so two requests and three tokens are padding
    real = batch.common()
    common.query_start_loc.fill_(5)[:3] = real.query_start_loc
    common.seq_lens.zero_()[:2] = real.seq_lens
    common.block_table_tensor.zero_()[:2] = real.block_table_tensor
    common.slot_mapping.fill_(-1)[:5] = real.slot_mapping
    if refresh == "build":
        builder.build(0, common)
    else:
        builder.update_draft_decode_metadata(captured)
    check(config, batch, captured)


def test_a_step_reads_no_value_on_the_host(config, monkeypatch):
    """A meta tensor has none to read."""
    layer, calls = sparse_layer(config), []
    common, meta = Batch(layer, MIXED).common(), torch.device("meta")
    for name in "query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping":
        setattr(common, name, getattr(common, name).to(meta))
    spec = layer.get_kv_cache_config(config).spec
    step = _sparse_builder.SparseBuilder(spec, [layer.layer_name], config, meta, WIDTH).build(0, common)
    layer.impl.topk_indices_buffer = new_buffer().to(meta)
    monkeypatch.setattr(_sparse_layer, "attend", lambda *call: calls.append(call))
    out, _ = layer.impl.forward_mqa(torch.empty(108, 4, 576, device=meta), layer.kv_cache.to(meta), step, layer)
    assert (out.shape, len(calls)) == ((108, 4, 512), 1)


def test_a_drafter_reads_the_buffer_that_its_indexer_has_now(config):
    """vLLM points a drafter's indexer at the target's buffer after it has built the layers."""
    indexer = SimpleNamespace(topk_indices_buffer=new_buffer())
    layer = sparse_layer(config, indexer=indexer)
    batch = Batch(layer, STEPS["drafts"])
    step = batch.describe(new_builder(config, layer))
    indexer.topk_indices_buffer = new_buffer()
    listed = pick(batch, indexer.topk_indices_buffer)
    torch.testing.assert_close(batch.run(config, step), batch.expected(listed=listed)[0])


def test_a_layer_may_share_a_cache(config):
    config.attention_config.sparse_mla_force_mqa = True
    owner, sharer = sparse_layer(config), sparse_layer(config, "layers.1", kv_sharing_target_layer_name="layers.0")
    batch = Batch(owner, MIXED)
    check(config, batch, batch.describe(new_builder(config, owner)))
    batch.layer, sharer.kv_cache = sharer, owner.kv_cache
    check(config, batch, batch.describe(new_builder(config, sharer)))


def test_a_fault_stops_the_step(config):
    layer = sparse_layer(config)
    batch = Batch(layer, STEPS["decode"])
    step = batch.describe(new_builder(config, layer))
    with pytest.raises(ValueError, match=f"key_list.indices .* {GARBAGE}"):
        batch.run(config, step)
    pick(batch)
    _faults.watch_faults([layer], torch.tensor(32, dtype=torch.int32))  # as a GPU sets it for that entry
    with pytest.raises(RuntimeError, match="an entry of a top-k list"):
        batch.run(config, step)


@pytest.mark.parametrize(
    ("cache_dtype", "keywords", "name"),
    [
        ("fp8_e5m2", {}, "kv_cache_dtype not supported"),
        ("nvfp4_ds_mla", {}, "kv_cache_dtype not supported"),
        ("fp8_ds_mla", {"rotated": 0}, "fp8_ds_mla unless the latent has 512 channels and RoPE 64"),
        ("fp8", {"kv_sharing_target_layer_name": "layers.1"}, "share an fp8 cache"),
        ("auto", {"sliding_window": 16}, "sliding window not supported"),
        ("auto", {"q_pad_num_heads": 64}, "q_pad_num_heads"),
        ("auto", {"topk_indices_buffer": None}, "neither an indexer nor"),
        ("auto", {"indexer": SimpleNamespace(indexer_op=object.__new__(SparseAttnIndexer))}, "on the CPU"),
    ],
)
def test_what_a_layer_cannot_do_is_refused_by_name(config, cache_dtype, keywords, name):
    config.cache_config.cache_dtype = cache_dtype
    with pytest.raises((ValueError, NotImplementedError), match=name):
        sparse_layer(config, **keywords)


@pytest.mark.parametrize(
    ("group", "setting", "value", "name"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "DCP"),
        ("parallel_config", "prefill_context_parallel_size", 2, "PCP"),
        ("attention_config", "hisparse_config", object(), "HiSparse"),
        ("attention_config", "use_non_causal", True, "non-causal attention"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_by_name(config, group, setting, value, name):
    setattr(getattr(config, group), setting, value)
    with pytest.raises(ValueError, match=f"{name} not supported"):
        get_attn_backend(576, torch.float32, "auto", use_mla=True, use_sparse=True)


@pytest.mark.parametrize("cache_dtype", CACHES)
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("gpu", [Gpu(90, 132, 227 << 10), Gpu(120, 170, 99 << 10)], ids=["sm_90", "sm_120"])
def test_the_warm_up_covers_every_kernel_of_drawn_steps(config, monkeypatch, gpu, heads, cache_dtype):
    """With DeepSeek V3.2's sizes. On sm_90 every call gets Hopper's kernel."""
    config.cache_config.cache_dtype, config.model_config.dtype = cache_dtype, torch.bfloat16
    layer = sparse_layer(config, heads=heads, plain=8, v_dim=8, top=2048)
    width, jobs, planned, draw = config.model_config.max_model_len // PAGE, [], set(), random.Random(0)
    builder = new_builder(config, layer, width)
    monkeypatch.setattr(Gpu, "of", lambda _: gpu)
    monkeypatch.setattr(_start, "_compile", jobs.extend)
    builder.warm_up(CPU)

    def plan(q, k, v, cache, keywords):
        del keywords["out"]
        planned.update(kernels_of([Call(q, k, v, cache, keywords)], gpu, with_smaller=False))

    monkeypatch.setattr(_sparse_layer, "attend", plan)
    stored = torch.bfloat16 if cache_dtype == "auto" else torch.uint8
    pool = blank(stored, 4096, 3, PAGE, layer.kv_cache.shape[-1])[:, 0]
    common = Batch(layer, ((0, 1),)).common()
    common.block_table_tensor = torch.zeros(1, width, dtype=torch.int32)
    for tokens in 1, 1025, 2048, *(round(2048 ** draw.random()) for _ in range(40)):
        common.query_start_loc[1] = common.num_actual_tokens = common.max_query_len = tokens
        layer.impl.forward_mqa(blank(torch.bfloat16, tokens, heads, 576), pool, builder.build(0, common), layer)
    assert planned
    assert planned <= {job[:2] for job in jobs}
    assert all(("hopper" in name) == (gpu.arch == 90) for name, _ in planned)


@pytest.mark.emulated
@pytest.mark.parametrize("cache_dtype", CACHES)
def test_hoppers_kernel_agrees_with_the_reference(config, monkeypatch, cache_dtype):
    """On the emulator, with two tokens of padding."""
    config.cache_config.cache_dtype = cache_dtype
    layer, attend, plans = sparse_layer(config, heads=16), _sparse_layer.attend, []
    layer._k_scale.fill_(0.03)
    batch = Batch(layer, ((37, 1), (5, 2), (70, 3)))
    builder, common = new_builder(config, layer), batch.common()
    pick(batch)
    batch.run(config, builder.build(0, common))
    common.num_actual_tokens += 2
    step, q = builder.build(0, common), (torch.randn(8, 16, 576) / 4).bfloat16()
    pool = layer.kv_cache.bfloat16() if cache_dtype == "auto" else layer.kv_cache
    with foveal.use_backend("reference"):
        expected, _ = layer.impl.forward_mqa(q.float(), pool.float() if cache_dtype == "auto" else pool, step, layer)

    def explain_and_attend(*call):
        plans.append(foveal.explain(*call[:-1], **call[-1]))
        attend(*call)

    monkeypatch.setattr(_sparse_layer, "attend", explain_and_attend)
    with emulate("cuda-hopper"):
        out, _ = layer.impl.forward_mqa(q.split([512, 64], -1), pool, step, layer)
    [plan] = plans
    assert plan.startswith("hopper prefill")
    assert not out[6:].any()
    assert (out - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()
