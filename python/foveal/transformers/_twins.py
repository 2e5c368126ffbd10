"""Copies of modules that share the weights, and in which some children or functions have stand-ins."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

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
    return MethodType(_with_globals(type(module).forward, functions), twin(module, **(module._modules | children)))


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of a function, and of the decorators around it."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = scope | names
    else:
        cells = tuple(CellType(_with_globals(inner, names)) if x == CellType(inner) else x for x in cells or ())
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
