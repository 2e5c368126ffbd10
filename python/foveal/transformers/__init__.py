"""Foveal in transformers. Importing this makes `attn_implementation="foveal"` available; `fuse` goes further."""

from foveal.transformers import _batching, _interface  # noqa: F401
from foveal.transformers._fuse import fuse, unfuse

__all__ = ["fuse", "unfuse"]
