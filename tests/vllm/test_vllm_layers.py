"""vLLM's real Attention layers on the backend, one step at a time, for what no small model has."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm.envs")

import transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.kv_cache_layout import KVCacheLayout

import foveal
import foveal_vllm
from foveal._api._attention import FEWEST_SHARING_SEQUENCES
from foveal._api._sweep import Call, Gpu, blank, kernels_of
from foveal.vllm import _builder, _faults, _layer, _start

pytestmark = pytest.mark.skipif("FOVEAL_VLLM_OPS" not in os.environ, reason="needs the CPU ops of `make vllm`")

HEADS, KV_HEADS, DIM, PAGE, WIDTH = 4, 2, 32, 16, 6
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=8192).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def config(model_folder):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32", "max_num_seqs": 64}
    config = EngineArgs(model_folder, attention_backend="CUSTOM", **settings).create_engine_config()
    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.no_grad():
        yield config


FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def new_layer(config, name="layers.0", *, heads=HEADS, kv_heads=KV_HEADS, dim=DIM, **keywords):
    layer = Attention(heads, dim, 0.3, kv_heads, cache_config=config.cache_config, prefix=name, **keywords)
    pool = torch.full((64, kv_heads, PAGE, dim + layer.head_size_v), torch.nan)
    layer.kv_cache = pool.to(FP8[layer.kv_cache_dtype]).view(torch.uint8) if layer.kv_cache_dtype in FP8 else pool
    if layer.kv_cache_dtype == "nvfp4" and layer.impl.has_cache:  # these bytes are NaN as block scales
        spec = spec_of(config, layer, layer.attn_backend)
        layer.kv_cache = torch.full((64, spec.num_heads, PAGE, spec.state_content_size_bytes), 0xFF, dtype=torch.uint8)
    return layer


def spec_of(config, layer, backend):
    return backend.customize_spec(layer.get_kv_cache_config(config).spec).copy_with_new_block_size(PAGE)


def new_builder(config, *layers):
    spec = SimpleNamespace(block_size=PAGE, dcp_sharded=True)
    return layers[0].attn_backend.get_builder_cls()(spec, [layer.layer_name for layer in layers], config, CPU)


class Batch:
    """Requests with (older, new) tokens, then a request and three tokens of padding, as under a CUDA graph."""

    def __init__(self, sizes=((0, 40), (37, 1), (20, 4), (50, 30)), *, heads=HEADS, v_dim=DIM):
        self.sizes = sizes
        self.table = self.draw_table(torch.randperm(63).int() + 1, len(sizes) + 1)
        self.q = [torch.randn(new, heads, DIM) for _, new in sizes]
        self.k, self.v = ([torch.randn(sum(each), KV_HEADS, dim) for each in sizes] for dim in (DIM, v_dim))

    def draw_table(self, pages, rows):
        return pages[: WIDTH * rows].view(-1, WIDTH)

    def slots(self, request, ranks=1, rank=0):
        keys = torch.arange(sum(self.sizes[request]))
        slots = self.table[request].long()[keys // ranks // PAGE] * PAGE + keys // ranks % PAGE
        return slots.where(keys % ranks == rank, -1)

    def store_older(self, layer, **shard):
        for index, (older, _) in enumerate(self.sizes):
            k, v, slots = (each[:older] for each in (self.k[index], self.v[index], self.slots(index, **shard)))
            layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, slots)

    def new(self, parts):
        return torch.cat([part[-new:] for part, (_, new) in zip(parts, self.sizes, strict=True)])

    def describe(self, builder, causal=True, **shard):
        offsets = torch.tensor([0, *(new for _, new in self.sizes), 0]).cumsum(0).int()
        lengths = torch.tensor([*map(sum, self.sizes), 0]).int()
        slots = self.new([self.slots(index, **shard) for index in range(len(self.sizes))])
        sizes = len(lengths), len(slots), int(offsets.diff().max()), int(lengths.max())
        return builder.build(0, CommonAttentionMetadata(offsets, offsets, lengths, *sizes, self.table, slots, causal))

    def run(self, config, layer, causal=True):
        step = self.describe(new_builder(config, layer), causal)
        padded = (torch.nn.functional.pad(self.new(each).flatten(1), (0, 0, 0, 3)) for each in (self.q, self.k, self.v))
        name = layer.layer_name
        with set_forward_context({name: step}, config, slot_mapping={name: step.slot_mapping}):
            return layer(*padded)[:-3].unflatten(1, (HEADS, -1))

    def expected(self, causal=True, *, window=None, softcap=None, slopes=None, sinks=None):
        outs = []
        for index, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            k, v = (each.repeat_interleave(q.shape[1] // KV_HEADS, 1) for each in (k, v))
            scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k)
            ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            scores = scores - torch.tensor(slopes)[:, None, None] * ahead.abs() if slopes else scores
            is_causal = causal if isinstance(causal, bool) else bool(causal[index])
            scores = scores.masked_fill((ahead.abs() >= (window or len(k))) | ((ahead > 0) & is_causal), -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            total = total if sinks is None else total.logaddexp(sinks[:, None, None])
            outs.append(torch.einsum("hqk,khd->qhd", (scores - total).exp(), v))
        return torch.cat(outs)


SLOPES, SINKS = [0.5, 0.25, 0.1, 0.0], torch.tensor([-1.0, 0.0, 2.0, 4.0])
FEATURES = {
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 9}, {"window": 9}),
    "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
    "alibi": ({"alibi_slopes": SLOPES}, {"slopes": SLOPES}),
    "sinks": ({"sinks": torch.nn.Parameter(SINKS.bfloat16())}, {"sinks": SINKS}),
    "a narrower v": ({"head_size_v": 16}, {}),
}


@pytest.mark.parametrize("causal", [True, False, torch.tensor([0, 1, 0, 1, 0], dtype=torch.int32)], ids=str)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_step_follows_the_formula(config, feature, causal):
    keywords, meaning = FEATURES[feature]
    layer = new_layer(config, **keywords)
    batch = Batch(v_dim=layer.head_size_v)
    batch.store_older(layer)
    torch.testing.assert_close(batch.run(config, layer, causal), batch.expected(causal, **meaning))


@pytest.mark.parametrize("scales", [(0.02, 0.3), ([0.02, 0.5], [3.0, 0.01])], ids=["one", "by head"])
@pytest.mark.parametrize("cache_dtype", FP8)
def test_an_fp8_cache_has_the_scales_of_the_layer_that_wrote_it(config, scales, cache_dtype):
    config.cache_config.cache_dtype, top = cache_dtype, torch.finfo(FP8[cache_dtype]).max
    owner, sharer = new_layer(config), new_layer(config, "layers.1", kv_sharing_target_layer_name="layers.0")
    owner._k_scale, owner._v_scale = map(torch.tensor, scales)
    sharer.kv_cache = owner.kv_cache
    batch = Batch()
    batch.store_older(owner)
    out = batch.run(config, owner)
    for parts, scale in (batch.k, owner._k_scale.view(-1, 1)), (batch.v, owner._v_scale.view(-1, 1)):
        parts[:] = [(x * (1 / scale)).clamp(-top, top).to(FP8[cache_dtype]).float() * scale for x in parts]
    torch.testing.assert_close(out, batch.expected())

    batch.k = batch.v = [torch.zeros_like(k) for k in batch.k]  # which a layer that shares must not store
    assert torch.equal(batch.run(config, sharer), out)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nvfp4_values(codes, block_scales, scale):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    return E2M1[nibbles] * block_scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1) * scale


@pytest.mark.parametrize("order", ["heads first", "tokens first"])
@pytest.mark.parametrize("feature", ["plain", "window", "a narrower v"])
def test_an_nvfp4_page_has_the_codes_and_then_the_scales_of_k_and_of_v(config, order, feature):
    """Another layer's pages lie between this one's."""
    config.cache_config.cache_dtype, (keywords, meaning) = "nvfp4", FEATURES[feature]
    layer = new_layer(config, **keywords)
    layer._k_scale, layer._v_scale = torch.tensor(0.02), torch.tensor(0.3)
    pages = torch.stack([layer.kv_cache.flatten(1)] * 2, 1)[:, 1]

    def by_token(x):
        is_by_head = order == "heads first"
        return x.view(64, KV_HEADS, PAGE, -1).transpose(1, 2) if is_by_head else x.view(64, PAGE, KV_HEADS, -1)

    layer.kv_cache, batch = by_token(pages).transpose(1, 2), Batch(v_dim=layer.head_size_v)
    batch.store_older(layer)
    out = batch.run(config, layer)

    sizes = [KV_HEADS * PAGE * dim // each for dim in (DIM, layer.head_size_v) for each in (2, 16)]
    k, k_scales, v, v_scales = (by_token(part).flatten(0, 1) for part in pages.split(sizes, 1))
    for parts, stored in (batch.k, nvfp4_values(k, k_scales, 0.02)), (batch.v, nvfp4_values(v, v_scales, 0.3)):
        given, parts[:] = torch.cat(parts), [stored[batch.slots(index)] for index in range(len(parts))]
        assert (torch.cat(parts) - given).norm() < 0.11 * given.norm()  # NVFP4 costs normal values about 0.095
    torch.testing.assert_close(out, batch.expected(**meaning))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads first", "tokens first"])
def test_nvfp4_pages_are_those_of_vllms_flashinfer_backend(config, order):
    from vllm.v1.attention.backends.flashinfer import FlashInferBackend

    config.cache_config.cache_dtype = "nvfp4"
    layer, found = new_layer(config), []
    pool = torch.randint(256, layer.kv_cache.shape, dtype=torch.uint8)
    for backend in layer.attn_backend, FlashInferBackend:
        spec = spec_of(config, layer, backend)
        shape = 64, spec.num_heads, PAGE, spec.state_content_size_bytes
        found.append(spec.slice_for_tp_transfer(pool.view([shape[axis] for axis in order]).permute(order)))
    assert len(found[0]) == 4
    torch.testing.assert_close(*found)


def test_an_nvfp4_cache_is_refused_by_name_where_its_pages_do_not_fit(config):
    config.cache_config.cache_dtype = "nvfp4"
    with pytest.raises(NotImplementedError, match="head size that is no multiple of 16"):
        new_builder(config, new_layer(config, dim=72))
    config.cache_config.kv_cache_layout = KVCacheLayout.LHBNC.name
    with pytest.raises(NotImplementedError, match="layout LHBNC"):
        new_builder(config, new_layer(config, "layers.1"))


class SharingBatch(Batch):
    """Its requests begin with the same pages, and have one of their own."""

    SHARED = 8 * PAGE

    def __init__(self, count, **shape):
        super().__init__([(self.SHARED + index % 7, 1 + index % 3) for index in range(count)], **shape)
        for first, *others in self.k, self.v:
            for each in others:
                each[: self.SHARED] = first[: self.SHARED]

    def draw_table(self, pages, rows):
        return torch.cat([pages[: self.SHARED // PAGE].expand(rows, -1), pages[-rows:, None]], 1)


@pytest.mark.parametrize("feature", ["plain", "softcap", "sinks", "a narrower v"])
def test_requests_read_a_shared_run_once(config, monkeypatch, feature):
    keywords, meaning = FEATURES[feature]
    layer, attend, calls = new_layer(config, **keywords), _layer.attend, []
    batch = SharingBatch(20, v_dim=layer.head_size_v)
    batch.store_older(layer)
    monkeypatch.setattr(_layer, "attend", lambda *call: calls.append(call) or attend(*call))
    torch.testing.assert_close(batch.run(config, layer), batch.expected(**meaning))

    [(*operands, options)] = calls
    assert options["prefixes"][:, 0, 1].tolist() == [batch.SHARED] * 20 + [0]
    assert "\nprefixes:" in foveal.explain(*operands, **options)


def test_steps_that_look_for_no_prefixes(config):
    plain, window = new_layer(config), new_layer(config, "layers.1", per_layer_sliding_window=9)
    assert SharingBatch(14).describe(new_builder(config, plain)).prefixes is None
    assert SharingBatch(20).describe(new_builder(config, window)).prefixes is None
    config.cache_config.cache_dtype = "nvfp4"
    assert SharingBatch(20).describe(new_builder(config, new_layer(config, "layers.2"))).prefixes is None
    config.cache_config.enable_prefix_caching = False
    assert SharingBatch(20).describe(new_builder(config, plain)).prefixes is None


def test_a_step_may_have_more_sequences_than_the_scheduler(config):
    """vLLM's chunked local attention makes a sequence of each chunk."""
    config.scheduler_config.max_num_seqs = 16
    layer, batch = new_layer(config), SharingBatch(20)
    batch.store_older(layer)
    torch.testing.assert_close(batch.run(config, layer), batch.expected())


