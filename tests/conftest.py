"""Decides which cases `make test` samples, and which it leaves to `make test-slow`."""

from collections import defaultdict

import pytest

STRIDE = 17  # a prime, so that the sample does not fall in step with a test's parameters


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Of each test's `emulated` or `sweep` cases, the last and every 17th before it stay, and the rest are `slow`.

    An emulated case spends about two seconds compiling its kernels. Cases on a real GPU all stay.
    """
    sampled = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"emulated", "sweep"} and not marks & {"gpu", "slow"}:
            sampled[item.parent, item.originalname].append(item)
    for cases in sampled.values():
        for index, item in enumerate(reversed(cases)):
            if index % STRIDE:
                item.add_marker(pytest.mark.slow)
