"""The masks that the backend gives a model. Each is None or a 4-D tensor, and means what it does for "sdpa".

A causal mask of several queries is never None, since many models' `is_causal` is wrong where "eager" does not read it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from foveal.transformers._causal_mask import Band, CausalMask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    config: Any = options.get("config")
    arguments = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    support = _support(type(config).__module__, type(config).__name__)
    if support == "none":
        raise ValueError(f'{config.model_type} models call no attention backend; use attn_implementation="eager"')
    if support == "eager_masks":
        return masking_utils.eager_mask(*arguments, **options)

    if mask_function is masking_utils.bidirectional_mask_function and attention_mask is not None:
        # All queries see the same keys, so one row serves them all.
        row = masking_utils.sdpa_mask(batch_size, 1, kv_length, 0, kv_offset, mask_function, attention_mask, **options)
        return None if row is None else row.expand(-1, -1, q_length, -1)
    if q_length == 1:  # one row, and small
        return masking_utils.sdpa_mask(*arguments, **options)

    # A static cache's offset is a tensor, which a trace cannot read.
    window = _causal_window(mask_function, config, options)
    if window is None or (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        options["allow_is_causal_skip"] = False
        return masking_utils.sdpa_mask(*arguments, **options)
    keys = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + q_length - kv_offset
    band = Band(keys, window if 0 < window < keys else None, _padding(attention_mask, kv_offset, keys))
    return CausalMask.of(band, (batch_size, 1, q_length, kv_length), options.get("device"))


def _padding(attention_mask: Tensor | None, first_key: int, keys: int) -> Tensor | None:
    padding = masking_utils.prepare_padding_mask(attention_mask, keys, first_key)
    if padding is None:
        return None
    padding = padding[:, None, None, first_key : first_key + keys].bool()
    return padding if is_tracing(padding) or not padding.all() else None


def _causal_window(mask_function: Callable[..., Any], config: Any, options: dict[str, Any]) -> int | None:
    """The window of a plainly causal mask, or 0 if it has none. None for any other mask."""
    # transformers forbids the skip if the function also has packing or an overlay, or if the model reads the mask.
    if not options.get("allow_is_causal_skip", True):
        return None
    if mask_function is masking_utils.causal_mask_function:
        return 0
    local_size: int | None = options.get("local_size")
    slides = local_size == getattr(config, "sliding_window", None)
    return local_size if slides and local_size != getattr(config, "attention_chunk_size", None) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _support(config_module: str, config_name: str) -> str:
    return _look_up_support(config_module, config_name)  # Dynamo would trace through a cache


@functools.cache
def _look_up_support(config_module: str, config_name: str) -> Literal["full", "eager_masks", "none"]:
    """Which masks the models of a config's class can take.

    "none": they never call a backend. "eager_masks": they support none of transformers' own backends, so some of their
    layers may add the mask to scores, or extend it.
    """
    modeling = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    names = vars(modeling) if modeling else {}
    classes = [x for x in names.values() if isinstance(x, type) and x.__module__ == names["__name__"]]
    makes_masks = "create_causal_mask" in names or "create_bidirectional_mask" in names
    if makes_masks and "ALL_ATTENTION_FUNCTIONS" not in names and any("Attention" in x.__name__ for x in classes):
        return "none"
    models = [x for x in classes if issubclass(x, PreTrainedModel)]
    models = [x for x in models if getattr(x.config_class, "__name__", None) == config_name] or models
    takes_others = any(x._supports_sdpa or x._supports_flash_attn or x._supports_flex_attn for x in models)
    return "full" if takes_others or not models else "eager_masks"
