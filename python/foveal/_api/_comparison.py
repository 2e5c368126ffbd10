"""How far a result may be from the C++ reference's. It needs no torch; docs/reference/cross-check.md has the rule."""

from typing import Any, TypeAlias

import numpy as np

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]

LEAST_TOLERANCE = 1e-4
_EIGHT_BIT_TOLERANCE, _EIGHT_BIT_SCORE_ERROR = 0.2, 0.04


class DisagreementError(AssertionError):
    """Names the first row that is off by more than its limit."""


def row_limits(
    epsilon: float, exact_lse: Floats, *, rounds_inputs: bool, eight_bit: bool = False, cache_error: float = 0
) -> Floats:
    """The most relative error of each row, laid out like the LSE."""
    tolerance = max(4 * epsilon, LEAST_TOLERANCE)
    # A weight's relative error is the absolute error of its score, and the LSE tells how large the scores are.
    score_error = 16 * float(np.finfo(np.float32).eps) + cache_error + (epsilon / 2 if rounds_inputs else 0)
    if eight_bit:
        tolerance, score_error = _EIGHT_BIT_TOLERANCE, score_error + _EIGHT_BIT_SCORE_ERROR
    sizes = np.where(np.isfinite(exact_lse), np.abs(exact_lse), 0)
    typical = np.quantile(_finite(np.abs(exact_lse)), 0.5, method="lower")  # one row's LSE may be small by luck
    limits: Floats = tolerance + cache_error + score_error * np.maximum(sizes, typical)
    return limits


def compare_results(out: Floats, lse: Floats | None, exact: Floats, exact_lse: Floats, limits: Floats) -> None:
    # Where values cancel, a row is short but its error is not. So no row counts as shorter than a typical one.
    norms = np.linalg.norm(exact, axis=-1)
    compare_rows("out", out, exact, np.maximum(norms, np.sqrt(np.mean(_finite(norms) ** 2))), limits.swapaxes(-1, -2))
    if lse is not None:
        compare_rows("lse", lse[..., None], exact_lse[..., None], 1, limits)


def compare_rows(
    name: str, ours: Floats, exact: Floats, norms: Floats | float, limits: Floats | float, places: Any = None
) -> float:
    """Returns the largest error of a row: the L2 norm of its difference, over its entry of `norms`.

    `places` has the index of each row, if the rows were gathered from a larger tensor.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        agree = (ours == exact) | (np.isnan(ours) & np.isnan(exact))
        differences = np.where(agree, 0, np.nan_to_num(np.abs(ours - exact), nan=np.inf, posinf=np.inf))
        errors = np.linalg.norm(differences, axis=-1) / np.maximum(np.nan_to_num(norms, nan=1, posinf=1), 1e-30)
    wrong = np.argwhere(errors > limits)
    if len(wrong) == 0:
        return float(errors.max(initial=0))
    first = tuple(wrong[0])
    place, worst = wrong[0] if places is None else places[first], differences[first].argmax()
    raise DisagreementError(
        f"{name}{place.tolist()} is off by {errors[first]:.2g}, and the limit is "
        f"{np.broadcast_to(limits, errors.shape)[first]:.2g}. "
        f"It has {ours[first][worst]:.6g} in place of {exact[first][worst]:.6g}. Wrong rows: {len(wrong)}."
    )


def _finite(values: Floats) -> Floats:
    """The finite values, or else one zero."""
    finite = values[np.isfinite(values)]
    return finite if finite.size else np.zeros(1)
