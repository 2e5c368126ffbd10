"""foveal info: what Foveal finds on this machine."""

import argparse
import platform
from importlib import metadata

from foveal import _core


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    print(f"foveal {_core.VERSION} on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {_version(name)}" for name in ("numpy", "torch", "transformers")))
    print(_core.describe_machine().rstrip())
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "is not installed"
