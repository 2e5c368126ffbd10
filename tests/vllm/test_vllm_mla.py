"""vLLM's real MLAAttention layer on the backend, one step at a time."""

import os
import random
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm.envs")

from mla_layers import CPU, MIXED, PAGE, Batch, engine_config, new_layer

from foveal._api._sweep import Call, Gpu, blank, kernels_of
from foveal.vllm import _faults, _mla_layer, _start

pytestmark = pytest.mark.skipif("FOVEAL_VLLM_OPS" not in os.environ, reason="needs the CPU ops of `make vllm`")


@pytest.fixture
def config(tmp_path):
    with engine_config(tmp_path) as config:
        yield config


def new_builder(config, layer):
    stored = torch.uint8 if layer.kv_cache_dtype == "fp8" else config.model_config.dtype
    spec = SimpleNamespace(block_size=PAGE, dcp_sharded=True, dtype=stored)
    return layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, CPU)


@pytest.mark.parametrize("sizes", [{}, {"latent": 512}, {"latent": 512, "rotated": 0}], ids=["320", "576", "no RoPE"])
@pytest.mark.parametrize("chunk", [None, 32], ids=["one chunk", "many chunks"])
def test_a_mixed_step_follows_the_formula(config, sizes, chunk):
    layer = new_layer(config, **sizes)
    batch, builder = Batch(layer, MIXED), new_builder(config, layer)
    builder.chunked_prefill_workspace_size = chunk or builder.chunked_prefill_workspace_size
    step = batch.describe(builder)
    assert (step.num_decodes, len(step.prefill.chunked_context.chunks) > 1) == (3, bool(chunk))
    assert isinstance(step.prefill.prefill_backend, _mla_layer.MlaPrefill)
    torch.testing.assert_close(batch.run(config, step), batch.expected()[0])


def test_a_draft_may_look_ahead(config):
    layer = new_layer(config, non_causal_multi_token_decode=True)
    batch = Batch(layer, ((37, 5), (0, 5), (100, 5)))
    step = batch.describe(new_builder(config, layer), causal=False)
    torch.testing.assert_close(batch.run(config, step), batch.expected(causal=False)[0])


@pytest.mark.parametrize("sizes", [{}, {"latent": 512, "rotated": 0}], ids=["RoPE", "no RoPE"])
def test_an_fp8_cache_has_the_layers_scale(config, sizes):
    config.cache_config.cache_dtype = "fp8"
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = False
    layer = new_layer(config, **sizes)
    layer._k_scale.fill_(scale := 0.03)
    batch = Batch(layer, MIXED[:3])
    out = batch.run(config, batch.describe(new_builder(config, layer)))
    batch.tokens = [(x * (1 / scale)).to(torch.float8_e4m3fn).float() * scale for x in batch.tokens]
    torch.testing.assert_close(out, batch.expected()[0])

    config.cache_config.enable_prefix_caching = True
    with pytest.raises(NotImplementedError, match="--no-enable-chunked-prefill --no-enable-prefix-caching"):
        new_builder(config, layer)


def test_decode_gives_the_lse_that_context_parallelism_merges(config):
    layer = new_layer(config)
    batch = Batch(layer, MIXED[:2])
    step = batch.describe(new_builder(config, layer))
    batch.run(config, step)
    layer.impl.need_to_return_lse_for_decode = True
    _, lse = layer.impl.forward_mqa(layer._prepare_mqa_query(batch.new(batch.q), False), layer.kv_cache, step, layer)
    assert layer.impl.lse_base_on_e
    torch.testing.assert_close(lse, batch.expected()[1])


@pytest.mark.parametrize("sizes", [MIXED[:1], MIXED[3:4]], ids=["decode", "prefill"])
def test_a_fault_stops_the_step(config, sizes):
    layer = new_layer(config)
    batch = Batch(layer, sizes)
    _faults.watch_faults([layer], torch.tensor(2, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="Foveal met a length, a page id"):
        batch.run(config, batch.describe(new_builder(config, layer)))


def test_what_vllms_prefill_would_ignore_is_refused_by_name(config):
    with pytest.raises(NotImplementedError, match="sinks"):
        new_layer(config, sinks=torch.zeros(4))


@pytest.mark.parametrize(("heads", "cache_dtype"), [(16, "auto"), (128, "auto"), (16, "fp8")])
def test_the_warm_up_covers_every_kernel_of_drawn_steps(config, monkeypatch, heads, cache_dtype):
    """Plans for an H100, with DeepSeek's sizes and the strides that vLLM's projections give."""
    config.cache_config.cache_dtype, config.model_config.dtype = cache_dtype, torch.bfloat16
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = False
    config.scheduler_config.max_num_batched_tokens = 2048
    layer = new_layer(config, heads=heads, latent=512, plain=128, v_dim=128)
    builder, jobs, gpu = new_builder(config, layer), [], Gpu(90, 132, 227 << 10)
    monkeypatch.setattr(Gpu, "of", lambda _: gpu)
    monkeypatch.setattr(_start, "_compile", jobs.extend)
    builder.warm_up(CPU)
    limits, compiled, planned, draw = builder.limits(), {job[:2] for job in jobs}, [], random.Random(0)

    def plan(q, k, v, cache, keywords):
        keywords = {name: value for name, value in keywords.items() if name not in ("out", "return_lse")}
        missing = kernels_of([Call(q, k, v, cache, keywords)], gpu, with_smaller=False) - compiled
        assert {name for name, _ in missing} == set()
        planned.append(keywords)

    def drawn(*limits):
        return (round(most ** draw.random()) for most in limits)

    monkeypatch.setattr(_mla_layer, "attend", plan)
    pool, prefill = blank(builder.kv_cache_spec.dtype, 4096, PAGE, 576), layer.prefill_backend
    for _ in range(200):
        batch, drafts, tokens, keys = drawn(limits.sequences, 16, limits.tokens, limits.keys)
        offsets, lengths = blank(torch.int32, batch + 1), blank(torch.int32, batch)
        table, bound = blank(torch.int32, batch, limits.keys // PAGE), draw.choice([max(keys, drafts), None])
        step = SimpleNamespace(decode=_mla_layer.Decodes(table, lengths, None, offsets, drafts, bound), causal=True)
        q = blank(limits.dtype, draw.randint(batch - 1 + drafts, batch * drafts), heads, 576)
        layer.impl.forward_mqa(q, pool, step, layer)

        rows = min(draw.randint(batch - 1 + tokens, batch * tokens), limits.tokens)
        q, v = blank(limits.dtype, rows, heads, 192), blank(limits.dtype, rows, heads, 256)[..., 128:]
        prefill.prepare_metadata(SimpleNamespace(query_start_loc=offsets, max_query_len=tokens))
        prefill.run_prefill_new_tokens(q, q, v, draw.random() < 0.5)

        (total,) = drawn(builder.chunked_prefill_workspace_size)
        k, v = blank(limits.dtype, total, heads, 192), blank(limits.dtype, total, heads, 256)[..., 128:]
        sizes = {"max_query_len": tokens, "max_seq_len": min(keys, total)}
        prefill.run_prefill_context_chunk(
            SimpleNamespace(query_start_loc=offsets, cu_seq_lens=offsets, **sizes), q, k, v
        )
    assert len(planned) == 600