def test_a_new_pool_replaces_the_kept_view(config):
    layer, batch = new_layer(config), Batch()
    Batch().store_older(layer)
    layer.kv_cache = torch.full_like(layer.kv_cache, torch.nan)
    batch.store_older(layer)
    torch.testing.assert_close(batch.run(config, layer), batch.expected())
    assert not layer.kv_cache.isnan().all()


def test_batch_invariance(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, batch = new_layer(config), Batch(((80, 1), (0, 40), (50, 30)))
    with pytest.raises(NotImplementedError, match="--no-enable-chunked-prefill --no-enable-prefix-caching"):
        new_builder(config, layer)
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = False
    batch.store_older(layer)
    together = batch.run(config, layer)
    batch.sizes, batch.q, batch.k, batch.v, batch.table = (
        batch.sizes[:1],
        batch.q[:1],
        batch.k[:1],
        batch.v[:1],
        batch.table[:2],
    )
    assert layer.impl.options[True]["batch_invariant"]
    assert torch.equal(batch.run(config, layer), together[:1])


def test_decode_context_parallelism_on_threads(config, monkeypatch):
    """vLLM's CPU runner cannot shard a cache, so threads stand in for the ranks. Both hold the one KV head's group."""
    monkeypatch.setattr(sys.modules[__name__], "KV_HEADS", 1)
    batch, barrier, posted, group = Batch(), threading.Barrier(2, timeout=60), {}, threading.local()

    def all_gather(x, dim):
        posted[group.rank_in_group] = x
        barrier.wait()
        gathered = torch.cat([posted[0], posted[1]], dim)
        barrier.wait()
        return gathered

    def prepare(rank):
        monkeypatch.setattr(_builder, "get_dcp_world_size_and_rank", lambda _: (2, rank))
        layer = new_layer(config, f"layers.{rank}", heads=2, kv_heads=1, sinks=SINKS.chunk(2)[rank])
        batch.store_older(layer, ranks=2, rank=rank)
        return rank, layer, batch.describe(new_builder(config, layer), ranks=2, rank=rank)

    def run(prepared):
        (group.rank_in_group, layer, step), group.all_gather = prepared, all_gather
        q, k, v = batch.new(batch.q).chunk(2, 1)[group.rank_in_group], batch.new(batch.k), batch.new(batch.v)
        layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, step.slot_mapping)
        return layer.impl.forward(layer, q, k, v, layer.kv_cache, step, torch.empty(q.shape))

    monkeypatch.setattr(_layer, "get_dcp_group", lambda: group)
    with ThreadPoolExecutor(2) as pool:
        outs = list(pool.map(run, [prepare(0), prepare(1)]))
    torch.testing.assert_close(torch.cat(outs, 1), batch.expected(sinks=SINKS))
    with pytest.raises(NotImplementedError, match="decode context parallelism with a sliding window"):
        new_builder(config, new_layer(config, "layers.2", per_layer_sliding_window=8))


