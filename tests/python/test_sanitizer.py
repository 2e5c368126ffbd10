"""One call of each GPU kernel under compute-sanitizer's memcheck, with every tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from backends import GPU, on
from conformance.test_schedules import BATCH, MIXED, PROMPT

CASES = {
    "prompt": PROMPT,
    "mixed": MIXED,
    "steps": BATCH,
    "masked": replace(PROMPT, mask="bool"),
    "8bit": replace(PROMPT, precision="8bit"),
}

PROGRAM = """
import foveal, torch
from foveal._check import Case, data, layout
with foveal.use_backend({backend!r}):
    layout.lay_out(data.generate({case!r})).copy_to("cuda").run()
torch.cuda.synchronize()
"""


@on(GPU)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_memcheck_finds_nothing(backend, case):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    program = PROGRAM.format(backend=backend.name, case=case)
    command = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=foveal", sys.executable, "-c", program]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-2000:]
