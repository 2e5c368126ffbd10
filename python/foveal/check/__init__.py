"""Checks every backend of this machine against the float64 reference."""

import argparse
import textwrap
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product

import foveal
from foveal import _backend
from foveal.check.case import Case
from foveal.check.data import generate
from foveal.check.features import FEATURES
from foveal.check.judge import ConformanceError, verify
from foveal.check.layout import lay_out

__all__ = ["Case", "ConformanceError", "add_arguments", "run", "verify"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [name for name, _ in _backend.available()]
    parser.add_argument("--backends", nargs="+", choices=names, default=names, help="by default all that run here")


def run(args: argparse.Namespace) -> int:
    backends = [(name, device) for name, device in _backend.available() if name in args.backends]
    _compile_ahead([name for name, device in backends if device == "cuda"])
    width = max(map(len, FEATURES))
    print("feature".ljust(width), *(f"{name:>14}" for name, _ in backends))
    failures = []
    for feature, cases in FEATURES.items():
        print(feature.ljust(width), end="", flush=True)
        for name, device in backends:
            verdict = "ok"
            try:
                with foveal.use_backend(name):
                    for case in cases:
                        verify(case, device)
            except ConformanceError as error:
                verdict = "FAILED"
                failures.append(f"{feature}, on {name}:\n{textwrap.indent(str(error), '  ')}")
            print(f" {verdict:>14}", end="", flush=True)
        print()
    total = len(FEATURES) * len(backends)
    print("", *failures, f"{total - len(failures)} of {total} passed", sep="\n")
    return 1 if failures else 0


def _compile_ahead(backends: list[str]) -> None:
    """Makes each call once, in threads, so that kernels compile side by side. `verify` meets any failure again."""

    def call(backend: str, case: Case) -> None:
        with foveal.use_backend(backend):
            lay_out(generate(case)).copy_to("cuda").run()

    with ThreadPoolExecutor() as pool:
        for backend, case in product(backends, chain(*FEATURES.values())):
            pool.submit(call, backend, case)