def test_a_fault_stops_the_step_at_its_last_layer(config):
    first, last, draft = layers = [new_layer(config, f"layers.{index}") for index in range(3)]
    draft.is_draft_layer = True
    status, batch = torch.zeros((), dtype=torch.int32), Batch(((0, 5),))
    _faults.watch_faults(layers, status)
    torch.testing.assert_close(batch.run(config, last), batch.expected())
    status.fill_(2)  # as a GPU does for a bad page
    batch.run(config, first)
    for layer in last, draft:
        with pytest.raises(RuntimeError, match="Foveal met a length, a page id"):
            batch.run(config, layer)


def test_a_bad_page_raises_on_the_cpu(config):
    batch = Batch(((20, 1),))
    batch.table[0, 0] = 64
    with pytest.raises(ValueError, match="page_table"):
        batch.run(config, new_layer(config))


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        ({"use_sparse": True}, "sparse not supported"),
        ({"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype not supported"),
        ({"use_mla": True, "head_size": 576, "has_sliding_window": True}, "sliding window not supported"),
        ({"kv_cache_dtype": "nvfp4_4over6"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "float16"}, "a float16 cache under a torch.float32 model"),
        ({"use_mm_prefix": True}, "multimodal token full attention not supported"),
        ({"head_size": 1024}, "head_size not supported"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(config, asked, name):
    with pytest.raises(ValueError, match=name):
        get_attn_backend(**{"head_size": 64, "dtype": torch.float32, "kv_cache_dtype": "auto"} | asked)


def test_an_unknown_option_of_a_layer_is_refused_by_name(config):
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        new_layer(config, dual_chunk_attention_config={})


def test_another_plugin_keeps_the_name_custom(config):
    custom, selector = (
        AttentionBackendEnum.CUSTOM,
        SimpleNamespace(use_sparse=False, use_mla=False, kv_cache_dtype=None),
    )
    register_backend(custom, "other.Backend")
    try:
        foveal_vllm.register()
        assert custom.get_path() == "other.Backend"
        assert current_platform.get_attn_backend_cls(custom, selector) == AttentionBackendEnum.CPU_ATTN.get_path()
    finally:
        register_backend(custom, foveal_vllm.BACKEND)


def test_a_vllm_without_the_registry_still_starts(monkeypatch):
    AttentionBackendEnum.CUSTOM.clear_override()
    with monkeypatch.context() as older:
        older.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
        foveal_vllm.register()
    assert not AttentionBackendEnum.CUSTOM.is_overridden()
    register_backend(AttentionBackendEnum.CUSTOM, foveal_vllm.BACKEND)


def test_the_plugin_does_not_import_foveal():
    code = (
        "import sys, foveal_vllm; assert 'torch' not in sys.modules;"
        "foveal_vllm.register(); assert 'foveal' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "nvfp4"])
@pytest.mark.parametrize("feature", ["plain", "window", "sinks", "alibi"])
def test_the_warm_up_covers_every_kernel_of_drawn_steps(config, monkeypatch, feature, cache_dtype):
    """Plans for an H100, with the strides of a fused projection and of each of vLLM's layouts."""
    config.cache_config.cache_dtype, config.model_config.dtype = cache_dtype, torch.bfloat16
    config.scheduler_config.max_num_batched_tokens = 2048
    gpu, heads, kv_heads, dim = Gpu(90, 132, 227 << 10), 4, 1 + (feature == "plain"), 128
    layer = new_layer(config, heads=heads, kv_heads=kv_heads, dim=dim, **FEATURES[feature][0])
    builder = new_builder(config, layer)
    limits = builder.limits()
    compiled = kernels_of(builder.largest_calls(layer, limits), gpu, with_smaller=True)

    def plan(q, k, v, cache, keywords):
        del keywords["out"]
        assert {
            name for name, _ in kernels_of([Call(q, k, v, cache, keywords)], gpu, with_smaller=False) - compiled
        } == set()
        planned.append(keywords)

    monkeypatch.setattr(_layer, "attend", plan)
    planned, draw, channels = [], random.Random(0), layer.kv_cache.shape[-1]
    for _ in range(500):
        batch, tokens, keys = (round(most ** draw.random()) for most in (limits.sequences, limits.tokens, limits.keys))
        rows = draw.choice([batch - 1 + tokens, batch * tokens, draw.randint(batch - 1 + tokens, batch * tokens)])
        q = blank(limits.dtype, min(rows, limits.tokens), heads + 2 * kv_heads, dim)[:, :heads]
        pools = (
            blank(layer.kv_cache_torch_dtype, 4096, 3, kv_heads, PAGE, channels)[:, 0],
            blank(layer.kv_cache_torch_dtype, 4096, PAGE, kv_heads, channels).transpose(1, 2),
        )
        offsets, lengths = blank(torch.int32, batch + 1), blank(torch.int32, batch)
        bound = draw.choice([max(keys, tokens), None])
        step = _layer.Step(
            offsets, tokens, lengths, bound, blank(torch.int32, batch, limits.keys // PAGE), True, None, rows
        )
        if feature != "window" and cache_dtype != "nvfp4" and batch >= FEWEST_SHARING_SEQUENCES:
            step.prefixes = blank(torch.int32, batch, 4, 2)
        layer.impl.forward(layer, q, None, None, draw.choice(pools), step, q)
    assert len(planned) == 500


@pytest.mark.parametrize(("ranks", "cache_dtype"), [(1, "fp8"), (2, "fp8"), (1, "nvfp4")])
def test_the_warm_up_compiles_each_kernel_once(config, monkeypatch, ranks, cache_dtype):
    config.cache_config.cache_dtype, config.model_config.dtype = cache_dtype, torch.bfloat16
    features = [FEATURES[name][0] for name in ("plain", "plain", "softcap")] + [{"attn_type": "encoder_only"}]
    layers = [new_layer(config, f"layers.{index}", **keywords) for index, keywords in enumerate(features)]
    builder, jobs = new_builder(config, *layers), []
    builder._ranks = ranks
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(90, 132, 227 << 10))
    monkeypatch.setattr(_start, "_ready", set())
    monkeypatch.setattr(_start, "compile_each", lambda more: [jobs.append(job) is None for job in more])
    counts = []
    for count in 1, 2, 3, 4:
        builder.layers = layers[:count]
        builder.warm_up(CPU)
        counts.append(len(jobs))
    assert 0 < counts[0] == counts[1] < counts[2] < counts[3] == len(set(jobs))
