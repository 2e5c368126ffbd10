"""Compiles all that some layers can need, before vLLM captures its graphs or serves."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from vllm.distributed import is_global_first_rank
from vllm.logger import init_logger

from foveal import _core
from foveal._api._attention import merge, write_cache
from foveal._api._cache import CacheOfOneCall
from foveal._api._sweep import Call, Gpu, blank, kernels_of
from foveal._runtime._compilers import Job, compile_each
from foveal.vllm._layer import FP8_CACHES

_logger = init_logger("vllm.foveal")
_TABLE_STEP = 128  # vLLM rounds a page table up to this many keys
_ready: set[Job] = set()


class Limits(NamedTuple):
    """The largest step that the engine can schedule."""

    dtype: torch.dtype
    sequences: int
    tokens: int
    keys: int
    page_size: int
    ranks: int  # of decode context parallelism
    may_look_ahead: bool  # whether a decoder's step may be other than causal


def warm_up(layers: list[Any], limits: Limits, device: torch.device) -> None:
    kinds = {_kind_of(layer): layer for layer in layers}.values()
    gpu = Gpu.of(device)
    calls = (call for layer in kinds for call in largest_calls(layer, limits))
    _compile({(*kernel, gpu.arch) for kernel in kernels_of(calls, gpu, with_smaller=True)} - _ready)
    for layer in kinds:
        _run_single_kernels(layer, limits, device)


def _kind_of(layer: Any) -> tuple[Any, ...]:
    impl = layer.impl
    heads = impl.num_heads, impl.num_kv_heads, impl.head_size, layer.head_size_v
    scores = impl.scale, impl.sliding_window, impl.logits_soft_cap, *impl.options[True]
    return *heads, *scores, impl.kv_cache_dtype, impl.attn_type


def largest_calls(layer: Any, limits: Limits) -> Iterator[Call]:
    """With no memory. A test holds them to what `Impl.forward` does."""
    impl, dtype, batch = layer.impl, limits.dtype, limits.sequences
    rows = batch - 1 + limits.tokens
    q, k = (blank(dtype, rows, heads, impl.head_size) for heads in (impl.num_heads, impl.num_kv_heads))
    v = blank(dtype, rows, impl.num_kv_heads, layer.head_size_v)
    packed = {"q_offsets": blank(torch.int32, batch + 1), "max_q_len": limits.tokens}
    # The planner wants all tensors on one device.
    on_host = {causal: _blanked(options) | packed for causal, options in impl.options.items()}
    if not impl.has_cache:
        yield Call(q, k, v, None, on_host[False])
        return

    width = -(-(limits.keys + _TABLE_STEP) // limits.page_size)
    is_fp8 = impl.kv_cache_dtype in FP8_CACHES
    stored, pages = torch.float8_e4m3fn if is_fp8 else dtype, (width, limits.page_size)
    cache = CacheOfOneCall(
        blank(stored, *pages, *k.shape[1:]),
        blank(stored, *pages, *v.shape[1:]),
        blank(torch.int32, batch),
        page_table=blank(torch.int32, batch, width),
        lengths_include_new=True,
        k_scale=blank(torch.float32, layer._k_scale.numel()) if is_fp8 else None,
        v_scale=blank(torch.float32, layer._v_scale.numel()) if is_fp8 else None,
    )
    causalities = [False] if impl.attn_type != "decoder" else [True, False] if limits.may_look_ahead else [True]
    for causal in causalities:
        yield Call(q, k, v, None, on_host[causal]) if limits.ranks > 1 else Call(q, None, None, cache, on_host[causal])
    if limits.ranks > 1:
        all_heads = blank(dtype, rows, limits.ranks * impl.num_heads, impl.head_size)
        yield Call(all_heads, None, None, cache, impl.shard_options() | packed)


def _blanked(options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if "sinks" in options:
        options["sinks"] = blank(torch.float32, *options["sinks"].shape)
    if alibi := options.get("alibi"):
        options["alibi"] = replace(alibi, slopes=blank(torch.float32, *alibi.slopes.shape))
    return options


def _run_single_kernels(layer: Any, limits: Limits, device: torch.device) -> None:
    """The write and the merge have one kernel each, whatever the sizes, so a call that changes nothing compiles it."""
    impl = layer.impl
    if not impl.has_cache:
        return
    shape = 2, impl.num_kv_heads, limits.page_size, impl.head_size + layer.head_size_v
    pool = torch.zeros(shape, dtype=layer.kv_cache_torch_dtype, device=device)
    k, v = (
        pool.new_zeros(2, impl.num_kv_heads, size, dtype=limits.dtype) for size in (impl.head_size, layer.head_size_v)
    )
    write_cache(k, v, impl.view(layer, pool), torch.full((2,), -1, device=device))
    if limits.ranks > 1:
        parts = limits.ranks + 1
        merge([v] * parts, [v.new_zeros(impl.num_kv_heads, 2, dtype=torch.float32)] * parts)


def _compile(jobs: set[Job]) -> None:
    if not jobs:
        return
    order = random.Random().sample(list(jobs), len(jobs))  # so that a rank finds on disk what others have compiled
    results = tqdm(compile_each(order), "Compiling Foveal's kernels", len(jobs), disable=not is_global_first_rank())
    _logger.info("Foveal compiled %d of %d kernels, into %s", sum(results), len(jobs), _core.describe_kernel_cache())
    _ready.update(jobs)
