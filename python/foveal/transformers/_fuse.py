"""`fuse`, `unfuse` and the fused decoder's forward pass. Every module and weight of the model stays in its place."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import capture_outputs

from foveal.transformers import _graph, _layers, _scales
from foveal.transformers._cache import FusedLayer
from foveal.transformers._snapshot import Snapshot
from foveal.transformers._step import Step, attend, mask_of

_Model = TypeVar("_Model", bound=torch.nn.Module)

# transformers 5.17 calls it `past_key_values`, and 5.27 `cache`.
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
    decoder: Any = getattr(model, "base_model", None)
    if reason := _layers.unsupported_reason(model) or (cache_dtype and _scales.unsupported_reason(decoder)):
        raise ValueError(f'cannot fuse {type(model).__name__}: {reason}; use attn_implementation="foveal"')
    if cuda_graph and decoder.device.type != "cuda":
        raise ValueError(f"cuda_graph is True, but the model is on {decoder.device}; move it to a GPU first")

    decoder._foveal_fusion = _Fusion(cache_dtype, cuda_graph)
    _replace(decoder, "forward", partial(_undoing_failure, decoder, partial(_dispatch, decoder)))
    for layer in decoder.layers:
        _replace(layer.self_attn, "forward", partial(attend, layer.self_attn))
    if not _layers.is_fused(vars(model).get("forward"), model):  # the head may run out of memory after the decoder
        forward: Any = partial(_undoing_failure, model, vars(model).get("forward"))
        forward.__signature__ = inspect.signature(model.forward)  # `generate` reads it
        _replace(model, "forward", forward)
    if hasattr(model, "generate"):
        _replace(model, "_prepare_cache_for_generation", partial(_prepare_cache, model))
    return model


def unfuse(model: _Model) -> _Model:
    """Undoes `fuse` on the model and on any model inside it. It changes `model`, and returns it.

    A fused method that other code has wrapped since stays in its place, and from now on calls the original.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the model that was fused")
    for module in model.modules():
        attributes = vars(module)
        attributes.pop("_foveal_fusion", None)
        for name in "forward", "_prepare_cache_for_generation":
            if _layers.is_fused(attributes.get(name), module) and (replaced := attributes.pop(name).replaced):
                attributes[name] = replaced
    return model


def _replace(module: Any, name: str, method: Any) -> None:
    """Keeps what the module itself had under that name, such as accelerate's `forward`, for `unfuse`."""
    old: Any = vars(module).get(name)
    method.replaced = old.replaced if _layers.is_fused(old, module) else old
    vars(module)[name] = method


class _Fusion:
    """The options of `fuse`, and the last state of the decoder that passed its checks."""

    def __init__(self, cache_dtype: torch.dtype | None, cuda_graph: bool) -> None:
        self.cache_dtype, self.cuda_graph = cache_dtype, cuda_graph
        self._checked: Snapshot | None = None
        self._uses_graphs = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fusion, (self.cache_dtype, self.cuda_graph)  # a copy of a model has other modules

    def check(self, decoder: Any) -> Snapshot | None:
        """Refuses a decoder that has changed in what fusing bypasses. Returns its snapshot if graphs may replay it."""
        if torch.compiler.is_compiling():
            self._refuse_changes(decoder)
            return None
        if (snapshot := self._checked) is None or not snapshot.holds():
            self._checked = None  # it keeps replaced weights alive
            self._refuse_changes(decoder)
            snapshot = Snapshot(decoder)
            if reason := self.cuda_graph and _graph.unsupported_reason(snapshot):
                warnings.warn(f"the fused model runs without CUDA graphs while {reason}", stacklevel=2)
            self._uses_graphs, self._checked = self.cuda_graph and not reason, snapshot
        return snapshot if self._uses_graphs else None

    def _refuse_changes(self, decoder: Any) -> None:
        if reason := _layers.unsupported_layers(decoder) or (self.cache_dtype and _scales.unsupported_reason(decoder)):
            raise ValueError(f"cannot run this fused model: {reason}; undo that, or use a model that is not fused")
        for layer in _layers.layers_of(decoder):
            own = layer.self_attn.__dict__
            if not any(_layers.is_fused(own.get(name), layer.self_attn) for name in ("forward", "_old_forward")):
                raise ValueError("this fused model has an attention module that is not fused; call fuse again")


