import os

import pytest
import torch


def pytest_addoption(parser):
    add = parser.getgroup("conformance").addoption
    add("--variants", type=int, help="how many variants the conformance suite draws on each backend")
    add("--shapes", type=int, help="how many cases it draws of each variant")
    add("--draw", type=int, default=0, help="the seed of both draws")
    add("--shrink", action="store_true", help="shrink a GPU kernel's failing case too, which costs compiles")


@pytest.fixture(autouse=True)
def _share_the_cores():
    """Workers that each spin several threads would mostly wait for one another, most of all under a CPU quota."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if "PYTEST_XDIST_WORKER" in os.environ else threads)
    yield
    torch.set_num_threads(threads)
