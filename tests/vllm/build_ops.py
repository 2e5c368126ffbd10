"""Builds the few CPU ops that vLLM's engine needs, since its wheel has only CUDA's.

usage: build_ops.py SDIST LIBRARY
"""

import re
import runpy
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from torch.utils import cpp_extension

SOURCES = "cpu_isa", "utils", "block_table", "input_batch", "sampling_kernels", "cpu_attn"
HEAD_SIZE = 64  # each size of vLLM's own attention, which is the oracle, takes as long to compile
DEFINES = "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2", "TORCH_EXTENSION_NAME=_C"


def write_dispatch(folder):
    generator = folder / "generate_cpu_attn_dispatch.py"
    text = re.sub(r"(?m)^HEAD_DIMS_32 = .*", f"HEAD_DIMS_32 = [{HEAD_SIZE}]", generator.read_text())
    generator.write_text(re.sub(r"(?m)^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []", text))
    runpy.run_path(str(generator), run_name="__main__")


def write_unit(folder):
    """One translation unit, so that torch's headers are parsed once. It binds only the functions that it defines."""
    code = "".join((folder / f"{name}.cpp").read_text() for name in SOURCES)

    def if_defined(statement):
        function = re.search(r"&(?:\w+::)?(\w+)\);", statement[0])
        return "" if function and not re.search(rf"(?m)^\S.* {function[1]}\(", code) else statement[0]

    bindings = re.sub(r"(?s)ops\.(def|impl)\(.*?\);\n", if_defined, (folder / "torch_bindings.cpp").read_text())
    unit = folder / "unit.cpp"
    includes = "".join(f'#include "{name}.cpp"\n' for name in SOURCES)
    # The bindings come first, since they declare the default arguments.
    unit.write_text(bindings.replace("REGISTER_EXTENSION(TORCH_EXTENSION_NAME)", "") + includes)
    return unit


def main(sdist, library):
    with tempfile.TemporaryDirectory() as work, tarfile.open(sdist) as archive:
        archive.extractall(work, (each for each in archive if "/csrc/c" in each.name), filter="data")
        (csrc,) = Path(work).glob("*/csrc")
        write_dispatch(csrc / "cpu")
        command = ["c++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-mfma"]
        command += [f"-D{name}" for name in DEFINES]
        command += [f"-I{path}" for path in (csrc, sysconfig.get_path("include"), *cpp_extension.include_paths())]
        command += [write_unit(csrc / "cpu"), "-o", library]
        command += [f"-L{path}" for path in cpp_extension.library_paths()] + ["-ltorch", "-ltorch_cpu", "-lc10"]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
