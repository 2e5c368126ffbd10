"""Foveal: attention for inference, on NVIDIA GPUs and on CPUs."""

from foveal import _core, _frameworks
from foveal._attention import attention, cached_attention, explain, merge, split_qkv
from foveal._backend import use_backend
from foveal._cache import Beams, KVCache, Ring
from foveal._options import Alibi, BitMask, BlockMap, BlockSparse, QKNorm, RelativeBias, Tree
from foveal._rope import Rope, logn_table

__version__ = _core.VERSION
__all__ = [
    "Alibi",
    "Beams",
    "BitMask",
    "BlockMap",
    "BlockSparse",
    "KVCache",
    "QKNorm",
    "RelativeBias",
    "Ring",
    "Rope",
    "Tree",
    "attention",
    "cached_attention",
    "explain",
    "logn_table",
    "merge",
    "split_qkv",
    "use_backend",
]

if _frameworks.HAS_TORCH:
    from foveal._cross_check import cross_check
    from foveal._launch import status
    from foveal._sdpa import scaled_dot_product_attention

    __all__ += ["cross_check", "scaled_dot_product_attention", "status"]
