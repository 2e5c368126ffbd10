"""foveal bench generate: the wall-clock time of a whole `generate` call, fused, against transformers' SDPA."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from foveal._tools import flags
from foveal._tools.bench import models, report, timing

MODELS = "llama3.2-1b", "qwen3-0.6b", "gemma3-1b"
SIZES = (1, 200), (8, 3000)  # sequences, and the tokens of each prompt


class Case(NamedTuple):
    model: str
    batch: int
    prompt: int

    @property
    def name(self) -> str:
        return f"{self.model}-b{self.batch}-{self.prompt}"


CASES = [Case(model, *size) for model in MODELS for size in SIZES]


class Sides(NamedTuple):
    """The calls of one case, warmed up."""

    calls: dict[str, Callable[[], Any]]
    difference: float  # between the logits of the fused model and of SDPA, in the last step with the same history


Prepared: TypeAlias = dict[Case, Sides]


class Row(NamedTuple):
    name: str
    sdpa_ms: float
    fused_ms: float
    speedup: float
    compiled_ms: float | None
    over_compiled: float | None
    difference: float
    agrees: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", help="patterns of rows' names, such as 'qwen3*' (default: all)")
    add("--compile", action="store_true", help="also time transformers' compiled static cache, which takes minutes")
    add("--new-tokens", type=flags.positive, default=128, help="of each call (default: %(default)s)")
    add("--rounds", type=flags.positive, default=3, help="of which the median counts (default: %(default)s)")
    add("--csv", type=Path, default=Path("foveal-bench.csv"), help="where results go (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if the fused model disagrees with SDPA in any case."""
    for pattern in args.rows:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            raise ValueError(f"no row matches {pattern!r}; use a row such as {CASES[0].name}")
    cases = [case for case in CASES if any(fnmatchcase(case.name, pattern) for pattern in args.rows or ["*"])]
    device = timing.require_gpu()

    def rows() -> Iterator[Row]:
        for model in dict.fromkeys(case.model for case in cases):
            own = [case for case in cases if case.model == model]
            yield from measure(prepare(own, device, args.new_tokens, args.compile), device, args.rounds)

    return 0 if all(row.agrees for row in report.save_and_print(rows(), Row._fields, args.csv)) else 1


def prepare(cases: Sequence[Case], device: str, new_tokens: int = 128, compiled: bool = False) -> Prepared:
    """Builds the sides of the cases' models, and calls each once."""
    torch.manual_seed(0)
    pairs = {name: models.plain_and_fused(name, device) for name in dict.fromkeys(case.model for case in cases)}
    prepared = {}
    for case in cases:
        plain, fused = pairs[case.model]
        plain.generation_config.eos_token_id = fused.generation_config.eos_token_id = None  # so no call ends early
        tokens = torch.randint(plain.config.vocab_size, (case.batch, case.prompt), device=device)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": new_tokens}
        calls: dict[str, Callable[[], Any]] = {
            "sdpa": partial(plain.generate, **inputs),
            "fused": partial(fused.generate, **inputs),
        }
        difference = _difference(calls["sdpa"], calls["fused"])
        if compiled:  # transformers keeps one static cache on a model, so each case has a model of its own
            own = models.plain_model(case.model, device)
            own.load_state_dict(plain.state_dict(), assign=True)
            own.generation_config.eos_token_id = None
            calls["compiled"] = partial(own.generate, **inputs, cache_implementation="static")
            calls["compiled"]()
        prepared[case] = Sides(calls, difference)
    return prepared


def _difference(*calls: Callable[..., Any]) -> float:
    """Random weights give near ties, so two right models soon choose different tokens."""
    expected, found = (call(output_logits=True, return_dict_in_generate=True) for call in calls)
    steps = len(expected.logits)
    alike = (expected.sequences == found.sequences)[:, -steps:].cumprod(1).sum(1).clamp(max=steps - 1).tolist()
    theirs, ours = (torch.stack([x.logits[step][row] for row, step in enumerate(alike)]) for x in (expected, found))
    return float((ours - theirs).norm() / theirs.norm())


def measure(prepared: Prepared, device: str, rounds: int = 3) -> Iterator[Row]:
    """Times the sides of each case in interleaved rounds."""
    synchronize = torch.get_device_module(device).synchronize
    for case, (calls, difference) in prepared.items():
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(rounds):
            for name, call in random.sample(list(calls.items()), len(calls)):
                synchronize()
                begin = time.perf_counter()
                call()
                synchronize()
                times[name].append(1e3 * (time.perf_counter() - begin))
        ms = {name: statistics.median(each) for name, each in times.items()}
        sdpa, fused, compiled = ms["sdpa"], ms["fused"], ms.get("compiled")
        over_compiled = None if compiled is None else compiled / fused
        agrees = difference <= models.MOST_DIFFERENCE
        yield Row(case.name, sdpa, fused, sdpa / fused, compiled, over_compiled, difference, agrees)
