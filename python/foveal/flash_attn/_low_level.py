"""The private functions of flash_attn 2.8 that other libraries import, for an LSE to merge across ranks."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal.flash_attn import flash_attn_func

__all__ = ["_flash_attn_backward", "_flash_attn_forward", "_wrapped_flash_attn_backward", "_wrapped_flash_attn_forward"]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """(out, lse, the probabilities, dropout's random state). Without dropout there are no probabilities."""
    window = window_size_left, window_size_right
    results = flash_attn_func(q, k, v, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, True)
    return *results, q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("this flash_attn is Foveal, which computes no gradients; train without install()")


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
