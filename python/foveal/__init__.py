"""Foveal: attention for inference, on NVIDIA GPUs and on CPUs."""

from foveal import _core, _frameworks
from foveal._attention import attention, cached_attention, explain, merge
from foveal._backend import use_backend
from foveal._cache import Beams, KVCache, Ring
from foveal._options import Alibi, BitMask, BlockMap, BlockSparse, QKNorm, RelativeBias, Tree
from foveal._rope import Rope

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
    "merge",
    "use_backend",
]

if _frameworks.HAS_TORCH:
    from foveal._sdpa import scaled_dot_product_attention

    __all__ += ["scaled_dot_product_attention"]
