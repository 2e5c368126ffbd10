"""Many threads and streams, forks, and running out of memory. tests/startup has the driver's side of these."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import foveal
from backends import CPU, GPU, on
from oracle import assert_accurate, assert_same_bits, operands


@on(CPU + GPU)
def test_threads_on_their_own_streams_and_on_one_get_the_results_of_a_lone_call(backend):
    on_gpu = backend.device == "cuda"
    sizes = [(600, 600), (1, 8192)] if on_gpu else [(150, 150), (1, 1000)]
    calls = [operands(backend, *lengths) for lengths in sizes * 4]
    expected = [foveal.attention(*call) for call in calls]

    def work(index):
        stream = nullcontext()
        if on_gpu and index % 4:
            own = torch.cuda.Stream()
            own.wait_stream(torch.cuda.default_stream())
            stream = torch.cuda.stream(own)
        with backend.use(), stream:
            for step in range(20 if on_gpu else 2):
                order = [(index + step + each) % len(calls) for each in range(len(calls))]
                for which, out in [(which, foveal.attention(*calls[which])) for which in order]:
                    assert_same_bits(out, expected[which])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


@on(GPU)
def test_running_out_of_memory_raises_and_the_next_call_works(backend):
    q, k, v = operands(backend, 600, 600, heads=8, kv_heads=8)
    endless = k[:, :1].expand(-1, 2**28, -1, -1)  # whose codes would take 256 GiB of workspace
    out = torch.ones_like(q)
    with pytest.raises(torch.OutOfMemoryError):
        foveal.attention(q, endless, endless, precision="int8", out=out)
    assert out.eq(1).all()
    assert_accurate(foveal.attention(q, k, v), q, k, v)


FORK = """
import os, signal, sys, torch, foveal
child = os.fork()
signal.alarm(100)
if child:
    print(os.waitstatus_to_exitcode(os.wait()[1]))
v = torch.full((1, 600, 2, 64), 3, dtype=torch.bfloat16, device=sys.argv[1])
print(foveal.attention(v, v, v).unique().tolist(), flush=True)
"""


@on(CPU + GPU[:1])
def test_both_sides_of_a_fork_after_import_can_call(backend):
    printed = subprocess.check_output([sys.executable, "-c", FORK, backend.device], text=True)
    assert printed.split() == ["[3.0]", "0", "[3.0]"]


FORK_AFTER_A_CALL = """
import os, signal, torch, foveal
v = torch.full((1, 600, 2, 64), 3.0)
foveal.attention(v, v, v)
child = os.fork()
signal.alarm(100)
if child:
    print(os.waitstatus_to_exitcode(os.wait()[1]))
print(foveal.attention(v, v, v).unique().tolist(), len(os.listdir("/proc/self/task")) > 1, flush=True)
"""


def test_both_sides_of_a_fork_after_a_cpu_call_can_call_on_many_threads():
    variables = os.environ | {"OMP_NUM_THREADS": "2"}
    printed = subprocess.check_output([sys.executable, "-c", FORK_AFTER_A_CALL], text=True, env=variables)
    assert printed.split() == ["[3.0]", "True", "0", "[3.0]", "True"]
