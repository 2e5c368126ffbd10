"""Runs a case on the current backend, and holds it to the contract."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

import foveal
from conformance import limits, plain
from conformance.call import Call
from conformance.case import Case
from conformance.data import Data, generate
from conformance.layout import lay_out
from conformance.memory import bits, memory_of
from foveal._api import _formats
from foveal._tools import oracle

# The reference backend's loops take about 0.1 s for this many multiplications. Larger cases have only plain PyTorch.
REFERENCE_BUDGET = 50_000_000

# The contract's accuracy rule compares two errors, and over fewer rows than this their ratio is mostly luck.
FEWEST_ROWS = 32

# With 8-bit products a row may be 5 standard deviations off, and all rows together this many.
TYPICAL_SIGMAS = 1.25


class ConformanceError(AssertionError):
    """The message ends with a line that reproduces the case."""


def verify(case: Case, device: str = "cpu") -> str:
    """Returns what `explain` says of the call, or raises ConformanceError."""
    data = generate(case)
    before = lay_out(data)
    try:
        start = before.copy_to(device)
        call = start.copy_to(device)
        plan = call.explain()
        call.run()
        after = call.copy_to("cpu")
        faults = [*_repeat_faults(start, call, device), *_value_faults(data.to(device), before, after, plan)]
        if case.batch_invariant:
            faults += _invariance_faults(data, after, device)
        faults += _memory_faults(before, after)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConformanceError(f"{type(error).__name__}: {error}\n{case!r}") from error
    if faults:
        raise ConformanceError("\n".join([*faults, plan.strip(), repr(case)]))
    return plan


def _reference_faults(data: Data, exact: plain.Plain, queries: tuple[Tensor, ...], call: Call) -> Iterator[str]:
    """The C++ reference and the torch oracle, which share no code, must agree."""
    if data.case.stored and data.case.transforms:  # in float64, an append rounds to 8 bits alone
        exact = plain.attend(replace(data, k=data.k.double()), torch.float64)
    out, lse = (x[queries].cpu() for x in (exact.out, exact.lse))
    wide = call.in_float64()
    with foveal.use_backend("reference"):
        wide.run()
    for name, found in wide.results().items():
        expected, tolerance = (out, 1e-9) if name == "out" else (lse, 1e-7)  # the LSE is stored in float32
        if wrong := int((~torch.isclose(found.double(), expected, tolerance, tolerance)).sum()):
            yield f"the reference backend and plain PyTorch, in float64, differ in {wrong} elements of {name}"


def _repeat_faults(start: Call, call: Call, device: str) -> Iterator[str]:
    """The second run meets the counters that the first one left. An invariant call makes it from a CUDA graph."""
    first = call.copy_to(device)
    for name in {"out", "lse", "block_scales", *call.writes} & call.tensors.keys():
        memory_of(call.tensors[name]).copy_(memory_of(start.tensors[name]))
    if call.case.batch_invariant and call.tensors["out"].is_cuda:
        graph = _captured(call)
        graph.replay()
    else:
        call.run()
    differs = torch.stack([(memory_of(x) != memory_of(first.tensors[name])).any() for name, x in call.tensors.items()])
    for name in compress(call.tensors, differs.tolist()):
        yield f"{name} has other bits after a second run"
    if call.case.cache and (status := int(call.cache.status)):
        yield f"the cache's status is {status}"


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    """Unlike torch.cuda.graph, it leaves the allocator's cache alone, which is slow to fill again."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            call.run()
        finally:
            graph.capture_end()
    return graph


def _invariance_faults(data: Data, together: Call, device: str) -> Iterator[str]:
    """Runs the requests with the most and the fewest queries alone, on pages of another size and with other bounds."""
    case, width = data.case, data.case.beam_width or 1
    by_length = sorted((n, case.kv_lens[b], b) for b, n in enumerate(case.q_lens) if n and b % width == 0)
    page_size = 64 if case.page_size % 16 else 3
    for *_, first in dict.fromkeys(by_length[-1:] + by_length[:1]):
        part = data.part(slice(first, first + width), page_size=page_size, bounds=not case.bounds, seed=case.seed + 1)
        alone = lay_out(part).copy_to(device)
        alone.run()
        start = sum(case.q_lens[:first])
        for name, x in alone.copy_to("cpu").results().items():
            if not torch.equal(bits(x), bits(together.results()[name][start : start + len(x)])):
                pages = f", on pages of {page_size}" if case.cache == "paged" else ""
                yield f"{name} of sequence {first} has other bits when it runs alone{pages}, by\n{alone.explain()}"


def _memory_faults(before: Call, after: Call) -> Iterator[str]:
    """Undoes the writes that are allowed, and looks for any other."""
    for name, tensor in after.tensors.items():
        original = before.tensors[name]
        if name in ("out", "lse"):
            bits(tensor).copy_(bits(original))
        if name == "block_scales":
            tensor.view(-1)[after.block_scale_places()] = 0xFF
        if writes := after.writes.get(name):
            bits(tensor)[writes.slots] = bits(original)[writes.slots]
        if not torch.equal(memory_of(tensor), memory_of(original)):
            changed = (memory_of(tensor) != memory_of(original)).nonzero()
            element = int(changed[0]) // tensor.element_size() - tensor.storage_offset()
            yield f"{len(changed)} stray bytes were written in or around {name}, from element {element} on"


