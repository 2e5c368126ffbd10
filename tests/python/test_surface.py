"""The public surface is frozen, and surface.txt records it.

It may gain a name, a flag or an optional argument, and lose or change none. To record a gain, run this file:

    PYTHONPATH=python:benchmarks python tests/python/test_surface.py
"""

import argparse
import dataclasses
import difflib
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import foveal
from foveal.__main__ import COMMANDS
from foveal._api._flatten import flatten
from foveal._runtime import _ops, _results, _torch

RECORD = Path(__file__).with_name("surface.txt")
OP_NAMESPACES = ("foveal::",)


def is_public(name):
    return not name.startswith("_")


def describe(name, value):
    """A signature, with no types. A long one has a line for each argument, so that a change shows alone."""
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        yield name
        return
    parameters = inspect.signature(value).parameters
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()]))
    yield name + text if len(name + text) <= 120 else name + re.sub(r"^\(|, (?=[*a-z])", r"\g<0>\n    ", text)
    for kind in value.__mro__[:-1] if inspect.isclass(value) else ():
        if kind.__module__.startswith("foveal"):
            for member in sorted(filter(is_public, vars(kind).keys() - parameters.keys())):
                yield from describe(f"{name}.{member}", getattr(value, member))


def modules(name="foveal"):
    module = importlib.import_module(name)
    defined = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == name]
    yield f"\n# {name}"
    for each in sorted({*module.__all__, *filter(is_public, defined)}):
        yield from describe(each, getattr(module, each))
    if hasattr(module, "__version__"):
        yield "__version__"
    if name == "foveal.distributed":
        yield f"**options: {', '.join(module._Options.__annotations__)}"
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if is_public(child.name) and not child.name.startswith("lib"):  # a build puts shared libraries there
            yield from modules(f"{name}.{child.name}")


def ops():
    """Exported programs store the schemas, the flat names of the options and the integer of each choice."""
    yield "\n# torch ops"
    yield from sorted(text for text in map(str, torch._C._jit_get_all_schemas()) if text.startswith(OP_NAMESPACES))

    def filled(kind, **fields):
        return kind(**{field.name: x for field in dataclasses.fields(kind) if field.init} | fields)

    x = torch.ones(1)
    choices = {
        "causal": {str(each): each for each in (False, "bottom_right", "top_left")},
        "rope": {each: filled(foveal.Rope, style=each, cos=None, sin=None) for each in ("neox", "gptj")},
        "bit_mask": {each: filled(foveal.BitMask, layout=each) for each in ("rows", "tensorrt_llm")},
        "precision": {each: each for each in ("8bit", "fp8", "int8")},
        "out_dtype": {str(each): each for each in _results.OUT_DTYPES},
    }
    keywords = foveal.attention.__kwdefaults__ | foveal.cached_attention.__kwdefaults__
    given = dict.fromkeys(keywords.keys() - {"return_lse", "out"}, x)
    given |= {"qk_norm": filled(foveal.QKNorm), "tree": filled(foveal.Tree), "key_list": filled(foveal.KeyList)}
    given |= {"sparsity": foveal.Sol(keep=x)}
    given |= {"block_sparse": filled(foveal.BlockSparse), "block_map": filled(foveal.BlockMap)}
    given |= {"alibi": filled(foveal.Alibi), "relative_bias": filled(foveal.RelativeBias)}
    given |= {"qkv_bias": (x, x, x), "qkv_scales": (x, x, x), "window": (x, x)}
    given |= {name: next(iter(values.values())) for name, values in choices.items()}
    cache = filled(foveal.KVCache, ring=filled(foveal.Ring), beams=filled(foveal.Beams))

    yield "\n# their options"
    options = flatten(given, cache, x, _torch) | flatten({"rope": foveal.Rope(cos=x, sin=x)}, None, x, _torch)
    yield from sorted(_ops._pack(options)[0].split())
    for name, values in choices.items():
        for label, value in values.items():
            yield f"{name} {label} = {_ops._pack(flatten({name: value}, None, x, _torch))[2][0]}"


def commands():
    for name, (module, _) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(module).add_arguments(parser)
        yield f"\n# foveal {name}"
        for action in parser._actions:
            default = getattr(action.default, "name", action.default)  # of a path, which may be in the package
            choices = action.choices and "|".join(map(str, action.choices))
            if (name, action.dest) == ("check", "backends"):  # those of this machine
                default = choices = None
            required = True if action.required and action.option_strings else None
            facts = {"nargs": action.nargs, "choices": choices, "default": default, "required": required}
            shown = [f"{fact}={value!r}" for fact, value in facts.items() if value is not None]
            yield " ".join([*(action.option_strings or [action.dest]), *shown])


def surface():
    return "\n".join([*modules(), *ops(), *commands()]).replace(" \n", "\n").lstrip() + "\n"


def test_the_public_surface_is_as_recorded():
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    difference = "".join(difflib.unified_diff(RECORD.read_text().splitlines(True), surface().splitlines(True)))
    assert not difference, f"{difference}\n{__doc__}"


if __name__ == "__main__":
    RECORD.write_text(surface())
