"""Copies of modules that share the weights, and in which some children or functions have stand-ins."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

from foveal.transformers._stock import is_untouched

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def twin(module: Any, /, **attributes: Any) -> Any:
    """A shallow copy, with no hooks and with its class's `forward`. `attributes` hide children and weights."""
    copy = object.__new__(type(module))
    own = vars(copy)
    own.update(vars(module), _compiled_call_impl=None, **{name: OrderedDict() for name in _HOOKS})
    own.update({name: dict(own[name]) for name in ("_modules", "_parameters", "_buffers")}, **attributes)
    own.pop("forward", None)
    return copy


def functions_of(module: Any) -> dict[str, Any]:
    """The global functions that the module's `forward` names. The kernels package turns some into modules."""
    forward = inspect.unwrap(type(module).forward)
    named = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    return {name: x for name, x in named.items() if callable(x) and not isinstance(x, type)}


def forward_with(module: Any, children: dict[str, Any], functions: dict[str, Any]) -> Callable[..., Any]:
    """The module's own `forward`, which finds these stand-ins under the names of children and of global functions."""
    weights = {"_parameters": module._parameters, "_buffers": module._buffers}
    copy = twin(module, **module._modules | children | weights)
    return MethodType(_with_globals(type(module).forward, functions), copy)


class Originals:
    """What a `forward_with` has copied or skips, as it was then.

    torch.compile guards only on what a trace reads, so a trace that runs the copy has to read these too.
    """

    def __init__(self, module: Any, skipped: list[Any], rotary: Any) -> None:
        scope, modules = inspect.unwrap(type(module).forward).__globals__, [module, *skipped]
        self._functions = [(scope, name, x) for name, x in scope.items() if _is_called(x, scope["__name__"])]
        self._types = [(x, type(x), type(x).forward) for x in modules]
        self._children = module, dict(module._modules)
        self._untouched = skipped if rotary is None else [*skipped, rotary]
        # torch 2.11 sets no guard on a module's empty dict of hooks, unless a trace reaches the dict in another way.
        self._hooks = [(hooks := vars(x)[name], len(hooks)) for x in self._untouched for name in _HOOKS]
        self._settings = [
            (x, name, value)
            for x in modules
            for name, value in vars(x).items()
            if isinstance(value, int | float | str | None) and not name.startswith("_")
        ]

    def hold(self) -> bool:
        module, children = self._children
        return (
            all(scope[name] is x for scope, name, x in self._functions)
            and all(type(x) is kind and kind.forward is forward for x, kind, forward in self._types)
            and len(module._modules) == len(children)
            and all(module._modules[name] is x for name, x in children.items())
            and all(len(hooks) == count for hooks, count in self._hooks)
            and all(is_untouched(x) and isinstance(x.forward, MethodType) for x in self._untouched)
            and all(getattr(x, name) == value for x, name, value in self._settings)
        )


def _is_called(value: Any, scope: str) -> bool:
    return isinstance(value, Module) or (isinstance(value, FunctionType) and value.__module__ == scope)


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of a function, and of the decorators around it."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = {name: x for name, x in scope.items() if name != "__name__"} | names  # or Dynamo would import it
    else:
        cells = tuple(CellType(_with_globals(inner, names)) if x == CellType(inner) else x for x in cells or ())
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
