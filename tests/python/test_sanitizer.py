"""One call of each GPU kernel under compute-sanitizer, with every tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from backends import GPU, on
from conformance.test_packed import INT8, LATENT
from conformance.test_schedules import BATCH, CHUNKS, MIXED, PICKS, PROMPT, STEP

CASES = {
    "prompt": PROMPT,
    "redone": replace(PROMPT, scores="spike"),
    "chunks": CHUNKS,
    "mixed": MIXED,
    "gathered": replace(MIXED, stored="float8_e4m3fn", page_size=1),
    "wide": LATENT,
    "wide-append": replace(LATENT, group=8, append=True),
    "picks": PICKS,
    "nvfp4": replace(BATCH, stored="float4_e2m1fn_x2"),
    "int8-list": replace(INT8, key_list=(64, 64), list_counts=True),
    "step": replace(STEP, kv_lens=(1900,)),
    "steps": BATCH,
    "paired": replace(BATCH, kv_heads=16, dim=80, v_dim=80, rope_dim=80),
    "alibi": replace(PROMPT, causal=True, alibi="h"),
    "masked": replace(PROMPT, mask="bool"),
    "int8": replace(PROMPT, precision="int8"),
}

PROGRAM = """
import foveal, torch
from conformance import Case, data, layout
with foveal.use_backend({backend!r}):
    layout.lay_out(data.generate({case!r})).copy_to("cuda").run()
torch.cuda.synchronize()
"""


@on(GPU)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(backend, case, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    program = PROGRAM.format(backend=backend.name, case=case)
    options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=foveal"]
    command = ["compute-sanitizer", *options, sys.executable, "-c", program]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-2000:]
