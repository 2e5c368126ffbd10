"""Prepares this process and its children for vLLM. `make vllm` runs these tests; without vLLM they skip."""

import atexit
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def expose_plugins():
    """The tree is not installed, so its entry point comes from pyproject.toml, beside that of the tests' platform."""
    import tomllib

    groups = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]["entry-points"]
    site = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, site)
    (info := site / "foveal_tests-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: foveal-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\nfoveal = {groups['vllm.general_plugins']['foveal']}\n"
        "[vllm.platform_plugins]\nplain_cpu = plain_cpu:find\n"
    )
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE), str(site)]))


# Without these vLLM reports its use, and finds its own address by opening a socket towards a public one.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
if (spec := find_spec("vllm")) and spec.origin:  # this folder is found too, as a namespace
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    expose_plugins()
