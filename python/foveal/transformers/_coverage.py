"""Tells users which layers never call the backend. transformers accepts any registered name, with no hook to refuse."""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from foveal.transformers._selection import pass_token_counts_on

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


@functools.cache
def keywords_of(layer: type) -> frozenset[str] | None:
    """The string constants in a class's code, among them each keyword that it passes. None if it calls no backend."""
    own = [x for x in layer.__mro__ if not x.__module__.startswith(("torch.", PreTrainedModel.__module__))]
    functions = _reachable([value for x in own for value in vars(x).values()])
    codes = [code for function in functions for code in _nested(function.__code__)]
    registries = {_REGISTRY} | {
        name
        for function in functions
        for name in function.__code__.co_names
        if isinstance(function.__globals__.get(name), AttentionInterface)
    }
    if not any(registries.intersection(code.co_names) for code in codes):
        return None
    constants = [x for code in codes for each in code.co_consts for x in (each if isinstance(each, tuple) else [each])]
    eager = [name for x in functions if x.__name__.startswith("eager_") for name in inspect.signature(x).parameters]
    return frozenset(word for word in constants + eager if isinstance(word, str))


def _reachable(pending: list[Any]) -> set[FunctionType]:
    """The functions among `pending`, and those of the same files that they name."""
    found: set[FunctionType] = set()
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in found:
            if hasattr(function, "__wrapped__"):
                pending.append(function.__wrapped__)
                continue
            found.add(function)
            named = map(function.__globals__.get, function.__code__.co_names)
            pending += [x for x in named if isinstance(x, FunctionType) and x.__module__ == function.__module__]
    return found


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for x in code.co_consts if isinstance(x, CodeType) for inner in _nested(x))]


def _attention_layers(module: Module, config: Any) -> Iterator[tuple[type, Any]]:
    """The class and the config of each innermost attention layer. One that calls no backend is known by its name."""
    if isinstance(vars(module).get("config"), PreTrainedConfig):
        config = module.config
    inner = [layer for child in module.children() for layer in _attention_layers(child, config)]
    layer: type = type(module)
    if keywords_of(layer) is not None or (not inner and layer.__name__.endswith(("Attention", "Attn"))):
        yield layer, config
    yield from inner


def _configs(model: Module) -> list[Any]:
    return [x for module in model.modules() if isinstance(x := vars(module).get("config"), PreTrainedConfig)]


def _review(model: Any, is_asked_of_all: bool) -> None:
    """Refuses a model that would never call Foveal, and names the layers of another that will not."""
    served, others = set(), []
    for layer, config in _attention_layers(model, model.config):
        if config._attn_implementation == "foveal" and keywords_of(layer) is not None:
            served.add(id(config))
        elif config._attn_implementation == "foveal" or is_asked_of_all:  # transformers skips some submodels
            others.append((layer, config))
    if not served:
        raise ValueError(
            f"{model.config.model_type} models call no attention backend, so {type(model).__name__} cannot run on "
            'Foveal; use attn_implementation="eager"'
        )
    for module in model.modules():
        kind: type = type(module)
        if hasattr(module, "indexer") and "block_indices" in (keywords_of(kind) or ()):
            pass_token_counts_on(module)
    for _, config in others:
        if config._attn_implementation == "foveal" and id(config) not in served:
            config._attn_implementation_internal = "eager"  # its layers expect eager's masks
    if others:
        names = ", ".join(sorted({layer.__name__ for layer, _ in others}))
        warnings.warn(f"these layers of {type(model).__name__} do not run on Foveal: {names}", stacklevel=4)


def _is_submodel(model: Any) -> bool:
    """Whether another model's constructor is building this one, and so will review it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__")
    return any(isinstance(x := frame.f_locals.get("self"), PreTrainedModel) and x is not model for frame in frames)


def _names_foveal(request: Any) -> bool:
    return any(map(_names_foveal, request.values())) if isinstance(request, dict) else request == "foveal"


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    @functools.wraps(original)
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(model, functools.partial(original, model), *args, **kwargs)

    setattr(PreTrainedModel, original.__name__, method)


def _choose(model: Any, choose: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """GPT-Neo and others look their layers' class up by the backend's name. They are built eager, and then reviewed."""
    if (name := choose(*args, **kwargs)) == "foveal":
        for base in type(model).__mro__:
            for title, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
                if title.endswith("ATTENTION_CLASSES") and "eager" in table:
                    table.setdefault(name, table["eager"])
    return name


def _finish(model: Any, finish: Callable[[], None]) -> None:
    if any(config._attn_implementation == "foveal" for config in _configs(model)) and not _is_submodel(model):
        _review(model, is_asked_of_all=False)
    finish()


def _switch(model: Any, switch: Callable[..., None], attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    before = [(config, config._attn_implementation) for config in _configs(model)]
    switch(attn_implementation, *args, **kwargs)
    for config, name in before:  # transformers 5.17 skips the copies of the model's config that T5's stacks have
        if type(config) is type(model.config) and "foveal" in (name, attn_implementation):
            config._attn_implementation_internal = model.config._attn_implementation
    if _names_foveal(attn_implementation):
        try:
            _review(model, is_asked_of_all=attn_implementation == "foveal")
        except ValueError:
            for config, name in before:
                config._attn_implementation_internal = name
            raise


_wrap(PreTrainedModel.get_correct_attn_implementation, _choose)
_wrap(PreTrainedModel.post_init, _finish)
_wrap(PreTrainedModel.set_attn_implementation, _switch)
