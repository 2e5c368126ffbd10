"""Foveal: attention for inference, on NVIDIA GPUs and on CPUs."""

from foveal import _core
from foveal._api._attention import (
    attention,
    cached_attention,
    convert_block_mask,
    explain,
    find_prefixes,
    merge,
    split_qkv,
    write_cache,
)
from foveal._api._cache import Beams, KVCache, Ring
from foveal._api._options import Alibi, BitMask, BlockMap, BlockSparse, KeyList, QKNorm, RelativeBias, Sol, Tree
from foveal._api._rope import Rope, logn_table
from foveal._runtime import _frameworks
from foveal._runtime._backend import use_backend

__version__ = _core.VERSION
__all__ = [
    "Alibi",
    "Beams",
    "BitMask",
    "BlockMap",
    "BlockSparse",
    "KVCache",
    "KeyList",
    "QKNorm",
    "RelativeBias",
    "Ring",
    "Rope",
    "Sol",
    "Tree",
    "attention",
    "cached_attention",
    "convert_block_mask",
    "explain",
    "find_prefixes",
    "logn_table",
    "merge",
    "split_qkv",
    "use_backend",
    "write_cache",
]

if _frameworks.HAS_TORCH:
    from foveal._api._cross_check import cross_check
    from foveal._api._sdpa import scaled_dot_product_attention
    from foveal._runtime._launch import status

    __all__ += ["cross_check", "scaled_dot_product_attention", "status"]
