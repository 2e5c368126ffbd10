import os

import pytest
import torch

from backends import GPU, HOST

# Otherwise JAX takes three quarters of the GPU's memory for good, in each worker that uses it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(params=HOST + GPU)
def backend(request):
    """Runs the test once on each backend. Its tensors belong on `backend.device`."""
    with request.param.use():
        yield request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Each of pytest's workers would keep the memory of its largest test, and together they would run out."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _leave_a_broken_gpu(request):
    """After a kernel has faulted, every CUDA call of its process fails, and would bury the case that caused it."""
    yield
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # the failure has been reported, and xdist starts another worker
        request.session.shouldstop = f"{request.node.name} left the GPU unusable"
