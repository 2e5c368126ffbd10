"""`install`, and the import hook behind it."""

import importlib
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

# Each module's name, and the modules in this folder whose `__all__` it gets.
_MODULES = {
    "flash_attn": [""],
    "flash_attn.flash_attn_interface": ["", "._low_level"],
    "flash_attn.bert_padding": ["._padding"],
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": ["._rotary"],
    "flash_attn.ops": [],
    "flash_attn.ops.triton": [],
    "flash_attn.ops.triton.rotary": ["._rotary"],
    "flash_attn_interface": ["._version_3"],
    "flash_attn_3": [],
    "flash_attn_3.flash_attn_interface": ["._version_3"],
}
# Each top-level module's distribution, and the version whose interface Foveal follows.
_DISTRIBUTIONS = {
    "flash_attn": ("flash_attn", "2.8.3"),
    "flash_attn_interface": ("flash_attn_3", "3.0.0"),
    "flash_attn_3": ("flash_attn_3", "3.0.0"),
}


def install() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give Foveal, in this process.

    Call it before importing the code that uses them. It raises RuntimeError if another flash_attn is already imported.
    """
    for name in _DISTRIBUTIONS:
        if name in sys.modules and getattr(sys.modules[name], "__loader__", None) is not _finder:
            raise RuntimeError(f"{name} is already imported, so its users would keep it; call install() before that")
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder(DistributionFinder, Loader):
    """Libraries ask importlib.metadata whether flash_attn is installed, so it finds distributions too."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        for suffix in _MODULES[module.__name__]:
            source = importlib.import_module(f"foveal.flash_attn{suffix}")
            vars(module).update({name: getattr(source, name) for name in source.__all__ if name != "install"})
        if module.__name__ in _DISTRIBUTIONS:
            vars(module)["__version__"] = _DISTRIBUTIONS[module.__name__][1]

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        for module, (name, version) in _DISTRIBUTIONS.items():
            if wanted is None or wanted.lower().replace("-", "_") == name:
                yield _Distribution(module, name, version)


class _Distribution(Distribution):
    def __init__(self, module: str, name: str, version: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Provided by Foveal\n"
        self._texts = {"METADATA": metadata, "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


_finder = _Finder()