def _prepare_cache(
    model: Any, config: Any, inputs: dict[str, Any], mode: Any, batch: int, max_cache_length: int, **keywords: Any
) -> None:
    """Takes over the cache before `generate` can see a static one, for which it would build masks and compile."""
    type(model)._prepare_cache_for_generation(model, config, inputs, mode, batch, max_cache_length, **keywords)
    if inputs.get(CACHE_KEYWORD) is not None and hasattr(model.base_model, "_foveal_fusion"):
        FusedLayer.of(inputs[CACHE_KEYWORD]).expected_length = max_cache_length


def _undoing_failure(module: Any, forward: Callable[..., Any] | None, /, *args: Any, **keywords: Any) -> Any:
    """Calls `forward`, or else that of the module's class, and restores the cache if the call raises."""
    if forward is None:
        forward = partial(type(module).forward, module)
    cache: Any = next((x for x in (*args, *keywords.values()) if isinstance(x, Cache)), None)
    if cache is None or is_tracing():
        return forward(*args, **keywords)
    before = vars(cache).copy()
    states = [(x, x.length, x.capacity) for x in cache.layers if isinstance(x, FusedLayer)]
    try:
        return forward(*args, **keywords)
    except BaseException:
        vars(cache).update(before)
        for fused, length, capacity in states:
            fused.rewind(length, capacity)
        raise


def _dispatch(decoder: Any, /, *args: Any, **keywords: Any) -> Any:
    forward = _forward if hasattr(decoder, "_foveal_fusion") else type(decoder).forward
    return forward(decoder, *args, **keywords)


@capture_outputs  # type: ignore[untyped-decorator]
def _forward(
    decoder: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **keywords: Any,
) -> BaseModelOutputWithPast:
    config, fusion = decoder.config, decoder._foveal_fusion
    _refuse_requests(config, keywords)
    snapshot = fusion.check(decoder)
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    hidden = decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    tokens = hidden.shape[1]

    cache = keywords.get("past_key_values", cache)
    if cache is None and (config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache()
    fused = None if cache is None else FusedLayer.of(cache)
    keys = tokens + (0 if fused is None else fused.length)
    causal, mask = mask_of(attention_mask, position_ids, hidden, keys, may_be_packed=fused is None)
    if fused is not None:
        fused.reserve(decoder, hidden, fusion.cache_dtype)

    step = Step(causal, mask, position_ids, None if fused is None else fused.layers)
    if fused is not None and snapshot is not None and _can_replay(config, hidden, step, keywords):
        hidden = _graph.run(fused.graphs, decoder, snapshot, hidden, step, fused.capacity)
    else:
        hidden = step.run(decoder, hidden)
    if fused is not None:
        fused.advance(tokens)
    return BaseModelOutputWithPast(hidden, cache)


def _refuse_requests(config: Any, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions", config.output_attentions):
        raise ValueError("output_attentions is True, but Foveal never forms the weights; use a model that is not fused")
    if keywords.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError('is_causal is False, but a fused model is causal; use attn_implementation="foveal"')
    if keywords.get("cu_seq_lens_q") is not None:
        raise ValueError("cu_seq_lens_q is given; to a fused model pass packed position_ids and use_cache=False")


def _can_replay(config: Any, hidden: Tensor, step: Step, keywords: dict[str, Any]) -> bool:
    return (
        not is_tracing(hidden)
        and hidden.is_cuda
        and hidden.shape[1] == 1
        and step.causal
        and not keywords.get("output_hidden_states", config.output_hidden_states)
        and not hidden.requires_grad
        and not torch.is_autocast_enabled("cuda")
    )
