"""`fuse`, `unfuse` and the fused decoder's forward pass. Every module and weight of the model stays in its place."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.utils.import_utils import is_tracing

from foveal.transformers import _cache, _graph, _step, _stock
from foveal.transformers._causal_mask import CausalMask
from foveal.transformers._fusion import Fusion, State
from foveal.transformers._plan import UnfusableError
from foveal.transformers._reading import CACHE_KEYWORD
from foveal.transformers._store import Store

_Model = TypeVar("_Model", bound=torch.nn.Module)


def fuse(model: _Model, *, cache_dtype: torch.dtype | None = None, cuda_graph: bool | None = None) -> _Model:
    """Makes each layer's q and k norm, RoPE, cache write, attention and gate one call. It changes and returns `model`.

    It runs a few tokens through the decoder to see what each layer does. Steps that the kernel lacks stay in the layer.

    Args:
        model: a decoder on one device, or a PEFT or vision-language model around one. A model that cannot be fused
            raises ValueError, with the reason, and stays as it was.
        cache_dtype: torch.float8_e4m3fn halves a 16-bit cache. By default the cache has the model's dtype.
        cuda_graph: replays each step of one token as a CUDA graph. By default it does so on a GPU wherever that gives
            the same results. True also warns of steps that no graph can serve, and False turns graphs off.
    """
    if cache_dtype not in (None, torch.float8_e4m3fn):
        raise ValueError(f"cache_dtype is {cache_dtype!r}; use torch.float8_e4m3fn, or None for the model's dtype")
    if cuda_graph not in (None, True, False):
        raise ValueError(f"cuda_graph is {cuda_graph!r}; use True, False, or None for graphs wherever they can serve")
    fusion = earlier = None
    try:
        *outer, decoder = _models_of(model)
        if cuda_graph and not _graph.has_graphs(decoder.device):
            raise ValueError(f"cuda_graph is True, but the model is on {decoder.device}; move it to a GPU first")
        if _stock.has_own_forward(decoder):
            raise UnfusableError(f"its {type(decoder).__name__} has a forward pass that has been replaced")
        if (earlier := vars(decoder).get("_foveal_fusion")) is not None:
            earlier.unroute()
        fusion = Fusion(decoder, cache_dtype, cuda_graph, [])
        plan = fusion.read()
    except BaseException as error:
        if fusion is not None:
            fusion.unroute()
        if earlier is not None:
            earlier.route()
        if isinstance(error, UnfusableError):
            raise ValueError(f"cannot fuse {type(model).__name__}: {error}") from error.__cause__
        raise

    decoder._foveal_fusion = fusion
    _wrap_forward(decoder, decoder, partial(_dispatch, decoder))
    for layer in plan.layers:
        _replace(layer.module, "forward", partial(_step.forward, layer.module))
    for each in outer:  # the head may run out of memory after the decoder
        own = vars(each).get("forward")
        if not _stock.is_fused(own, each):
            _wrap_forward(each, decoder, own)
        if hasattr(each, "generate"):
            _replace(each, "_prepare_cache_for_generation", partial(_prepare_cache, each, decoder))
    fusion.adopt(plan)
    return model


def unfuse(model: _Model) -> _Model:
    """Undoes `fuse` on the model and on any model inside it. It changes `model`, and returns it.

    A fused method that other code has wrapped since stays in its place, and from now on calls the original.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the model that was fused")
    for module in model.modules():
        attributes = vars(module)
        if (fusion := attributes.pop("_foveal_fusion", None)) is not None:
            fusion.unroute()
        for name in "forward", "_prepare_cache_for_generation":
            if _stock.is_fused(attributes.get(name), module) and (replaced := attributes.pop(name).replaced):
                attributes[name] = replaced
    return model


