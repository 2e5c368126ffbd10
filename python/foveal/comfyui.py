"""A ComfyUI node that puts a model's attention on Foveal.

ComfyUI finds it through a file in its `custom_nodes` folder, which imports the two mappings.
"""

import logging
import math
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from foveal._api._attention import Precision
from foveal._api._options import Sol
from foveal._api._sdpa import sdpa_with, unsupported_reason

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "FovealAttention"]

_SLOT = "optimized_attention_override"
_PRECISIONS: dict[str, Precision | None] = {"native": None} | {name: name for name in get_args(Precision)}
_BOOKKEEPING = frozenset(("transformer_options", "_inside_attn_wrapper"))  # keywords that do not bear on the result


class FovealAttention:
    """The node. Its capitalised members are ComfyUI's convention."""

    CATEGORY = "model_patches"
    DESCRIPTION = "Runs the model's attention on Foveal. Layers that Foveal cannot take run as before."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "native keeps the model's dtype. int8 and fp8 round both products, and 8bit only where that pays."
        about_tau = "0 is exact. Above 0, self-attention is Sol-Attn's approximation: the higher, the faster. Try 1."
        return {
            "required": {"model": ("MODEL",), "precision": (list(_PRECISIONS), {"tooltip": tooltip})},
            "optional": {
                "tau": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 4.0, "step": 0.05, "tooltip": about_tau})
            },
        }

    def patch(self, model: Any, precision: str = "native", tau: float = 0.0) -> tuple[Any]:
        """Returns a clone of the ModelPatcher, which shares its weights."""
        if precision not in _PRECISIONS:
            raise ValueError(f"precision is {precision!r}; use {' or '.join(map(repr, _PRECISIONS))}")
        if not 0 <= tau < math.inf:
            raise ValueError(f"tau is {tau}; pass 0 for exact attention, or a positive number")
        keywords = {"precision": _PRECISIONS[precision], "sparsity": Sol(tau) if tau else None}
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        earlier = options.get(_SLOT)
        options[_SLOT] = _Override(keywords, earlier.earlier if type(earlier) is _Override else earlier)
        return (model,)


NODE_CLASS_MAPPINGS = {"FovealAttention": FovealAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"FovealAttention": "Foveal Attention"}


class _Override:
    """ComfyUI calls it in place of its attention function, with that function first.

    Args:
        earlier: the override of an earlier node, since a model has one slot for them.
    """

    def __init__(self, keywords: dict[str, Any], earlier: Callable[..., Tensor] | None) -> None:
        self.keywords, self.earlier = keywords, earlier
        self._reasons: set[str] = set()

    def __call__(self, replaced: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        try:
            result = _attend(self.keywords, *args, **kwargs)
        except (TypeError, ValueError) as refusal:
            result = str(refusal)
        if not isinstance(result, str):
            return result
        if not torch.compiler.is_compiling() and result not in self._reasons:
            self._reasons.add(result)
            logging.getLogger(__name__).warning("Some attention layers stay off Foveal: %s", result)
        return replaced(*args, **kwargs) if self.earlier is None else self.earlier(replaced, *args, **kwargs)


def _attend(
    keywords: dict[str, Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Any = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
    **others: Any,
) -> Tensor | str:
    """ComfyUI's attention function. Returns the reason in place of a result, if the call is not for Foveal."""
    if unknown := sorted(others.keys() - _BOOKKEEPING):
        return f"they pass {', '.join(unknown)}"
    if not (mask is None or isinstance(mask, Tensor)):
        return f"their mask is a {type(mask).__name__}"
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return "they are being trained"

    if not skip_reshape:
        channels = q.shape[-1] // heads
        if any(x.shape[-1] % channels for x in (q, k, v)):
            return f"their widths are not multiples of a head of {channels} channels"
        # As in ComfyUI, the tokens are whatever lies between q's batch and the heads.
        q, k, v = (
            x.reshape(q.shape[0], -1, x.shape[-1] // channels if enable_gqa else heads, channels).transpose(1, 2)
            for x in (q, k, v)
        )
    if reason := unsupported_reason(q, v):
        return reason

    # Foveal's scores are float32 in any case, so an `attn_precision` of float32 only rules out 8 bits.
    if attn_precision == torch.float32 or not low_precision_attention:
        keywords = keywords | {"precision": None}
    if mask is not None and mask.ndim == 3:
        mask = mask[:, None]
    out = sdpa_with(keywords, q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)
