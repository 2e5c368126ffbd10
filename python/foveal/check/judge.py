"""Runs a case on the current backend, and holds it to the contract."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

import foveal
from foveal.check import plain
from foveal.check.call import Call, lay_out
from foveal.check.case import Case
from foveal.check.data import Data, generate
from foveal.check.memory import bits, memory_of

# The reference backend's loops take about 0.1 s for this many multiplications. Larger cases are compared with plain
# PyTorch in float64, which the tests hold equal to it.
REFERENCE_BUDGET = 50_000_000

# The contract's accuracy rule compares two errors, and over fewer rows than this their ratio is mostly luck.
FEWEST_ROWS = 32


class ConformanceError(AssertionError):
    """The message ends with a line that reproduces the case."""


def verify(case: Case, device: str = "cpu") -> str:
    """Returns what `explain` says of the call, or raises ConformanceError."""
    data = generate(case, torch.Generator().manual_seed(case.seed))
    before = lay_out(data)
    try:
        call = before.copy_to(device)
        plan = call.explain()
        call.run()
        after = call.copy_to("cpu")
        faults = [*_repeat_faults(call, after), *_value_faults(data.to(device), before, after, device)]
        faults += _memory_faults(before, after)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConformanceError(f"{type(error).__name__}: {error}\n{case!r}") from error
    if faults:
        raise ConformanceError("\n".join([*faults, plan.strip(), repr(case)]))
    return plan


def reference_result(call: Call) -> tuple[Tensor, Tensor]:
    """The output in float64 and the LSE, of each query in order: [queries, H, Dv] and [queries, H]."""
    wide = call.in_float64()
    if not call.case.lse:
        lse = torch.empty(wide.tensors["out"].shape[:-1]).transpose(-1, -2)
        wide = replace(wide, case=replace(call.case, lse=True), tensors=wide.tensors | {"lse": lse})
    with foveal.use_backend("reference"):
        wide.run()
    return wide.tensors["out"][call.query_rows], wide.tensors["lse"].transpose(-1, -2)[call.query_rows].double()


def _repeat_faults(call: Call, first: Call) -> Iterator[str]:
    """The second run meets the counters that the first one left."""
    for name in {"out", "lse"} & call.tensors.keys():
        call.tensors[name].fill_(math.nan)
    call.run()
    for name, tensor in call.tensors.items():
        if not torch.equal(memory_of(tensor).cpu(), memory_of(first.tensors[name])):
            yield f"{name} has other bits after a second run"
    if call.case.cache and (status := int(call.cache.status)):
        yield f"the cache's status is {status}"


def _memory_faults(before: Call, after: Call) -> Iterator[str]:
    """Undoes the writes that are allowed, and looks for any other."""
    for name, tensor in after.tensors.items():
        original = before.tensors[name]
        if name in ("out", "lse"):
            bits(tensor).copy_(bits(original))
        if name.endswith("_cache"):
            bits(tensor)[after.new_slots] = bits(original)[after.new_slots]
        if not torch.equal(memory_of(tensor), memory_of(original)):
            changed = (memory_of(tensor) != memory_of(original)).nonzero()
            element = int(changed[0]) // tensor.element_size() - tensor.storage_offset()
            yield f"{len(changed)} stray bytes were written in or around {name}, from element {element} on"


def _value_faults(data: Data, before: Call, after: Call, device: str) -> Iterator[str]:
    case, dtype = data.case, data.q.dtype
    exact = plain.attend(data, torch.float64)
    out_limit, lse_limit = (limit[data.is_query] for limit in plain.row_limits(data, exact))
    if case.heads * int(data.band.sum()) * (case.dim + case.v_dim) <= REFERENCE_BUDGET:
        expected, expected_lse = (x.to(device) for x in reference_result(before))
    else:
        expected, expected_lse = exact.out[data.is_query], exact.lse[data.is_query]

    out = after.tensors["out"][after.query_rows].to(device)
    sees_keys = (expected != 0).any(-1)
    underflow = sees_keys.double() * math.sqrt(case.v_dim) * _smallest_step(dtype)
    errors = (out - expected).norm(dim=-1)
    yield from _row_faults("out", data, errors, out_limit + underflow)

    if int(sees_keys.sum()) >= FEWEST_ROWS:
        size = float(expected.norm())
        yardstick = float((plain.attend(data, dtype).out[data.is_query] - expected).norm())
        error, limit = float(errors.norm()), 2 * yardstick + torch.finfo(dtype).eps * size + float(underflow.norm())
        if error > limit:
            yield f"the relative L2 error is {error / size:.2e}, and that of plain PyTorch {yardstick / size:.2e}"

    if case.lse:
        lse = after.tensors["lse"].transpose(-1, -2)[after.query_rows].to(device)
        errors = torch.where(lse == expected_lse, 0, (lse - expected_lse).abs())
        yield from _row_faults("lse", data, errors, lse_limit.nan_to_num(posinf=0))
    yield from _blank_row_faults(after)
    if case.appends:
        yield from _append_faults(data, exact, after)


def _smallest_step(dtype: torch.dtype) -> float:
    """Kernels may flush what is subnormal in float32."""
    info = torch.finfo(dtype)
    return max(info.tiny * info.eps, 1e-36)


def _row_faults(name: str, data: Data, errors: Tensor, limits: Tensor) -> Iterator[str]:
    wrong = (~(errors <= limits)).nonzero().tolist()  # NaN is wrong too
    if wrong:
        queries = data.is_query.nonzero().tolist()
        first, last = ((*queries[query], head) for query, head in (wrong[0], wrong[-1]))
        query, head = wrong[0]
        yield (
            f"{name} is wrong in {len(wrong)} of {errors.numel()} rows, from (sequence, row, head) {first} to {last};"
            f" the first by {errors[query, head]:.2e}, where {limits[query, head]:.2e} is allowed"
        )


def _blank_row_faults(after: Call) -> Iterator[str]:
    out = after.tensors["out"]
    blank = torch.ones(out.shape[:-2], dtype=torch.bool)
    blank[after.query_rows] = False
    if (out[blank] != 0).any():
        yield "out is not zero in the rows that hold no query"
    if after.case.lse and (after.tensors["lse"].transpose(-1, -2)[blank] != -math.inf).any():
        yield "lse is not -inf in the rows that hold no query"


def _append_faults(data: Data, exact: plain.Plain, after: Call) -> Iterator[str]:
    """A rotated key is computed in float32 and rounded once. Everything else is copied."""
    k, v = (after.tensors[name][after.new_slots].to(data.k.device) for name in ("k_cache", "v_cache"))
    expected = exact.k[data.is_new]
    limit = torch.zeros_like(expected)
    if data.case.rope:
        limit += torch.finfo(k.dtype).eps / 2 * expected.abs() + _smallest_step(k.dtype)
        limit += 2 * plain.EPS32 * expected.abs().amax(-1, keepdim=True)
    if wrong := int((~((k - expected).abs() <= limit)).sum()):
        yield f"{wrong} of {k.numel()} elements appended to the K cache are wrong"
    if wrong := int((v != data.v[data.is_new]).sum()):
        yield f"{wrong} of {v.numel()} elements appended to the V cache are wrong"
