"""A transformers decoder as a function of tokens and caches, which is what an engine can hold."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from foveal._api._sdpa import refuse_dropout
from foveal._runtime._arguments import check_positive
from foveal.tensorrt._op import cached_attention


class Decoder(torch.nn.Module):
    rope: Tensor
    cache_scales: Tensor | None

    def __init__(self, model: Any, capacity: int, cache_scales: Tensor | None) -> None:
        super().__init__()
        decoder = model.base_model
        self.embed_tokens, self.norm, self.lm_head = decoder.embed_tokens, decoder.norm, model.lm_head
        self.layers = decoder.layers[: decoder.config.num_hidden_layers]
        self._kv_heads = decoder.config.num_key_value_heads
        self._head_dim = decoder.layers[0].self_attn.head_dim
        self.register_buffer("rope", _rope_of(decoder, capacity))
        self.register_buffer("cache_scales", _checked(cache_scales, len(self.layers), self._kv_heads, decoder.device))
        self._source = (model,)  # in a tuple, so that its weights are not registered twice
        self._frequencies = _frequencies_of(decoder)

    def new_caches(self, batch: int, *, page_size: int | None = None) -> list[Tensor]:
        """An empty cache for each layer. With a `page_size`, it has the pages that `batch` full sequences need."""
        capacity = len(self.rope)
        slots = capacity if page_size is None else page_size
        check_positive("batch", batch)
        check_positive("page_size", slots)
        shape = batch * math.ceil(capacity / slots), 2, self._kv_heads, slots, self._head_dim
        dtype = None if self.cache_scales is None else torch.float8_e4m3fn
        return [self.norm.weight.new_zeros(shape, dtype=dtype) for _ in self.layers]

    def forward(
        self, input_ids: Tensor, lengths: Tensor, caches: Sequence[Tensor], page_table: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns each token's logits, and the caches with `input_ids` written after the first `lengths` tokens.

        The given caches are donated: they may be updated in place, so go on with the returned ones.
        """
        if input_ids.ndim != 2 or lengths.shape != input_ids.shape[:1]:
            raise ValueError(
                f"input_ids and lengths have shapes {list(input_ids.shape)} and {list(lengths.shape)}; "
                "they must be [B, S] and [B]"
            )
        if len(caches) != len(self.layers):
            raise ValueError(f"caches has {len(caches)} tensors; pass one for each of the {len(self.layers)} layers")
        self._refuse_changes()

        hidden, updated = self.embed_tokens(input_ids), []
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            q, k, v = _project(layer.self_attn, layer.input_layernorm(hidden))
            k_scale, v_scale = (None, None) if self.cache_scales is None else self.cache_scales[index]
            out, cache = cached_attention(
                q,
                k,
                v,
                cache,
                lengths,
                rope=self.rope,
                page_table=page_table,
                k_scale=k_scale,
                v_scale=v_scale,
                donate=True,
            )
            hidden = hidden + layer.self_attn.o_proj(out.flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            updated.append(cache)
        return self.lm_head(self.norm(hidden)), updated

    def _refuse_changes(self) -> None:
        """The model may have changed since `rewrite`, in what this module bypasses or has copied."""
        (model,) = self._source
        if obstacle := _obstacle(model, len(self.rope)):
            raise ValueError(f"cannot run this rewritten model: {obstacle}")
        decoder = model.base_model
        ours = [self.embed_tokens, self.norm, self.lm_head, *self.layers]
        theirs = [
            decoder.embed_tokens,
            decoder.norm,
            model.lm_head,
            *decoder.layers[: decoder.config.num_hidden_layers],
        ]
        if ours != theirs or _frequencies_of(decoder) != self._frequencies:
            raise ValueError("the model's modules or its RoPE have changed since rewrite; call rewrite again")


@torch.no_grad()
def _rope_of(decoder: Any, capacity: int) -> Tensor:
    """float32 [capacity, D / 2, 2]. `rotary_emb` gives each angle twice, once for each channel of its pair."""
    positions = torch.arange(capacity, device=decoder.device)[None]
    cos_and_sin = decoder.rotary_emb(positions.float(), positions)  # of the first, only the dtype and device count
    return torch.stack([x[0].chunk(2, -1)[0] for x in cos_and_sin], -1)


def _frequencies_of(decoder: Any) -> tuple[float, ...]:
    return decoder.rotary_emb.attention_scaling, *_values_of(decoder.rotary_emb.inv_freq)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _values_of(tensor: Tensor) -> tuple[float, ...]:
    with _disable_current_modes():  # or an export would record the read
        return tuple(tensor.tolist())


def _checked(scales: Tensor | None, layers: int, kv_heads: int, device: torch.device) -> Tensor | None:
    if scales is None:
        return None
    if scales.shape not in ((layers, 2), (layers, 2, kv_heads)):
        raise ValueError(
            f"cache_scales has shape {list(scales.shape)}; it must be [{layers}, 2] or [{layers}, 2, {kv_heads}]"
        )
    scales = scales.detach().to(device, torch.float32, copy=True).reshape(layers, 2, -1)
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError("cache_scales must be positive and finite")
    return scales


def _project(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    refuse_dropout("attention_dropout", module.attention_dropout if module.training else 0.0)
    q, k, v = (
        project(hidden).unflatten(2, (-1, module.head_dim)) for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    return q, k, v


def rewrite(model: torch.nn.Module, *, capacity: int, cache_scales: Tensor | None = None) -> Decoder:
    """Returns a module for `torch.export` that calls `cached_attention`. It shares the weights, and leaves `model` be.

    Args:
        model: a Llama, Mistral, Qwen 2 or Qwen 3 causal language model, already in its final dtype.
        capacity: the most tokens that a sequence will have.
        cache_scales: makes the caches FP8. [layers, 2] or [layers, 2, Hkv]: the scales of keys and of values.
    """
    check_positive("capacity", capacity)
    if obstacle := _obstacle(model, capacity):
        raise ValueError(f"cannot rewrite {type(model).__name__}: {obstacle}")
    return Decoder(model, capacity, cache_scales)


def _obstacle(model: Any, capacity: int) -> str | None:
    from foveal.tensorrt import _layers
    from foveal.transformers._stock import has_hooks

    if obstacle := _layers.unsupported_reason(model):
        return obstacle
    if not hasattr(model, "lm_head"):
        return "it has no lm_head; load it with AutoModelForCausalLM"
    if getattr(model.config, "is_causal", None) is False:
        return "its config has is_causal=False, but the op is causal"
    decoder = model.base_model
    layers = _layers.layers_of(decoder)
    if obstacle := _layers.unsupported_code(decoder, model):
        return obstacle
    for module in model, decoder, decoder.rotary_emb, *layers, *(layer.self_attn for layer in layers):
        if has_hooks(module):
            return f"its {type(module).__name__} has a hook, which would not run"
    if any(layer.self_attn.scaling != layer.self_attn.head_dim**-0.5 for layer in layers):
        return "its attention has a scaling of its own, and the op has 1 / sqrt(head_dim)"
    window = min(each or capacity for each in _layers.windows_of(decoder))
    if window < capacity:
        return f"it has a window of {window} keys, and the op has none; use a capacity of at most {window}"
    return None
