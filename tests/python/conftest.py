import fcntl
import os
import sys
from contextlib import contextmanager

import pytest
import torch

from backends import GPU, HOST

# Otherwise JAX takes three quarters of the GPU's memory for good, in each worker that uses it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def pytest_configure(config):
    # Such a step still gives the right result, so nothing else would show it.
    config.addinivalue_line("filterwarnings", "error:a capture of the fused model failed")


@pytest.fixture(params=HOST + GPU)
def backend(request):
    """Runs the test once on each backend. Its tensors belong on `backend.device`."""
    with request.param.use():
        yield request.param


@pytest.fixture
def much_memory(tmp_path_factory):
    """A context for what takes gigabytes of the GPU. Only one of pytest's workers is in it at a time."""

    @contextmanager
    def context():
        torch.cuda.empty_cache()
        with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                torch.cuda.empty_cache()

    return context


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leave_the_gpu_fit(request):
    """A test that breaks torch's state on the GPU would fail all later ones of its process, which would bury it."""
    yield
    if not torch.cuda.is_initialized():
        return
    if damage := _damage():
        reason = f"{request.node.nodeid} left the GPU unusable: {damage}"
        if "PYTEST_XDIST_WORKER" in os.environ:
            with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
                print(reason, file=sys.stderr, flush=True)
            os._exit(1)  # the failure has been reported, and xdist starts another worker
        request.session.shouldstop = reason
    elif torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()  # each worker would keep the memory of its largest test, and together they run out


def _damage():
    """A kernel's fault fails every later call. A failed capture leaves its stream current and the generator claimed."""
    try:
        torch.cuda.synchronize()
        torch.rand(1, device="cuda")
    except torch.OutOfMemoryError:  # other workers have the memory
        return None
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None if torch.cuda.current_stream().cuda_stream == 0 else "another stream than the default is current"
