"""foveal check: compares each feature, on each backend of this machine, with the C++ reference."""

import argparse
import textwrap
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

import foveal
from foveal import _core
from foveal._api._comparison import compare_results, row_limits
from foveal._runtime import _backend
from foveal._runtime._frameworks import HAS_TORCH
from foveal._tools.check.features import FEATURES, TORCH_FEATURES, Feature, Inputs

# The queries of each sequence: enough for the prefill kernels, and few enough for decode.
PHASES = {"prefill": 140, "decode": 3}
_AVAILABLE = _backend.available() if HAS_TORCH else [("cpu", "cpu")]
_DEVICES = {backend: device for backend, device in _AVAILABLE if backend != "reference"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--backends", nargs="+", choices=_DEVICES, default=_DEVICES, help="default: all that run here")
    subject.add_argument("--tensorrt", action="store_true", help="build and run an engine of each plugin instead")


def run(args: argparse.Namespace) -> int:
    if args.tensorrt:
        from foveal._tools.check import engines

        return engines.run()
    backends = [name for name in _DEVICES if name in args.backends]
    features = FEATURES | TORCH_FEATURES if HAS_TORCH else FEATURES
    print(_core.describe_machine(), end="\n\n", flush=True)
    if not HAS_TORCH:
        print("torch is not installed, so this tests only the CPU, on NumPy arrays.\n")
    _compile_kernels([name for name in backends if _DEVICES[name] == "cuda"], list(features.values()))

    width, failures = max(map(len, features)), []
    print("feature".ljust(width), *(f"{name:>14}" for name in backends))
    for name, feature in features.items():
        faults = {backend: _fault_of(feature, backend) for backend in backends}
        print(name.ljust(width), *(f"{'FAILED' if fault else 'ok':>14}" for fault in faults.values()), flush=True)
        failures += [f"{name}, on {on}:\n{textwrap.indent(fault, '  ')}" for on, fault in faults.items() if fault]
    total = len(features) * len(backends)
    print("", *failures, f"{total - len(failures)} of {total} passed", sep="\n")
    return 1 if failures else 0


def _compile_kernels(gpu_backends: list[str], features: list[Feature]) -> None:
    """Makes each call once, in threads, so that kernels compile side by side. `_fault_of` meets any failure again."""
    if not gpu_backends:
        return
    try:
        _call(features[0], gpu_backends[0], PHASES["decode"])
    except RuntimeError as error:  # such as a missing NVRTC, which every feature would repeat
        raise OSError(f"no call runs on the GPU: {error}") from error
    with ThreadPoolExecutor() as pool:
        for arguments in product(features, gpu_backends, PHASES.values()):
            pool.submit(_call, *arguments)


def _call(feature: Feature, backend: str, q_len: int) -> tuple[np.ndarray, np.ndarray]:
    with foveal.use_backend(backend):
        return feature(Inputs(q_len, _DEVICES.get(backend, "cpu")))


def _fault_of(feature: Feature, backend: str) -> str | None:
    for phase, q_len in PHASES.items():
        try:
            if HAS_TORCH:
                with foveal.cross_check():
                    _call(feature, backend, q_len)
            else:
                _cross_check_arrays(feature, backend, q_len)
        except (AssertionError, RuntimeError, ValueError) as error:
            return f"in {phase}, {error}"
    return None


def _cross_check_arrays(feature: Feature, backend: str, q_len: int) -> None:
    """`foveal.cross_check` needs torch. This has its limits, but does not read the cache."""
    results = *_call(feature, backend, q_len), *_call(feature, "reference", q_len)
    out, lse, exact, exact_lse = (x.astype(np.float64) for x in results)
    limits = row_limits(float(np.finfo(results[0].dtype).eps), exact_lse, rounds_inputs=True)
    compare_results(out, lse, exact, exact_lse, limits)