def _value_faults(data: Data, before: Call, after: Call, plan: str) -> Iterator[str]:
    case, dtype, queries = data.case, data.q.dtype, data.geometry.is_query.nonzero(as_tuple=True)
    exact = plain.attend(data, torch.float64)
    eight_bit_products = any(line.startswith(("quantize:", "prefill's products:")) for line in plan.splitlines())
    limit = limits.row_limits(data, exact, eight_bit_products)
    expected, expected_lse = exact.out[queries], exact.lse[queries]
    if case.heads * int(data.geometry.band.sum()) * (case.dim + case.v_dim) <= REFERENCE_BUDGET:
        yield from _reference_faults(data, exact, queries, before)

    results = {name: x.to(expected.device, non_blocking=True) for name, x in after.results().items()}
    sees_keys = (expected != 0).any(-1)
    underflow = sees_keys.double() * math.sqrt(case.v_dim) * limits.smallest_step(dtype)
    errors, allowed = _row_errors(data, results, expected), limit.out[queries] + underflow
    yield from _row_faults("out", data, errors, allowed)

    is_large = int(sees_keys.sum()) * case.share_of_hard_rows >= FEWEST_ROWS
    if is_large and eight_bit_products:
        if (sigmas := limits.SIGMAS * float((errors / allowed)[sees_keys].square().mean().sqrt())) > TYPICAL_SIGMAS:
            yield f"the error is {sigmas:.2f} times what the rounding of 8-bit products explains"
    elif is_large:
        contract = oracle.allowed_error(plain.attend(data, dtype).out[queries], expected)
        most = contract + float((underflow + limit.of_ties[queries]).norm())
        if (error := float(errors.norm())) > most:
            size = float(expected.norm())
            yield f"the relative L2 error is {error / size:.2e}, and the contract allows {most / size:.2e}"

    if case.lse:
        lse = results["lse"]
        errors = torch.where(lse == expected_lse, 0, (lse - expected_lse).abs())
        yield from _row_faults("lse", data, errors, limit.lse[queries].nan_to_num(posinf=0))
    yield from _blank_row_faults(after)
    if case.appends:
        yield from _append_faults(data, exact.inputs, after)


def _row_errors(data: Data, results: dict[str, Tensor], expected: Tensor) -> Tensor:
    """L2 errors. An output of 8 or 4 bits counts as the best result that would round to it."""
    out, of_scales = results["out"], torch.zeros_like(expected[..., 0])
    scale = 1 if data.out_scale is None else data.out_scale
    expected = expected * scale
    if data.case.output == "e4m3":
        out = _formats.nearest_to_e4m3(out, expected)
    if data.case.output == "nvfp4":
        out, of_scales = _formats.nearest_to_nvfp4(out, results["block_scales"], expected)
        of_scales = of_scales.amax(-1)
    return torch.maximum((out - expected).norm(dim=-1), of_scales) / scale


def _row_faults(name: str, data: Data, errors: Tensor, limits: Tensor) -> Iterator[str]:
    wrong = (~(errors <= limits)).nonzero().tolist()  # NaN is wrong too
    if wrong:
        queries = data.geometry.is_query.nonzero().tolist()
        first, last = ((*queries[query], head) for query, head in (wrong[0], wrong[-1]))
        query, head = wrong[0]
        yield (
            f"{name} is wrong in {len(wrong)} of {errors.numel()} rows, from (sequence, row, head) {first} to {last};"
            f" the first by {errors[query, head]:.2e}, where {limits[query, head]:.2e} is allowed"
        )


def _blank_row_faults(after: Call) -> Iterator[str]:
    blank = torch.ones(after.tensors["out"].shape[:-2], dtype=torch.bool)
    blank[after.query_rows] = False
    for name, x in after.outputs().items():
        if (x[blank] != (-math.inf if name == "lse" else 0)).any():
            yield f"{name} is not {'-inf' if name == 'lse' else 'zero'} in the rows that hold no query"


def _append_faults(data: Data, exact: plain.Inputs, after: Call) -> Iterator[str]:
    for name, writes in after.writes.items():
        half, pool = name[0], after.tensors[name]
        if name.endswith("_blocks"):
            continue
        stored = bits(pool)[writes.slots].view(pool.dtype)
        if data.case.has_nvfp4_cache:
            stored = _formats.decode_nvfp4(stored, after.tensors[f"{half}_blocks"][writes.slots])
        stored = stored.double().to(data.k.device, non_blocking=True)
        tokens = tuple(x.to(data.k.device, non_blocking=True) for x in writes.tokens)
        least, most = (x[tokens] for x in limits.stored_range(data, exact, half))
        if wrong := int((~((least <= stored) & (stored <= most))).sum()):
            yield f"{wrong} of {stored.numel()} elements appended to the {half.upper()} cache are wrong"
