"""`fuse`, and the decoder's forward pass that it installs. Every module and weight of the model stays in its place."""

import dataclasses
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import capture_outputs

from foveal._rope import Rope
from foveal.transformers import _layers
from foveal.transformers._step import Step, mask_options, rows_needed
from foveal.transformers._store import Store

_Model = TypeVar("_Model", bound=torch.nn.Module)

# transformers renamed `past_key_values` to `cache`.
CACHE_KEYWORD = dataclasses.fields(BaseModelOutputWithPast)[1].name


def fuse(model: _Model, *, cache_dtype: torch.dtype | None = None, cuda_graph: bool = False) -> _Model:
    """Makes each layer's q and k norm, RoPE, cache write and attention one call. It changes `model`, and returns it.

    Args:
        model: a Llama, Mistral, Qwen 2 or Qwen 3 model on one device. Any other raises ValueError and stays as it was.
        cache_dtype: torch.float8_e4m3fn halves a 16-bit cache. By default the cache has the model's dtype.
        cuda_graph: replays each step of one token as a CUDA graph.
    """
    if cache_dtype not in (None, torch.float8_e4m3fn):
        raise ValueError(f"cache_dtype is {cache_dtype!r}; use torch.float8_e4m3fn, or None for the model's dtype")
    if obstacle := _layers.obstacle(model, quantizes=cache_dtype is not None):
        raise ValueError(f'cannot fuse {type(model).__name__}: {obstacle}; use attn_implementation="foveal"')
    decoder: Any = model.base_model
    if cuda_graph and decoder.device.type != "cuda":
        raise ValueError(f"cuda_graph is True, but the model is on {decoder.device}; move it to a GPU first")

    fusion = _Fusion(cache_dtype, cuda_graph, Rope.from_config(decoder.config, positions=4096, device=decoder.device))
    decoder.forward = partial(_forward, decoder, fusion=fusion)
    for index, layer in enumerate(decoder.layers):
        layer.self_attn.forward = partial(_layers.attend, layer.self_attn, index)
    if hasattr(model, "generate"):
        model.__dict__["_prepare_cache_for_generation"] = partial(_prepare_cache, model)
    return model


@dataclasses.dataclass
class _Fusion:
    cache_dtype: torch.dtype | None
    cuda_graph: bool
    rope: Rope

    def rope_for(self, config: Any, rows: int, device: torch.device) -> Rope:
        """The table grows with the text, since one for all of a model's positions can take hundreds of megabytes."""
        rope = self.rope
        if rope.table.shape[0] < rows or rope.table.device != device:
            rope = self.rope = _new_rope(config, positions=2 * rows, device=device)
        return rope


_new_rope = torch.compiler.disable(Rope.from_config)


def _prepare_cache(model: Any, generation_config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Takes over the cache before `generate` can see a static one, for which it would build masks and compile."""
    type(model)._prepare_cache_for_generation(model, generation_config, inputs, *args, **kwargs)
    if inputs.get(CACHE_KEYWORD) is not None:
        Store.inside(inputs[CACHE_KEYWORD]).graphs.clear()  # weights may have moved since an earlier call


@capture_outputs  # type: ignore[untyped-decorator]
def _forward(
    decoder: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    *,
    fusion: _Fusion,
    **keywords: Any,
) -> BaseModelOutputWithPast:
    config = decoder.config
    _refuse_requests(config, keywords)
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    hidden = decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    tokens = hidden.shape[1]

    cache = keywords.get("past_key_values", cache)
    if cache is None and (config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache()
    store = None if cache is None else Store.inside(cache)
    keys = tokens + (0 if store is None else store.length)
    options = mask_options(attention_mask, position_ids, hidden, keys, may_be_packed=store is None)
    rows = rows_needed(position_ids, hidden, keys)
    if store is not None:
        store.make_room(decoder, hidden, fusion.cache_dtype)
        rows = max(rows, store.capacity)
    options["rope"] = fusion.rope_for(config, rows, hidden.device)
    options["positions"] = None if position_ids is None else position_ids.int()

    step = Step(options, None if store is None else store.layers)
    if store is not None and fusion.cuda_graph and _can_replay(config, hidden, options, keywords):
        hidden = store.graphs.run(decoder, hidden, step, store.capacity)
    else:
        hidden = step.run(decoder, hidden)
    if store is not None:
        store.advance(tokens)
    return BaseModelOutputWithPast(hidden, cache)


def _refuse_requests(config: Any, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions", config.output_attentions):
        raise ValueError("output_attentions is True, but Foveal never forms the weights; use a model that is not fused")
    if keywords.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError('is_causal is False, but a fused model is causal; use attn_implementation="foveal"')
    if keywords.get("cu_seq_lens_q") is not None:
        raise ValueError("cu_seq_lens_q is given; to a fused model pass packed position_ids and use_cache=False")


def _can_replay(config: Any, hidden: Tensor, options: dict[str, Any], keywords: dict[str, Any]) -> bool:
    return (
        not is_tracing(hidden)
        and hidden.is_cuda
        and hidden.shape[1] == 1
        and options["causal"]
        and not keywords.get("output_hidden_states", config.output_hidden_states)
        and not hidden.requires_grad
        and not torch.is_autocast_enabled("cuda")
    )
