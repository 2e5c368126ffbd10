"""`foveal check`."""

import re
import subprocess
import sys

import pytest

import foveal
from backends import EMULATED, GPU, on
from foveal.__main__ import main
from foveal._tools import check
from foveal._tools.check.features import FEATURES, TORCH_FEATURES, Inputs

ALL = FEATURES | TORCH_FEATURES


def test_it_prints_a_verdict_for_each_feature(capsys):
    assert main(["check", "--backends", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.removesuffix("ok").strip() for line in lines[-2 - len(ALL) : -2]] == list(ALL)
    assert lines[-1] == f"{len(ALL)} of {len(ALL)} passed"


def test_it_works_without_torch():
    program = "import sys; sys.modules['torch'] = None; from foveal.__main__ import main; sys.exit(main(['check']))"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "torch is not installed" in printed
    assert printed.endswith(f"\n{len(FEATURES)} of {len(FEATURES)} passed\n")


@pytest.mark.parametrize("has_torch", [True, False])
def test_a_backend_that_ignores_an_option_fails(monkeypatch, capsys, has_torch):
    attend = foveal._core.attend

    def faulty(q, k, v, out, lse, options, backend, *rest):
        dropped = () if backend == check._backend.REFERENCE else ("softcap",)
        attend(q, k, v, out, lse, {name: x for name, x in options.items() if name not in dropped}, backend, *rest)

    monkeypatch.setattr(foveal._core, "attend", faulty)
    for module in check, check.features:
        monkeypatch.setattr(module, "HAS_TORCH", has_torch)
    monkeypatch.setattr(check, "FEATURES", {name: FEATURES[name] for name in ("causal", "softcap")})
    monkeypatch.setattr(check, "TORCH_FEATURES", {})
    assert main(["check", "--backends", "cpu"]) == 1
    assert re.search(r"(?s)causal +ok\nsoftcap +FAILED\n.*is off by.*1 of 2 passed", capsys.readouterr().out)


@on(EMULATED[1:] + GPU)
@pytest.mark.parametrize("name", ALL)
def test_the_gpu_kernels_pass(backend, name):
    for q_len in check.PHASES.values():
        with foveal.cross_check():
            ALL[name](Inputs(q_len, backend.device))
