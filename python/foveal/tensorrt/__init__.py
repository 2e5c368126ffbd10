"""Foveal in Torch-TensorRT. Only `register` needs TensorRT, and only `rewrite` needs transformers."""

from foveal.tensorrt._converters import register
from foveal.tensorrt._model import rewrite
from foveal.tensorrt._op import xqa_attn

__all__ = ["register", "rewrite", "xqa_attn"]