def _models_of(model: Any) -> list[Any]:
    """The transformers models around the token embeddings, from the outside in. The last is the decoder."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    models = [x for x in modules if isinstance(x, PreTrainedModel)]
    if not models:
        raise UnfusableError("it is not a transformers model, and has none inside")
    if models[0].config.is_encoder_decoder:
        raise UnfusableError("it has an encoder and a decoder")
    try:
        embeddings = models[0].get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    if not (models := [x for x in models if any(module is embeddings for module in x.modules())]):
        raise UnfusableError("it has no token embeddings")
    return models


def _replace(module: Any, name: str, method: Any) -> None:
    """Keeps what the module itself had under that name, such as accelerate's `forward`, for `unfuse`."""
    old: Any = vars(module).get(name)
    method.replaced = old.replaced if _stock.is_fused(old, module) else old
    vars(module)[name] = method


def _wrap_forward(module: Any, decoder: Any, inner: Callable[..., Any] | None) -> None:
    forward: Any = partial(_undoing_failure, module, decoder, inner)
    forward.__signature__ = inspect.signature(module.forward)  # `generate` reads it
    _replace(module, "forward", forward)


def _prepare_cache(
    model: Any,
    decoder: Any,
    config: Any,
    inputs: dict[str, Any],
    mode: Any,
    batch: int,
    max_cache_length: int,
    **keywords: Any,
) -> None:
    """Takes over the cache before `generate` can see a static one, for which it would build masks and compile."""
    type(model)._prepare_cache_for_generation(model, config, inputs, mode, batch, max_cache_length, **keywords)
    if inputs.get(CACHE_KEYWORD) is not None and hasattr(decoder, "_foveal_fusion"):
        _cache.take_over(inputs[CACHE_KEYWORD], decoder.config).expected_length = max_cache_length


def _undoing_failure(
    module: Any, decoder: Any, forward: Callable[..., Any] | None, /, *args: Any, **keywords: Any
) -> Any:
    """Calls `forward`, or else that of the module's class, and restores the cache if the call raises."""
    if forward is None:
        forward = partial(type(module).forward, module)
    if (fusion := decoder.__dict__.get("_foveal_fusion")) is None:
        return forward(*args, **keywords)
    if reason := fusion.route():
        raise ValueError(f"cannot run this fused model: {reason}; undo that, or unfuse the model")
    cache: Any = next((x for x in (*args, *keywords.values()) if isinstance(x, Cache)), None)
    if cache is None:
        return forward(*args, **keywords)
    if is_tracing():
        _cache.take_over(cache, decoder.config)
        return forward(*args, **keywords)

    before = vars(cache).copy()
    store = _cache.take_over(cache, decoder.config)  # a vision-language model sizes its masks by the cache
    length, capacity, sizes, passes = store.length, store.capacity, store.sizes(), store.passes
    try:
        return forward(*args, **keywords)
    except BaseException:
        store.rewind(length, capacity, sizes)
        if store.passes != passes and _cache.has_other_states(cache):
            if length == 0:
                cache.reset()
            store.is_spoilt = length > 0
        vars(cache).update(before)
        raise


def _dispatch(decoder: Any, /, *args: Any, **keywords: Any) -> Any:
    if (fusion := decoder.__dict__.get("_foveal_fusion")) is None:
        return type(decoder).forward(decoder, *args, **keywords)
    state = (fusion.refusal() or fusion.state) if torch.compiler.is_compiling() else fusion.current()
    if isinstance(state, str):
        raise ValueError(f"cannot run this fused model: {state}")
    if len(args) > len(state.parameters) or any(name in keywords for name in state.parameters[: len(args)]):
        raise TypeError(f"{type(decoder).__name__} got too many arguments, or one of them twice")
    return _forward(decoder, fusion, state, dict(zip(state.parameters, args, strict=False)) | keywords)


