"""Dependencies go one way.

In Python the tools use the adapters, which use the API, which uses the runtime.
"""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import foveal
from manual import ROOT

PACKAGE = Path(foveal.__file__).parent
TOOLS = "_tools", "__main__"  # each may import those before it
ADAPTERS = {path.stem for path in PACKAGE.glob("[a-z]*") if path.suffix in ("", ".py")}

CORE = {"foveal", "rules", "core"}
MAY_INCLUDE = {
    "include": {"foveal"},
    "examples": {"foveal"},
    "src/rules": {"rules"},
    "src/core": CORE,
    "src/reference": {"foveal", "core", "reference"},
    "src/cpu": CORE | {"cpu"},
    "src/cuda": CORE | {"cuda"},
    "src/cuda/device": {"rules", "cuda/device"},
    "tensorrt/plugin": {"foveal", "plugin"},
    "tensorrt/gpt": {"foveal", "plugin", "gpt"},
    "tensorrt/shell": {"plugin", "shell"},
    "python/binding": CORE | {"cuda"},
}


def layer_of(name):
    if name in ("_core", "_runtime"):
        return -1
    return 2 + TOOLS.index(name) if name in TOOLS else 1 if name in ADAPTERS else 0


def imported_names(path):
    """Dotted names that start with "foveal", even those inside a function or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.split(".")[0] == "foveal")


def imports_of(path):
    """What follows "foveal." in each."""
    return (name.split(".")[1] for name in imported_names(path) if "." in name)


def test_imports_have_no_circle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }

    def module_of(name):
        return name if name in paths or name == "foveal._core" else module_of(name.rpartition(".")[0])

    graph = {module: set(map(module_of, imported_names(path))) for module, path in paths.items()}
    assert "foveal._runtime._frameworks" in graph["foveal._api._attention"]
    graphlib.TopologicalSorter(graph).prepare()  # a CycleError names the modules


def test_no_module_imports_a_layer_above_its_own():
    modules = {path.relative_to(PACKAGE).with_suffix(""): set(imports_of(path)) for path in PACKAGE.rglob("*.py")}
    assert "_api" in modules[Path("__init__")]
    upward = [
        f"{module} imports {name}"
        for module, names in modules.items()
        for name in names
        if layer_of(name) > layer_of(module.parts[0])
    ]
    assert upward == []


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_a_folder_includes_only_those_below_it(folder):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cuh", ".cpp")]
    allowed = tuple(f"{name}/" for name in MAY_INCLUDE[folder])
    assert sources
    upward = [
        f"{path.relative_to(ROOT)} includes {header}"
        for path in sources
        for header in re.findall(r'#include "(.+/.+)"', path.read_text())
        if not header.startswith(allowed)
    ]
    assert upward == []
