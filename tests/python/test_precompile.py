"""After `foveal precompile`, serving needs no other kernel. The planner shows that with no GPU."""

import argparse
import json
import random
import resource

import pytest
import torch

import foveal
from backends import GPU, on
from foveal import _core
from foveal.__main__ import main
from tiny_models import tiny_model, transformers

fuse = pytest.importorskip("foveal.transformers").fuse
precompile = pytest.importorskip("foveal._tools.precompile")
sweep = pytest.importorskip("foveal._api._sweep")

H100, RTX_4090 = sweep.Gpu(90, 132, 227 << 10), sweep.Gpu(89, 128, 99 << 10)
AN_H100 = ["--arch", "90", "--sms", "132"]


def llama(heads=32, kv_heads=8, dim=128, longest=2**17):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": heads * dim}
    return transformers.LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=longest)


def parsed(model, *options):
    parser = argparse.ArgumentParser()
    precompile.add_arguments(parser)
    return parser.parse_args([str(model), *options])


def precompiled(config, options, gpu):
    return precompile.kernels_for(config, parsed("model", *options.split()), gpu)


def draw_size(draw, most):
    """Each octave is as likely as the others."""
    return int((most + 1) ** draw.random())


@pytest.mark.parametrize(
    ("gpu", "page_size", "cache_dtype"),
    [(H100, 16, "bfloat16"), (H100, None, "float8_e4m3fn"), (RTX_4090, 24, "bfloat16")],
)
def test_no_drawn_call_needs_another_kernel(gpu, page_size, cache_dtype):
    config, draw, blank = llama(heads=28, kv_heads=4), random.Random(0), sweep.blank
    rope = foveal.Rope.from_config(config, positions=8)

    def drawn_call():
        batch, tokens = draw_size(draw, 512), draw_size(draw, draw.choice([64, 8192]))
        keys = tokens + draw_size(draw, 2**17) - 1
        width = keys // page_size + 1 if page_size else None
        pool = (draw_size(draw, 2**20), page_size) if page_size else (batch, keys)
        cache = foveal.KVCache(
            *(blank(getattr(torch, cache_dtype), *pool, 4, 128) for _ in "kv"),
            blank(torch.int32, batch),
            page_table=blank(torch.int32, batch, width) if page_size else None,
        )
        rows, keywords = (batch, tokens), {"rope": rope, "max_kv_len": draw.choice([None, keys])}
        if draw.random() < 0.5:
            rows = (draw.randint(tokens, batch * tokens),)
            keywords |= {
                "q_offsets": blank(torch.int32, batch + 1),
                "max_q_len": draw.choice([None, tokens]),
            }
        return sweep.Call(*foveal.split_qkv(blank(torch.bfloat16, *rows, 36 * 128), 28, 4), cache, keywords)

    options = f"--for paged --page-size {page_size}" if page_size else f"--for linear --cache-dtype {cache_dtype}"
    needed = sweep.kernels_of((drawn_call() for _ in range(5000)), gpu, with_smaller=False)
    offered = precompiled(config, options, gpu)
    assert needed <= offered
    assert len(offered) < 1.25 * len(needed)


