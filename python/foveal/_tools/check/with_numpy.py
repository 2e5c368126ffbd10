"""What can be tested without torch: the main features of the CPU backend, against the reference."""

from typing import Any

import numpy as np

import foveal

_HEADS, _KV_HEADS, _DIM, _PAGE_SIZE, _PAGES = 4, 2, 64, 16, 20
_TOLERANCES: dict[type[np.floating[Any]], float] = {np.float32: 1e-5, np.float16: 2e-3}  # of the relative error

FEATURES: dict[str, dict[str, Any]] = {
    "full attention": {"causal": False},
    "causal": {"causal": True},
    "window": {"window": 70},
    "bool mask": {"mask": np.arange(_PAGES * _PAGE_SIZE) % 3 > 0},
    "softcap": {"softcap": 2.0},
    "learned sinks": {"sinks": np.arange(_HEADS, dtype=np.float32)},
    "ALiBi": {"alibi": foveal.Alibi.for_heads(_HEADS)},
    "RoPE": {"rope": foveal.Rope.from_config({"head_dim": _DIM, "rope_theta": 1e4}, positions=_PAGES * _PAGE_SIZE)},
}


def backends() -> dict[str, str]:
    return {"cpu": "cpu"}


def prepare(backends: dict[str, str]) -> None:
    print("torch is not installed, so this is a short test on NumPy arrays.\n")


def check(feature: str, device: str) -> None:
    for dtype, tolerance in _TOLERANCES.items():
        for tokens in 140, 1:
            found = _results(dtype, tokens, FEATURES[feature])
            with foveal.use_backend("reference"):
                expected = _results(dtype, tokens, FEATURES[feature])
            error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            if not error <= tolerance:
                raise AssertionError(f"with {tokens} queries of {dtype.__name__} the relative error is {error:.2g}")


def _results(dtype: type[np.floating[Any]], tokens: int, options: dict[str, Any]) -> Any:
    """Of the same inputs each time, with no cache and with a paged one."""
    draw = np.random.default_rng(0)
    q = draw.standard_normal((1, tokens, _HEADS, _DIM)).astype(dtype)
    k, v = draw.standard_normal((2, 1, _PAGES * _PAGE_SIZE, _KV_HEADS, _DIM)).astype(dtype)
    pages = draw.standard_normal((2, _PAGES, _PAGE_SIZE, _KV_HEADS, _DIM)).astype(dtype)
    cache = foveal.KVCache(pages[0], pages[1], np.array([150]), page_table=draw.permutation(_PAGES)[None])
    cached = foveal.cached_attention(q, k[:, :tokens], v[:, :tokens], cache, **options)
    return np.array([foveal.attention(q, k, v, **options), cached], np.float64)
