"""vLLM's CPU kernel as a peer of `foveal bench`."""

import os

import pytest
import torch

from foveal._tools.bench.contenders import installed_peers
from foveal._tools.bench.inputs import Inputs
from foveal._tools.bench.workloads import Workload

pytestmark = pytest.mark.skipif("FOVEAL_VLLM_OPS" not in os.environ, reason="needs the CPU ops of `make vllm`")


def inputs_of(q_len, mask):
    return Inputs(Workload("cpu", "row", 2, q_len, 300, 4, 2, 64, 64, mask), torch.float32, rotated_bytes=2**20)


@pytest.mark.parametrize(
    ("q_len", "mask"),
    [(300, "causal"), (40, "causal"), (1, "causal"), (300, "window50"), (1, "window50"), (40, "none")],
)
def test_the_peer_computes_the_row_from_each_copy_of_the_cache(q_len, mask):
    inputs = inputs_of(q_len, mask)
    run = installed_peers("cpu")["vllm"](inputs)
    for copy in range(inputs.copies):
        error, limit = inputs.error(run(copy))
        assert error <= limit


def test_the_peer_refuses_a_dense_mask():
    with pytest.raises(ValueError, match="no dense mask"):
        installed_peers("cpu")["vllm"](inputs_of(300, "padding"))
