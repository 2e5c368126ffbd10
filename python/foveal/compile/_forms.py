"""torch's attention ops, in Foveal's terms.

Nothing here looks inside a tensor, so the arguments may be tensors, the nodes of a graph or a converter's own values.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from foveal._api._sdpa import refuse_dropout
from foveal.compile._nodes import bind


@dataclass(frozen=True)
class Form:
    """An op's conventions. Its results are the output, alone or followed by the LSE and what only training needs."""

    alignment: Literal["top_left", "bottom_right"]
    mask_name: str | None
    empty_row_lse: float = -math.inf
    """The LSE of a row that sees no key."""
    lse_multiple: int = 1
    """The LSE's rows are padded with +inf to a multiple of this."""


@dataclass(frozen=True)
class Call:
    """Tensors are [..., H, S, D], and k and v may have fewer heads. The rest are keywords of `foveal.attention`."""

    q: Any
    k: Any
    v: Any
    mask: Any
    causal: Literal[False, "top_left", "bottom_right"]
    scale: float | None
    has_lse: bool
    """Whether the op's second result holds the LSE."""


_aten = torch.ops.aten
FORMS: dict[Any, Form] = {
    _aten.scaled_dot_product_attention.default: Form("top_left", "attn_mask"),
    _aten._scaled_dot_product_flash_attention.default: Form("bottom_right", None, math.inf),
    _aten._scaled_dot_product_efficient_attention.default: Form("top_left", "attn_bias", 0.0, lse_multiple=32),
    _aten._scaled_dot_product_cudnn_attention.default: Form("top_left", "attn_bias"),
    _aten._scaled_dot_product_flash_attention_for_cpu.default: Form("top_left", "attn_mask", 0.0),
}


def translate(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Raises ValueError for dropout. A mask and `is_causal` both apply."""
    form, given = FORMS[op], bind(op, args, kwargs)
    refuse_dropout("dropout_p", given["dropout_p"])
    return Call(
        given["query"],
        given["key"],
        given["value"],
        mask=given[form.mask_name] if form.mask_name else None,
        causal=form.alignment if given["is_causal"] else False,
        scale=given["scale"],
        has_lse=given.get("compute_log_sumexp", len(op._schema.returns) > 1),
    )
