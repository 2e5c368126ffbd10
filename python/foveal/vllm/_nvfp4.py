"""The pages of `--kv-cache-dtype nvfp4`: K's codes, K's block scales, V's codes and V's block scales, in a row."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import AttentionSpec, MultiComponentSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from foveal._api._cache import CacheOfOneCall, KVCache

NVFP4 = "nvfp4"
_BLOCK = 16  # the channels that share a scale


def _part_bytes(head_size: int, head_size_v: int) -> dict[str, int]:
    """Of one head of a token, under the names that vLLM's connectors exchange."""
    k, v = head_size, head_size_v
    return {"k_data": k // 2, "k_scale": k // _BLOCK, "v_data": v // 2, "v_scale": v // _BLOCK}


def head_bytes(head_size: int, head_size_v: int) -> int:
    return sum(_part_bytes(head_size, head_size_v).values())


@dataclass(frozen=True, kw_only=True)
class Nvfp4Spec(AttentionSpec, MultiComponentSpec):
    """vLLM's own spec of these pages cannot be imported without FlashInfer."""

    # A connector must cut each part by heads, and not the page.
    slice_for_tp_transfer = MultiComponentSpec.slice_for_tp_transfer

    @classmethod
    def of(cls, spec: Any) -> "Nvfp4Spec":
        size = head_bytes(spec.head_size, spec.head_size_v)
        return cls(**_fields_of(spec) | {"state_content_bytes": size})

    @property
    def components(self) -> dict[str, Any]:
        whole, parts = AttentionSpec(**_fields_of(self)), _part_bytes(self.head_size, self.head_size_v)
        return {name: replace(whole, state_content_bytes=size, page_size_padded=None) for name, size in parts.items()}


def _fields_of(spec: Any) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in fields(AttentionSpec) if field.init}


def nvfp4_obstacle(layers: list[Any], layout: str | None) -> str | None:
    ours = [layer for layer in layers if layer.impl.has_cache and layer.impl.kv_cache_dtype == NVFP4]
    if any(size % _BLOCK for layer in ours for size in (layer.head_size, layer.head_size_v)):
        return f"an nvfp4 cache with a head size that is no multiple of {_BLOCK}; use --kv-cache-dtype fp8"
    if ours and layout and not KVCacheLayout[layout].is_block_compact:
        return f"an nvfp4 cache in the layout {layout}, which scatters a page; set VLLM_KV_CACHE_LAYOUT=LBHNC"
    return None


def view_nvfp4(pool: Tensor, head_size: int, **scales: Any) -> KVCache:
    """`pool` is [pages, Hkv, page size, `head_bytes`]. Only a page's place and the order of its two axes count."""
    head_size_v = pool.shape[3] // head_bytes(_BLOCK, 0) * _BLOCK - head_size
    sizes = {"num_kv_heads": pool.shape[1], "block_size": pool.shape[2]}
    spec = Nvfp4Spec.of(AttentionSpec(head_size=head_size, head_size_v=head_size_v, dtype=torch.uint8, **sizes))
    k, k_scales, v, v_scales = (part.transpose(1, 2) for part in spec.split(pool).values())
    return CacheOfOneCall(
        k.view(torch.float4_e2m1fn_x2),
        v.view(torch.float4_e2m1fn_x2),
        lengths_include_new=True,
        k_block_scales=k_scales.view(torch.float8_e4m3fn),
        v_block_scales=v_scales.view(torch.float8_e4m3fn),
        **scales,
    )
