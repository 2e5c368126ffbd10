"""The backends that tests run on, as parameters of the `backend` fixture."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import pytest

import foveal
from foveal._runtime._backend import available

BAD_LENGTH, BAD_PAGE, BAD_POSITION, BAD_BEAM, BAD_SCALE, BAD_ENTRY = 1, 2, 4, 8, 16, 32  # the bits of a status


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    emulated: bool = False
    arch: int | None = None  # of the emulated GPU, if not the backend's usual one

    @property
    def reports_faults(self) -> bool:
        """Whether a bad length or page id gives NaN rows and a status, rather than an exception."""
        return self.name.startswith("cuda")

    def use(self) -> AbstractContextManager:
        if self.emulated:
            from emulator import emulate

            return emulate(self.name, arch=self.arch)
        return foveal.use_backend(self.name)


def _on_gpu(name: str):
    missing = pytest.mark.skipif((name, "cuda") not in available(), reason=f"no GPU here runs {name}")
    return pytest.param(Backend(name, "cuda"), id=name, marks=[pytest.mark.gpu, missing])


def _on_emulator(name: str):
    return pytest.param(Backend(name, "cpu", emulated=True), id=f"emulated-{name}", marks=pytest.mark.emulated)


REFERENCE = [pytest.param(Backend("reference", "cpu"), id="reference")]
CPU = [pytest.param(Backend("cpu", "cpu"), id="cpu")]
HOST = REFERENCE + CPU
GPU = [_on_gpu("cuda-portable"), _on_gpu("cuda-hopper")]
EMULATED = [_on_emulator("cuda-portable"), _on_emulator("cuda-hopper")]
# The portable kernel has FP8 products from this architecture on.
SM_89 = [pytest.param(Backend("cuda-portable", "cpu", True, arch=89), id="emulated-sm_89", marks=pytest.mark.emulated)]


def on(backends: list):
    """Runs a test on these backends, in place of the fixture's usual ones."""
    return pytest.mark.parametrize("backend", backends, indirect=True)


def on_each_family(name: str, decode: list, prefill: list, also=()):
    """Runs a test on the GPU backends with each of these values. The emulator, which is slow, runs decode only once."""
    pairs = [(backend, value) for backend in (*also, *GPU, EMULATED[1]) for value in decode + prefill]
    pairs += [(EMULATED[0], value) for value in prefill]
    cases = [pytest.param(*each.values, value, id=f"{value}-{each.id}", marks=each.marks) for each, value in pairs]
    return pytest.mark.parametrize(("backend", name), cases, indirect=["backend"])
