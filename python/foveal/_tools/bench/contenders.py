"""How Foveal and each peer run a workload. A contender that cannot run one raises."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._tools.bench.inputs import Inputs
from foveal._tools.bench.vllm_cpu import VllmCpuAttention
from foveal._tools.bench.workloads import PAGED_READ

# Takes the index of a copy of the cache, and returns [B, S, H, Dv].
Runner = Callable[[int], Tensor]
Contender = Callable[[Inputs], Runner]

MOST_STORED_SCORES = 2**30


def plain_of(name: str) -> str:
    """The name of a contender's call without the row's feature."""
    return "plain" if name == "foveal" else f"{name} plain"


def with_precision(name: str, precision: str) -> str:
    return precision if name == "foveal" else f"{name} {precision}"


def foveal_on(backend: str, inputs: Inputs, precision: str | None = None) -> Runner:
    w, feature, (q, k, v) = inputs.workload, inputs.feature, inputs.given
    options: dict[str, Any] = {"window": w.window, "precision": precision} | feature.options
    calls: list[Callable[[], Any]]
    if w.feature == PAGED_READ:
        k_pages, v_pages = inputs.appended_kv()
        cache = foveal.KVCache(k_pages, v_pages, inputs.step.stored + w.q_len, page_table=inputs.step.page_table)
        calls = [partial(foveal.cached_attention, inputs.q, None, None, cache, **options)]
    elif w.cached:
        step = inputs.step
        cache_of = partial(foveal.KVCache, lengths=step.stored, page_table=step.page_table, **feature.cache_options)
        rope = foveal.Rope(step.rope_table, first_channel=step.first_rotated)
        attend = partial(foveal.cached_attention, q, k, None if w.latent else v, rope=rope, **options)
        calls = [partial(attend, cache_of(**feature.pools(*kv))) for kv in inputs.paged_kv()]
    else:
        mask = None if w.causal else inputs.dense_mask
        calls = [partial(foveal.attention, q, k, v, causal=w.causal, mask=mask, **options)]

    def run(copy: int) -> Tensor:
        with foveal.use_backend(backend):
            out: Tensor = calls[copy]()
        return out

    return run


def _sdpa(backend: SDPBackend, inputs: Inputs) -> Runner:
    w = inputs.workload
    if backend == SDPBackend.MATH and w.batch * w.q_heads * w.q_len * w.kv_len > MOST_STORED_SCORES:
        raise ValueError("would store too many scores")
    options: dict[str, Any] = {"enable_gqa": w.q_heads != w.kv_heads}
    q, kv = _heads_first(inputs)
    if w.mask != "causal":
        options["attn_mask"] = inputs.dense_mask
    elif w.q_len == w.kv_len:
        options["is_causal"] = True
    elif w.q_len > 1 and w.device == "cuda" and backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        options["attn_mask"] = causal_lower_right(w.q_len, w.kv_len)
    elif w.q_len > 1:
        options["attn_mask"] = inputs.dense_mask

    def run(copy: int) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, *kv[copy], **options).transpose(1, 2)

    return run


def _flex(inputs: Inputs) -> Runner:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # slow to import

    w, bias = inputs.workload, inputs.bias
    q, kv = _heads_first(inputs)
    options: dict[str, Any] = {"enable_gqa": w.q_heads != w.kv_heads}
    if bias is not None:
        options["score_mod"] = lambda score, _, head, row, key: score + bias[0, head, row, key]
    elif w.mask != "none" and (w.mask, w.q_len) != ("causal", 1):
        batch = w.batch if w.mask == "padding" else None
        options["block_mask"] = create_block_mask(
            lambda sequence, _, row, key: w.sees(sequence, row, key), batch, None, w.q_len, w.kv_len, w.device
        )
    torch.compiler.reset()  # or torch stops compiling after a few shapes
    attend: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return lambda copy: attend(q, *kv[copy], **options).transpose(1, 2)


def _heads_first(inputs: Inputs) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    return inputs.q.transpose(1, 2), [(k.transpose(1, 2), v.transpose(1, 2)) for k, v in inputs.dense_kv]


def _flash_options(inputs: Inputs) -> dict[str, Any]:
    w = inputs.workload
    if not w.causal and w.mask != "none":
        raise ValueError("takes no dense mask")
    return {"causal": w.causal, "window_size": (w.window - 1, 0) if w.window else (-1, -1)}


def _flash(module: str, inputs: Inputs) -> Runner:
    library, options, kv = importlib.import_module(module), _flash_options(inputs), inputs.dense_kv
    attend = library.flash_attn_with_kvcache if inputs.workload.decodes else library.flash_attn_func
    return lambda copy: attend(inputs.q, *kv[copy], **options)


def _flash_fused(module: str, inputs: Inputs) -> Runner:
    """Decode with pages, RoPE and the append: the same work as Foveal's."""
    if not inputs.workload.decodes:
        raise ValueError("only decodes")
    attend = importlib.import_module(module).flash_attn_with_kvcache
    (q, k, v), step, kv = inputs.given, inputs.step, inputs.paged_kv()
    cos, sin = (x.to(inputs.dtype).contiguous() for x in step.rope_table.unbind(-1))
    options = _flash_options(inputs) | {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": False}
    options |= {"k": k, "v": v, "cache_seqlens": step.stored, "page_table": step.page_table}
    return lambda copy: attend(q, *kv[copy], **options)


def _flash_fp8(module: str, inputs: Inputs) -> Runner:
    """From the same 16-bit tensors as Foveal, with one scale for each and the quantisation compiled."""
    attend, options, w = importlib.import_module(module).flash_attn_func, _flash_options(inputs), inputs.workload
    torch.compiler.reset()  # or torch stops compiling after a few shapes

    @torch.compile(dynamic=False, fullgraph=True)
    def quantize(qkv: tuple[Tensor, ...]) -> tuple[list[Tensor], list[Tensor]]:
        scales = [x.abs().amax().float() / 448 for x in qkv]
        codes = [(x.float() * (1 / scale)).to(torch.float8_e4m3fn) for x, scale in zip(qkv, scales, strict=True)]
        return codes, [scale.repeat(w.batch, w.kv_heads) for scale in scales]

    def run(_: int) -> Tensor:
        codes, (q_scale, k_scale, v_scale) = quantize(inputs.given)
        out: Tensor = attend(*codes, q_descale=q_scale, k_descale=k_scale, v_descale=v_scale, **options)
        return out

    return run


FP8_PEER = "fa3-fp8"
PEER_NAMES = ("cudnn", "flash", "efficient", "math", "flex", "onnx", "vllm", "fa2", "fa3", "fa3-fused", FP8_PEER)


def installed_peers(device: str) -> dict[str, Contender]:
    peers: dict[str, Contender] = {
        "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
        "math": partial(_sdpa, SDPBackend.MATH),
        "flex": _flex,
    }
    if device == "cpu":
        peers = {name: peers[name] for name in ("flash", "math", "flex")}
        if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            from foveal._tools.bench.onnx_runtime import GroupQueryAttention

            peers["onnx"] = GroupQueryAttention
        if importlib.util.find_spec("vllm"):
            peers["vllm"] = VllmCpuAttention
        return peers
    if importlib.util.find_spec("flash_attn"):
        peers["fa2"] = partial(_flash, "flash_attn")
    # FlashAttention-3's own module, or that of its forward-only build on PyPI.
    if module := next(filter(importlib.util.find_spec, ("flash_attn_interface", "fa3_fwd_interface")), None):
        peers |= {"fa3": partial(_flash, module), "fa3-fused": partial(_flash_fused, module)}
        peers[FP8_PEER] = partial(_flash_fp8, module)
    return peers
