import pytest
import torch

from backends import GPU, HOST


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
