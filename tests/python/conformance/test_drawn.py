"""Drawn cases, on every backend. `verify(case)` repeats one that fails."""

from dataclasses import dataclass

import pytest

import foveal
from conformance import verify
from conformance.strategies import cases, has_aligned_rows, variants
from conformance.variants import OFF
from foveal._runtime._backend import available

hypothesis = pytest.importorskip("hypothesis")


@dataclass(frozen=True)
class Scale:
    variants: int
    shapes: int
    budget: int  # multiplications in a case


SCALES = {
    "test_reference": Scale(variants=70, shapes=2, budget=4_000_000),
    "test_cpu": Scale(variants=70, shapes=6, budget=30_000_000),
    "test_emulated": Scale(variants=70, shapes=4, budget=30_000_000),
    "test_gpu": Scale(variants=70, shapes=10, budget=500_000_000),
}


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    drawn = variants(option("variants") or SCALES[metafunc.function.__name__].variants, option("draw"))
    names = ["-".join(choice for choice in variant.values() if choice != OFF) for variant in drawn]
    metafunc.parametrize("variant", drawn, ids=names)


@pytest.fixture
def for_each_case(request, variant):
    scale, option = SCALES[request.function.__name__], request.config.getoption

    def run(test, shrink=True):
        """Returns what `test` does for each case."""
        results, shrink = {}, shrink or option("shrink")

        @hypothesis.seed(f"{option('draw')} {variant}")
        @hypothesis.settings(
            max_examples=(option("shapes") or scale.shapes) + 1,  # the first is always the smallest
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(cases(variant, scale.budget))
        def check(case):
            results[case] = test(case) if shrink else None

        check()
        # Outside Hypothesis a failing case is not run again, on a GPU that it may have left unusable.
        return results if shrink else {case: test(case) for case in results}

    return run


def backend_of(variant):
    return "cuda-" + variant["kernel"].removesuffix("_decode")


def emulated_sms(case):
    """Few SMs give each CTA many work tiles, and many SMs make CTAs split the keys of one."""
    return (4, 3, 7, 16, 40)[case.seed % 5]


def assert_its_family_ran(variant, plans):
    family = variant["kernel"].rpartition("_")[2]
    families = {case: family if has_aligned_rows(variant, case) else "portable" for case in plans}
    ran = (line.startswith(families[case]) for case, plan in plans.items() for line in plan.splitlines())
    assert any(ran), f"no case ran {family}; the last had this plan:\n{[*plans.values()][-1]}"


@pytest.mark.sweep
def test_reference(for_each_case):
    with foveal.use_backend("reference"):
        for_each_case(verify)


@pytest.mark.sweep
def test_cpu(for_each_case):
    with foveal.use_backend("cpu"):
        for_each_case(verify)


@pytest.mark.emulated
def test_emulated(for_each_case, variant):
    from emulator import emulate

    def test(case):
        with emulate(backend_of(variant), seed=case.seed, sms=emulated_sms(case)):
            return verify(case)

    assert_its_family_ran(variant, for_each_case(test, shrink=False))


@pytest.mark.gpu
def test_gpu(for_each_case, variant):
    backend = backend_of(variant)
    if (backend, "cuda") not in available():
        pytest.skip(f"no GPU here runs {backend}")
    with foveal.use_backend(backend):
        assert_its_family_ran(variant, for_each_case(lambda case: verify(case, "cuda"), shrink=False))
