"""A transformers decoder as a function of tokens and caches, which is what an engine can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from foveal._api._sdpa import refuse_dropout
from foveal._runtime._arguments import check_positive
from foveal.tensorrt._op import xqa_attn


class Decoder(torch.nn.Module):
    rope: Tensor

    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        decoder = model.base_model
        self.embed_tokens, self.norm, self.lm_head = decoder.embed_tokens, decoder.norm, model.lm_head
        self.layers = decoder.layers[: decoder.config.num_hidden_layers]
        self._heads = decoder.config.num_attention_heads, decoder.config.num_key_value_heads
        self._head_dim = decoder.layers[0].self_attn.head_dim
        self.register_buffer("rope", _rope_of(decoder, capacity))
        self._source = (model,)  # in a tuple, so that its weights are not registered twice
        self._frequencies = _frequencies_of(decoder)

    def new_caches(self, batch: int) -> list[Tensor]:
        """An empty cache for each layer."""
        check_positive("batch", batch)
        shape = batch, 2, self._heads[1], self.rope.shape[1], self._head_dim
        return [self.norm.weight.new_zeros(shape) for _ in self.layers]

    def forward(self, input_ids: Tensor, lengths: Tensor, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns each token's logits, and new caches with `input_ids` written after the first `lengths` tokens."""
        if input_ids.ndim != 2 or lengths.shape != input_ids.shape[:1]:
            raise ValueError(
                f"input_ids and lengths have shapes {list(input_ids.shape)} and {list(lengths.shape)}; "
                "they must be [B, S] and [B]"
            )
        if len(caches) != len(self.layers):
            raise ValueError(f"caches has {len(caches)} tensors; pass one for each of the {len(self.layers)} layers")
        self._refuse_changes()
        # The op counts stored tokens only if S is 1. Tensors make that choice, so one exported program serves every S.
        tokens = torch.ones_like(input_ids, dtype=lengths.dtype).sum(1, dtype=lengths.dtype)
        ctx_len = torch.where(tokens == 1, lengths + 1, tokens)

        hidden, updated = self.embed_tokens(input_ids), []
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = _project(layer.self_attn, layer.input_layernorm(hidden))
            out, cache = xqa_attn(qkv, cache, ctx_len, self.rope, lengths, *self._heads, self._head_dim)
            hidden = hidden + layer.self_attn.o_proj(out.flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            updated.append(cache)
        return self.lm_head(self.norm(hidden)), updated

    def _refuse_changes(self) -> None:
        """The model may have changed since `rewrite`, in what this module bypasses or has copied."""
        (model,) = self._source
        if obstacle := _obstacle(model, self.rope.shape[1]):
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
    from foveal.transformers._step import rope_table

    positions = torch.arange(capacity, device=decoder.device)[None]
    return rope_table(decoder, positions, positions).mT.flatten(2)


def _frequencies_of(decoder: Any) -> tuple[float, ...]:
    return decoder.rotary_emb.attention_scaling, *_values_of(decoder.rotary_emb.inv_freq)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _values_of(tensor: Tensor) -> tuple[float, ...]:
    with _disable_current_modes():  # or an export would record the read
        return tuple(tensor.tolist())


def _project(module: Any, hidden: Tensor) -> Tensor:
    refuse_dropout("attention_dropout", module.attention_dropout if module.training else 0.0)
    q, k, v = (project(hidden) for project in (module.q_proj, module.k_proj, module.v_proj))
    if hasattr(module, "q_norm"):
        q = module.q_norm(q.unflatten(2, (-1, module.head_dim))).flatten(2)
        k = module.k_norm(k.unflatten(2, (-1, module.head_dim))).flatten(2)
    return torch.cat([q, k, v], 2)


def rewrite(model: torch.nn.Module, *, capacity: int) -> Decoder:
    """Returns a module for `torch.export` whose attention is `xqa_attn`. It shares the weights, and leaves `model` be.

    Args:
        model: a Llama, Mistral, Qwen 2 or Qwen 3 causal language model, already in its final dtype.
        capacity: the most tokens that a sequence will have.
    """
    check_positive("capacity", capacity)
    if obstacle := _obstacle(model, capacity):
        raise ValueError(f"cannot rewrite {type(model).__name__}: {obstacle}")
    return Decoder(model, capacity)


def _obstacle(model: Any, capacity: int) -> str | None:
    from foveal.transformers import _layers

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
        if _layers.has_hooks(module):
            return f"its {type(module).__name__} has a hook, which would not run"
    if any(layer.self_attn.scaling != layer.self_attn.head_dim**-0.5 for layer in layers):
        return "its attention has a scaling of its own, and the op has 1 / sqrt(head_dim)"
    window = min(each or capacity for each in _layers.windows_of(decoder))
    if window < capacity:
        return f"it has a window of {window} keys, and the op has none; use a capacity of at most {window}"
    return None