def _forward(decoder: Any, fusion: Fusion, state: State, inputs: dict[str, Any]) -> Any:
    config, plan = decoder.config, state.plan
    _refuse_requests(config, inputs)
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    if (ids is None) == (embeddings is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    batch, tokens = (embeddings if ids is None else ids).shape[:2]  # type: ignore[union-attr]

    caches = [inputs.pop(name, None) for name in ("past_key_values", "cache")]
    cache = caches[1] if caches[0] is None else caches[0]
    use_cache = inputs.get("use_cache")
    if cache is None and (getattr(config, "use_cache", False) if use_cache is None else use_cache):
        cache = DynamicCache(config=config)
    store = None if cache is None else _cache.take_over(cache, config)
    inputs.update({CACHE_KEYWORD: cache, "use_cache": cache is not None})
    length = 0 if store is None else store.length
    _check_positions(positions := inputs.get("position_ids"), batch, tokens)
    inputs["attention_mask"] = _mask_of(inputs.get("attention_mask"), batch, tokens, store, plan.device)

    kind = plan.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else plan.dtype
    defers = positions is None or positions.ndim <= plan.position_axes

    def run(given: dict[str, Any], is_static: bool) -> Any:
        step = _step.Step(plan, store, length, tokens, dtype, is_static, defers)
        return step.run(partial(type(decoder).forward, decoder), given)

    if store is None:
        return run(inputs, is_static=False)
    is_traced = is_tracing()
    if is_traced and plan.host_reason and not torch.compiler.is_compiling():
        raise ValueError(f"a step of this fused model cannot be captured, since {plan.host_reason}")
    store.reserve(plan, batch, tokens, fusion.cache_dtype or dtype)
    out, is_asked = None, bool(fusion.cuda_graph)
    if state.replays and tokens == 1 and not is_traced and length > 0 and _can_replay(decoder, plan.device, is_asked):
        out = _graph.replay(store, state.whole, partial(run, is_static=True), inputs, is_asked)
    if out is None:
        out = run(inputs, is_static=is_traced and not plan.host_reason and length > 0)
    store.advance(tokens)
    return out


def _can_replay(decoder: Any, device: torch.device, is_asked: bool) -> bool:
    if torch.is_grad_enabled():
        weights = (decoder.get_input_embeddings() if is_asked else decoder).parameters()
        if any(x.requires_grad for x in weights):
            return False
    if not is_asked and _graph.is_observed():
        return False
    return _graph.has_graphs(device) and not torch.is_autocast_enabled(device.type)


def _refuse_requests(config: Any, inputs: dict[str, Any]) -> None:
    if inputs.get("output_attentions") or (inputs.get("output_attentions") is None and config.output_attentions):
        raise ValueError("output_attentions is True, but Foveal never forms the weights; use a model that is not fused")
    if inputs.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError('is_causal is False, but a fused model is causal; use attn_implementation="foveal"')
    if inputs.get("cu_seq_lens_q") is not None:
        raise ValueError("cu_seq_lens_q is given; to a fused model pass packed position_ids and use_cache=False")
    if inputs.get("return_shared_kv_states") or inputs.get("shared_kv_states"):
        raise ValueError("a fused model has no shared keys and values to take or return; use a model that is not fused")


def _check_positions(positions: Tensor | None, batch: int, tokens: int) -> None:
    if positions is not None and positions.shape[-2:] != (batch, tokens) and positions.shape[-2:] != (1, tokens):
        raise ValueError(f"position_ids has shape {list(positions.shape)}; it must be [{batch} or 1, {tokens}]")


def _mask_of(mask: Any, batch: int, tokens: int, store: Store | None, device: torch.device) -> Any:
    """The decoder's mask, with a column for each token. With a cache, no padding is the same as no mask."""
    if mask is None or isinstance(mask, dict | CausalMask):  # a vision-language model has made these
        return mask
    keys = tokens + (0 if store is None else store.length)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; pass a tensor with 2 or 4 axes")
    if mask.ndim not in (2, 4) or mask.shape[0] not in (1, batch) or mask.shape[-1] < keys:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; it must cover the cached tokens and the new ones, "
            f"as [{batch}, {keys}] or with 4 axes"
        )
    mask = mask[..., :keys].to(device)
    if mask.ndim == 4:
        return mask
    return None if store is not None and not is_tracing(mask) and mask.all() else mask.expand(batch, -1)
