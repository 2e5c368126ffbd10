"""Foveal: attention for inference, on NVIDIA GPUs and on CPUs."""

from foveal import _core, _frameworks
from foveal._attention import attention, cached_attention, explain, merge
from foveal._backend import use_backend
from foveal._cache import KVCache
from foveal._rope import Rope

__version__ = _core.VERSION
__all__ = ["KVCache", "Rope", "attention", "cached_attention", "explain", "merge", "use_backend"]

if _frameworks.HAS_TORCH:
    from foveal._sdpa import scaled_dot_product_attention

    __all__ += ["scaled_dot_product_attention"]
