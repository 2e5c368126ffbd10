"""The conformance suite's fixed cases, against plain PyTorch in float64."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product

from foveal._check import Case, verify
from foveal._check.data import generate
from foveal._check.features import FEATURES
from foveal._check.layout import lay_out
from foveal._runtime import _backend

__all__ = ["FEATURES", "backends", "check", "prepare"]


def backends() -> dict[str, str]:
    return dict(_backend.available())


def prepare(backends: dict[str, str]) -> None:
    """Makes each GPU call once, in threads, so that kernels compile side by side. `check` meets any failure again."""

    def call(backend: str, case: Case) -> None:
        with _backend.use_backend(backend):
            lay_out(generate(case)).copy_to("cuda").run()

    on_gpu = [name for name, device in backends.items() if device == "cuda"]
    if not on_gpu:
        return
    try:
        call(on_gpu[0], Case())
    except RuntimeError as error:  # such as a missing NVRTC, which every case would repeat
        raise OSError(f"no call runs on the GPU: {error}") from error
    with ThreadPoolExecutor() as pool:
        for backend, case in product(on_gpu, chain(*FEATURES.values())):
            pool.submit(call, backend, case)


def check(feature: str, device: str) -> None:
    for case in FEATURES[feature]:
        verify(case, device)
