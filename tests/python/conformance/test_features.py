"""Each feature alone. `-k "alibi and decode and emulated"` runs one."""

import re

import pytest

from backends import EMULATED, GPU, HOST
from conformance import verify
from conformance.features import FEATURES


def phase_of(case):
    return "decode" if max(case.q_lens) < 8 else "prefill" if min(case.q_lens) >= 8 else "mixed"


def runs():
    for feature, cases in FEATURES.items():
        for case in cases:
            for backend in HOST + EMULATED + GPU:
                if backend.id == "emulated-cuda-portable" and phase_of(case) == "decode":
                    continue  # both backends have the same kernel for it, and the drawn cases run it on both
                name = re.sub(r"\W+", "_", feature.lower())
                yield pytest.param(
                    *backend.values, case, id=f"{name}-{phase_of(case)}-{backend.id}", marks=backend.marks
                )


@pytest.mark.parametrize(("backend", "case"), list(runs()), indirect=["backend"])
def test_feature(backend, case):
    verify(case, backend.device)
