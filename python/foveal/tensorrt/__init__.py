"""Foveal in Torch-TensorRT. Only `register` needs TensorRT, and only `rewrite` needs transformers."""

from foveal.tensorrt._converters import register
from foveal.tensorrt._model import rewrite
from foveal.tensorrt._op import cached_attention, xqa_attn

__all__ = ["cached_attention", "register", "rewrite", "xqa_attn"]
