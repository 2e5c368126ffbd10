"""Foveal's call for a step, with the arguments that its vLLM backend passes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

import foveal
from foveal._api._sweep import Call, Gpu, Kernel, kernels_of
from foveal._tools.bench.contenders import Runner, plain_of
from foveal_benchmarks.race.inputs import Blanks, Inputs
from foveal_benchmarks.race.step import Step

FOVEAL = "foveal"
PLAIN = plain_of(FOVEAL)


def steps_of(step: Step) -> dict[str, Step]:
    """By contender."""
    if not step.plain:
        return {FOVEAL: step}
    return {FOVEAL: step, PLAIN: replace(step.plain, bound=step.bound, device=step.device)}


def calls_of(inputs: Inputs) -> list[Call]:
    """One for each copy of the cache."""
    step, layer = inputs.step, inputs.step.layer
    scale = 1.0 if layer.fp8 else None
    keywords = {"q_offsets": inputs.q_offsets, "max_q_len": step.q_len, "max_kv_len": step.max_kv_len}
    keywords |= {"causal": True, "window": layer.window, "softcap": layer.softcap}
    caches = (
        foveal.KVCache(
            k, v, inputs.lengths, page_table=inputs.page_table, lengths_include_new=True, k_scale=scale, v_scale=scale
        )
        for k, v in inputs.pools
    )
    if step.with_prefixes:
        keywords["prefixes"] = inputs.prefixes()
    if not layer.selected:
        return [Call(inputs.q, None, None, cache, keywords) for cache in caches]
    lists = (foveal.KeyList(each.view(-1, 1, step.q_len, layer.selected), slots=True) for each in inputs.selections)
    return [
        Call(inputs.q, None, None, cache, keywords | {"causal": False, "key_list": key_list})
        for cache, key_list in zip(caches, lists, strict=True)
    ]


def prepare(inputs: Inputs) -> Runner:
    attend: Callable[..., Tensor] = foveal.cached_attention
    calls = [partial(attend, *operands, **keywords) for *operands, keywords in calls_of(inputs)]
    return lambda copy: calls[copy]()


def kernels_for(steps: Iterable[Step], gpu: Gpu) -> set[Kernel]:
    kernels: set[Kernel] = set()
    for own in (each for step in steps for each in steps_of(step).values()):
        with suppress(ValueError):  # the race meets a refusal again, and records the reason
            kernels |= kernels_of(calls_of(Blanks(own)), gpu, with_smaller=False)
    return kernels