def shaped(form, batch, tokens, keys):
    """A call of these sizes, in tensors of its own."""

    def heads(count, *rows, dtype=torch.bfloat16):
        return sweep.blank(dtype, *rows, count, 128)

    def ints(*shape):
        return sweep.blank(torch.int32, *shape)

    q, kv, new = heads(16, batch, tokens), heads(4, batch, keys), heads(4, batch, tokens)
    cache = foveal.KVCache(kv, kv, ints(batch))
    if form == "packed":
        offsets = {"q_offsets": ints(batch + 1), "kv_offsets": ints(batch + 1), "max_q_len": tokens, "max_kv_len": keys}
        return sweep.Call(heads(16, batch * tokens), *[heads(4, batch * keys)] * 2, None, offsets)
    if form == "read":
        return sweep.Call(q, None, None, cache, {})
    if form == "invariant":
        return sweep.Call(q, new, new, cache, {"batch_invariant": True})
    if form == "prefixes":
        pages = foveal.KVCache(*[heads(4, 4096, 16)] * 2, ints(batch), page_table=ints(batch, 2500))
        return sweep.Call(q, new, new, pages, {"prefixes": ints(batch, 4, 2), "max_kv_len": keys})
    if form == "ring":
        ring = foveal.KVCache(*[heads(4, batch, 128)] * 2, ints(batch), ring=foveal.Ring())
        return sweep.Call(q, new, new, ring, {"window": 100, "max_kv_len": keys})
    options = {
        "cross": {},
        "causal": {"causal": True},
        "8bit": {"precision": "8bit"},
        "int8": {"precision": "int8"},
        "mask": {"mask": sweep.blank(torch.bfloat16, batch, 1, tokens, keys)},
        "blocks": {"block_map": foveal.BlockMap(sweep.blank(torch.bool, -(-tokens // 128), -(-keys // 128)))},
        "bits": {"bit_mask": foveal.BitMask(ints(batch, 1, tokens, -(-keys // 32)))},
    }
    return sweep.Call(q, kv, kv, None, options[form])


@pytest.mark.parametrize("gpu", [H100, RTX_4090])
@pytest.mark.parametrize(
    "form",
    ["cross", "causal", "8bit", "int8", "mask", "blocks", "bits", "packed", "read", "invariant", "ring", "prefixes"],
)
def test_the_largest_call_covers_the_smaller_ones(form, gpu):
    draw = random.Random(0)

    def drawn_sizes():
        tokens, keys = draw_size(draw, draw.choice([64, 2048])), draw_size(draw, 40_000)
        return draw_size(draw, 48), tokens, max(keys, tokens) if form in ("invariant", "ring", "prefixes") else keys

    needed = sweep.kernels_of((shaped(form, *drawn_sizes()) for _ in range(1500)), gpu, with_smaller=False)
    assert needed <= sweep.kernels_of([shaped(form, 48, 2048, 40_000)], gpu, with_smaller=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", "--for backend"),
        ("deepseek_v3", "--for backend"),
        ("mistral", "--for fuse"),
        ("qwen3", "--for fuse --cache-dtype float8_e4m3fn"),
    ],
)
def test_no_generation_needs_another_kernel(kind, options, monkeypatch):
    model = tiny_model(kind, "foveal", transformers.AutoModelForCausalLM).bfloat16()
    if "fuse" in options:
        fuse(model, cache_dtype=torch.float8_e4m3fn if "float8" in options else None)

    needed = set()

    def note_kernels(q, k, v, out, lse, flat_options, *_):
        needed.update(_core.kernels_of(q, k, v, out.zero_(), flat_options, H100, False))

    with monkeypatch.context() as patch:
        patch.setattr(_core, "attend", note_kernels)
        for lengths, cache in ([1], "dynamic"), ([9, 2], "static"), ([70], "static"), ([200, 130, 7], "dynamic"):
            real = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
            inputs = {"input_ids": real.long(), "attention_mask": real.long()}
            model.generate(**inputs, max_new_tokens=3, cache_implementation=cache, disable_compile=True)
            model(**inputs)
    summary = set() if kind == "mistral" else {"foveal_mask_summary"}  # a ring's mask has none
    assert {name for name, _ in needed} >= {"foveal_decode", "foveal_hopper", *summary}
    assert needed <= precompiled(model.config, f"{options} --dtype bfloat16", H100)


def test_ranks_get_the_kernels_of_their_share_of_the_heads():
    whole, share = llama(heads=32, kv_heads=4, longest=64), llama(heads=4, kv_heads=1, longest=64)
    options = "--for paged --keywords batch_invariant"
    assert precompiled(whole, f"{options} --tensor-parallel 8", H100) == precompiled(share, options, H100)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a config.json, and the kernel cache."""
    llama(heads=24, kv_heads=24, dim=48, longest=4096).save_pretrained(tmp_path)
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_the_command_compiles_what_the_cache_lacks(folder, monkeypatch, capsys):
    monkeypatch.setattr(precompile, "kernels_for", lambda *_: {("empty", 'extern "C" __global__ void empty() {}')})
    for model, compiled in (folder, 1), (folder / "config.json", 0):
        assert main(["precompile", str(model), "--for", "paged", *AN_H100]) == 0
        assert f"1 kernels for sm_90 with 132 SMs\n{compiled} compiled" in capsys.readouterr().out
    assert len(list((folder / "kernels").iterdir())) == 1

    (folder / "kernels").chmod(0o777)
    with pytest.raises(OSError, match="could not write to the kernel cache"):
        precompile.run(parsed(folder, "--for", "paged", *AN_H100))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", "--for fuse --page-size 16", "--page-size does not apply to --for fuse"),
        ("llama", "--for fuse --cache-dtype int8", "use float8_e4m3fn"),
        ("llama", "--for paged --tensor-parallel 3", "3 ranks cannot share 32 heads"),
        ("llama", "--for paged --keywords qk_norm", "has no such norm"),
        ("gpt2", "--for fuse", "use --for backend"),
        ("gpt2", "--for linear", "--keywords"),
        ("bloom", "--for backend", "call no attention backend"),
        ("vit", "--for backend", "gives no text model"),
        ("t5", "--for backend", "has an encoder and a decoder"),
    ],
)
def test_what_cannot_be_covered_is_refused(kind, options, message, tmp_path):
    transformers.AutoConfig.for_model(kind, num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        precompile.run(parsed(tmp_path, *options.split(), *AN_H100))


@pytest.mark.parametrize(
    ("change", "encoding", "message"),
    [
        ({"hidden_size": "1152"}, "utf-8", "hidden_size is '1152'; it must be a number"),
        ({"num_key_value_heads": "24"}, "utf-8", "num_key_value_heads"),
        ({"rope_scaling": "none"}, "utf-8", "rope_scaling is 'none'; it must be a dict, or null"),
        ({"rope_scaling": True}, "utf-8", "rope_scaling is True"),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, "utf-8", "factor is '4'"),
        ({"rope_parameters": {"rope_theta": None}}, "utf-8", "rope_theta is null"),
        ({"rope_scaling": {"type": "YARN"}}, "utf-8", "transformers knows no 'YARN'"),
        ({}, "utf-8-sig", "plain UTF-8: Unexpected UTF-8 BOM"),
        ({}, "utf-16", "plain UTF-8"),
    ],
)
def test_what_is_wrong_with_a_config_is_named(folder, change, encoding, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change), encoding)
    with pytest.raises(ValueError, match=message):
        precompile.run(parsed(folder, "--for", "paged", *AN_H100))


@pytest.mark.parametrize("kind", ["cohere2", "smollm3"])
def test_layers_with_and_without_rope_both_get_their_calls(kind):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4)
    arguments = parsed("model", "--for", "paged", "--keywords", "rope", "positions")
    calls = precompile.calls_for(config, arguments)
    assert {next(each(sweep.Sizes(1, 1, 64))).keywords["rope"] is None for each in calls} == {False, True}
    assert all(sweep.kernels_of(each(sweep.Sizes(1, 1, 64)), H100, with_smaller=False) for each in calls)


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize()


@on(GPU[:1])
def test_100_000_calls_compile_nothing_and_leak_nothing(backend, folder):
    assert main(["precompile", str(folder), "--for", "paged"]) == 0
    entries = set((folder / "kernels").iterdir())

    rope = foveal.Rope.from_config(transformers.AutoConfig.from_pretrained(folder), device="cuda")
    qkv = foveal.split_qkv(torch.randn(32 * 512, 72 * 48, dtype=torch.bfloat16, device="cuda"), 24, 24)
    pages = torch.zeros(2, 32 * 256, 16, 24, 48, dtype=torch.bfloat16, device="cuda")
    table = torch.arange(32 * 256, dtype=torch.int32, device="cuda").view(32, 256)
    lengths = torch.randint(0, 500, (32,), dtype=torch.int32, device="cuda")
    caches = [foveal.KVCache(*pages, lengths[:batch], page_table=table[:batch]) for batch in range(1, 33)]
    offsets = torch.arange(513, dtype=torch.int32, device="cuda")[:, None] * torch.arange(33, device="cuda").int()

    def serve(calls):
        draw = random.Random(0)
        for _ in range(calls):
            batch, tokens = draw_size(draw, 32), draw_size(draw, 512)
            bounds = {"max_kv_len": draw.randint(500 + tokens, 4096)}
            if draw.random() < 0.5:
                rows = (x[: batch * tokens].unflatten(0, (batch, tokens)) for x in qkv)
            else:
                rows = (x[: batch * tokens] for x in qkv)
                bounds |= {"q_offsets": offsets[tokens, : batch + 1], "max_q_len": tokens}
            foveal.cached_attention(*rows, caches[batch - 1], rope=rope, **bounds)
        torch.cuda.synchronize()
        return resident_bytes(), torch.cuda.memory_allocated()

    with foveal.use_backend("auto"):
        (host, device), (later_host, later_device) = serve(50_000), serve(50_000)
    assert set((folder / "kernels").iterdir()) == entries
    assert later_host - host < 50_000 * 16  # less than the smallest allocation, for each call
    assert later_device == device
    assert not any(cache.status for cache in caches)
