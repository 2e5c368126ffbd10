"""Imports go one way: the command line uses the adapters, which use the call path in the package's root."""

import ast
from pathlib import Path

import foveal

PACKAGE = Path(foveal.__file__).parent
TOOLS = "_check", "_bench", "_commands", "__main__"  # each may import those before it
ADAPTERS = {path.stem for path in PACKAGE.glob("[a-z]*") if path.suffix in ("", ".py")}


def layer_of(name):
    return 2 + TOOLS.index(name) if name in TOOLS else 1 if name in ADAPTERS else 0


def imports_of(path):
    """What follows "foveal." in each, even inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("foveal."))


def test_no_module_imports_a_layer_above_its_own():
    modules = {path.relative_to(PACKAGE).with_suffix(""): set(imports_of(path)) for path in PACKAGE.rglob("*.py")}
    assert "_attention" in modules[Path("__init__")]
    upward = [
        f"{module} imports {name}"
        for module, names in modules.items()
        for name in names
        if layer_of(name) > layer_of(module.parts[0])
    ]
    assert upward == []
