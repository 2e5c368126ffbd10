"""Python's options have the names and the order of those in include/foveal/options.h."""

import inspect
import re
from pathlib import Path

import pytest

import foveal

HEADER = Path(__file__).parents[2] / "include/foveal/options.h"
CLASSES = [name for name in foveal.__all__ if inspect.isclass(getattr(foveal, name))]

# C++ has these in `Tensors`, or learns them from there.
ABOUT_RESULTS = "out_dtype", "return_lse", "out"
# In Python, block scales are part of `out`, and start at its first token.
NVFP4_FIELDS = "out_block_scales", "first_out_token"
IN_NO_GROUP = "batch_invariant", "sparsity", "gate", "prefixes"
NOT_WITH_A_CACHE = "qkv_scales", "sparsity"
ONLY_WITH_A_CACHE = ("prefixes",)


def cpp_fields(struct):
    body = re.search(rf"^struct {struct} {{$(.*?)^}};", HEADER.read_text(), re.M | re.S)[1]
    body = re.sub(r"//.*|enum class \w+ {[^}]*}", "", body)
    return re.findall(r"(\w+)(?:{}| = )", body)


def parameters(function):
    return list(inspect.signature(function).parameters)


def without(names, others):
    return [name for name in names if name not in others]


def test_the_keywords_are_the_fields_of_the_groups():
    rope = parameters(foveal.Rope)  # what is the same in every call is one object
    fields = []
    for group in cpp_fields("Options"):
        fields += [group] if group in IN_NO_GROUP else cpp_fields(group.capitalize())
    renamed = {"dense": "mask", rope[0]: "rope"}
    expected = [renamed.get(name, name) for name in fields if name not in (*rope[1:], *NVFP4_FIELDS)]

    plain, cached = parameters(foveal.attention)[3:], parameters(foveal.cached_attention)[4:]
    assert without(plain, ABOUT_RESULTS) == without(expected, ONLY_WITH_A_CACHE)
    assert without(cached, ABOUT_RESULTS) == without(expected, NOT_WITH_A_CACHE)
    assert without(cached, ONLY_WITH_A_CACHE) == without(plain, NOT_WITH_A_CACHE)


def test_the_docstring_has_the_arguments_in_order():
    entries = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(foveal.attention).partition("Returns:")[0], re.M)
    assert ", ".join(entries).split(", ") == parameters(foveal.attention)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_the_fields_of_its_struct(name):
    of_each_call = ["positions", "position_offsets"] if name == "Rope" else []
    assert parameters(getattr(foveal, name)) == without(cpp_fields(name), of_each_call)
