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
