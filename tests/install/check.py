"""Installs Foveal from its sdist's wheel and from Git, each in a new environment, and uses it outside the checkout.

Run it with a Python that has torch and transformers, which the new environments borrow once they have done without.
"""

import os
import re
import resource
import site
import subprocess
import sys
import tempfile
import time
import venv
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
MODEL = "distilbert/distilgpt2"
MOST_WHEEL_BYTES = 10_000_000

WITHOUT_TORCH = """
import importlib.util, sys
import numpy as np, foveal
assert importlib.util.find_spec("torch") is None
assert foveal.__file__.startswith(sys.prefix)
q, v = np.zeros((1, 4, 1, 8), np.float32), np.arange(4, dtype=np.float32).repeat(8).reshape(1, 4, 1, 8)
assert foveal.attention(q, q, v, causal=True)[0, :, 0, 0].tolist() == [0, 0.5, 1, 1.5]
"""


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(title, *command, status=0):
    """Returns all that the command printed."""
    start, cpu_start = time.monotonic(), cpu_seconds()
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CUDA_HOME")}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == status, f"{title} ended with status {result.returncode}:\n{result.stdout}"
    print(f"{title}: {time.monotonic() - start:.0f} s, and {cpu_seconds() - cpu_start:.0f} s of CPU", flush=True)
    return result.stdout


def install(name, requirement):
    """Makes an environment that holds only Foveal and NumPy."""
    folder = Path(name).resolve()
    venv.create(folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(f"{name}: pip install", *pip, "install", "--no-compile", requirement)
    return folder


def check_contents(wheel):
    print(f"{wheel.name} has {wheel.stat().st_size / 1e6:.1f} MB")
    assert wheel.stat().st_size < MOST_WHEEL_BYTES
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        libraries = [name for name in names if re.search(r"\.(so[.\d]*|a)$", name)]
        assert [name.partition(".")[0] for name in libraries] == ["foveal/_core"], libraries
        extension = archive.extract(libraries[0], "unpacked")
    assert {"foveal/py.typed", "foveal/_core.pyi", "foveal/_tools/bench/workloads.csv"} <= set(names)
    assert all(name.startswith(("foveal/", "foveal_vllm/", "foveal-")) for name in names), names
    assert "foveal_vllm/__init__.py" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)

    # OpenMP must be the process's own, so that torch shares its threads.
    needed = re.findall(r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "--dynamic", extension], text=True))
    assert any(re.match(r"libg?omp\.so", name) for name in needed), needed
    assert not any(re.search("cuda|nvrtc|torch|c10", name) for name in needed), needed

    exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--demangle", extension], text=True)
    assert "PyInit__core" in exported, exported
    assert "foveal::" not in exported, exported


def use(folder):
    name, foveal = folder.name, folder / "bin/foveal"
    run(f"{name}: a call with no torch", folder / "bin/python", "-c", WITHOUT_TORCH)
    assert "torch is not installed" in run(f"{name}: foveal info", foveal, "info")
    assert re.search(r"(\d+) of \1 passed", run(f"{name}: foveal check with no torch", foveal, "check"))
    refusal = run(f"{name}: foveal generate with no torch", foveal, "generate", status=1)
    assert re.fullmatch(r"foveal generate needs torch: .*\n", refusal), refusal

    refusal = run(f"{name}: foveal bench video with no benchmarks", foveal, "bench", "video", status=1)
    assert "pip install ./benchmarks" in refusal, refusal

    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert re.search(r"(\d+) of \1 passed", run(f"{name}: foveal check", foveal, "check", "--backends", "cpu"))
    text = run(f"{name}: foveal generate", foveal, "generate", "The eye", "--model", MODEL, "--max-new-tokens", "8")
    assert re.search(r"8 tokens, [\d.]+ tokens per second", text), text


def main():
    run("the sdist, and a wheel from it", sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
    (wheel,) = Path("dist").glob("*.whl")
    check_contents(wheel)
    use(install("wheel", wheel))
    use(install("git", f"git+{CHECKOUT.as_uri()}"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as outside:
        os.chdir(outside)
        main()
