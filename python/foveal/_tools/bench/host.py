"""foveal bench host: the host's time for one eager call on a GPU, through each entry point and through torch's SDPA."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import foveal
from foveal import flash_attn
from foveal._tools.bench import report, timing

SUITE = "host"
CALLS = 200  # in a burst. They fit in CUDA's queue of launches, so that the host never waits for the GPU.
SHAPES = {"decode": (1, 128), "prefill": (128, 128)}  # queries and keys
HEADS, DIM = 8, 64
COLUMNS = "shape", "call", "host_us", "of_sdpa"


add_arguments = timing.add_arguments


def run(args: argparse.Namespace) -> int:
    report.save_and_print(_rows(timing.require_gpu(), args.rounds, args.round_ms), COLUMNS, args.csv)
    return 0


def _rows(device: str, rounds: int, round_ms: float) -> Iterator[tuple[str, str, float, float]]:
    for shape, lengths in SHAPES.items():
        times = measure(calls_on(*lengths, device), device, rounds, round_ms)
        yield from ((shape, name, us, us / times["sdpa"]) for name, us in times.items())


def calls_on(q_len: int, kv_len: int, device: str) -> dict[str, Callable[[], object]]:
    """Each computes the same attention, from tensors in its own layout. The cached ones append too."""
    q, k, v = (torch.randn(1, n, HEADS, DIM, device=device, dtype=torch.bfloat16) for n in (q_len, kv_len, kv_len))
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    new_k, new_v = k[:, -q_len:].clone(), v[:, -q_len:].clone()
    lengths = q.new_full((1,), kv_len - q_len, dtype=torch.int32)
    cache = foveal.KVCache(k, v, lengths)
    return {
        "sdpa": partial(torch.nn.functional.scaled_dot_product_attention, *heads_first),
        "foveal.attention": partial(foveal.attention, q, k, v),
        "foveal.cached_attention": partial(foveal.cached_attention, q, new_k, new_v, cache, causal=False),
        "foveal.scaled_dot_product_attention": partial(foveal.scaled_dot_product_attention, *heads_first),
        "flash_attn_func": partial(flash_attn.flash_attn_func, q, k, v),
        "flash_attn_with_kvcache": partial(
            flash_attn.flash_attn_with_kvcache, q, k, v, new_k, new_v, cache_seqlens=lengths
        ),
    }


def measure(calls: dict[str, Callable[[], object]], device: str, rounds: int, round_ms: float) -> dict[str, float]:
    """The median microseconds until a call returns, with the GPU's queue emptied before every burst of them."""

    def burst(call: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize()
        begin = time.perf_counter()
        for _ in range(CALLS):
            call()
        return 1e6 * (time.perf_counter() - begin) / CALLS

    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in random.sample(list(calls.items()), len(calls)):
            end = time.perf_counter() + round_ms / 1e3
            times[name].append(burst(call))
            while time.perf_counter() < end:
                times[name].append(burst(call))
    return {name: statistics.median(each) for name, each in times.items()}
