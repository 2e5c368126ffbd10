"""The first call of a new process on a GPU, whatever the state of the kernel cache."""

import os
import subprocess
import sys
import time
from pathlib import Path

import foveal
from backends import GPU, on

pytestmark = on(GPU[:1])

# A new process, whose first call of Foveal is inside a capture. It starts that call when it reads a line.
FIRST_CALL = """
import torch, foveal
q, v = torch.zeros(1, 1, 2, 64, device="cuda").bfloat16(), torch.full((1, 8192, 2, 64), 3, device="cuda").bfloat16()
graph = torch.cuda.CUDAGraph()
print("ready", flush=True)
input()
with torch.cuda.graph(graph):
    out = foveal.attention(q, v, v)
graph.replay()
print(out.unique().tolist())
"""


def start_first_calls(count, cache_folder):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"FOVEAL_CACHE_DIR": str(cache_folder)}
    processes = [subprocess.Popen([sys.executable, "-c", FIRST_CALL], env=environment, **options) for _ in range(count)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.write("\n")
    return processes


def test_processes_share_an_empty_kernel_cache_and_one_dies(backend, tmp_path):
    victim, *survivors = start_first_calls(8, tmp_path)
    time.sleep(0.5)
    victim.kill()
    victim.communicate()
    assert [process.communicate()[0] for process in survivors] == ["[3.0]\n"] * 7
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_no_folder_needs_to_be_writable(backend, tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside it
    (process,) = start_first_calls(1, tmp_path / "file")
    assert process.communicate()[0] == "[3.0]\n"


FIRST_FP8_CALL = """
import torch, foveal
q, v = (torch.full((1, 256, 2, 128), x, dtype=torch.bfloat16, device="cuda") for x in (0, 3))
print(foveal.attention(q, q, v, precision="fp8").float().mean().round(decimals=1).item())
"""


def test_a_first_fp8_call_needs_no_home_and_no_compiler(backend, tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside it
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR", "PATH"], str(tmp_path / "file"))
    environment.pop("FOVEAL_CACHE_DIR", None)
    package = Path(foveal.__file__).parent
    before = set(package.iterdir())
    assert subprocess.check_output([sys.executable, "-B", "-c", FIRST_FP8_CALL], env=environment) == b"3.0\n"
    assert set(package.iterdir()) == before
