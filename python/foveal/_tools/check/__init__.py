"""foveal check: tests each feature on each backend of this machine."""

import argparse
import textwrap

from foveal import _core
from foveal._runtime import _backend
from foveal._runtime._frameworks import HAS_TORCH

if HAS_TORCH:
    from foveal._tools.check import with_torch as _suite
else:
    from foveal._tools.check import with_numpy as _suite  # type: ignore[no-redef]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(_suite.backends())
    parser.add_argument("--backends", nargs="+", choices=names, default=names, help="by default all that run here")


def run(args: argparse.Namespace) -> int:
    backends = {name: device for name, device in _suite.backends().items() if name in args.backends}
    print(_core.describe_machine(), end="\n\n", flush=True)
    _suite.prepare(backends)
    width = max(map(len, _suite.FEATURES))
    print("feature".ljust(width), *(f"{name:>14}" for name in backends))
    failures = []
    for feature in _suite.FEATURES:
        print(feature.ljust(width), end="", flush=True)
        for name, device in backends.items():
            verdict = "ok"
            try:
                with _backend.use_backend(name):
                    _suite.check(feature, device)
            except AssertionError as error:
                verdict = "FAILED"
                failures.append(f"{feature}, on {name}:\n{textwrap.indent(str(error), '  ')}")
            print(f" {verdict:>14}", end="", flush=True)
        print()
    total = len(_suite.FEATURES) * len(backends)
    print("", *failures, f"{total - len(failures)} of {total} passed", sep="\n")
    return 1 if failures else 0
