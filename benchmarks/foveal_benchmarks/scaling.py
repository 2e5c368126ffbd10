"""foveal bench scaling: times one rank of a video model's attention on 2 to 72 GPUs, and predicts the speed-up."""

import argparse
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import foveal
from foveal._tools.bench import report, timing
from foveal._tools.bench.measure import COMPILING_THREADS
from foveal_benchmarks.ranks import LoneRank, Shape, name_of
from foveal_benchmarks.video import DISTRIBUTED, Sizes, operands

SCALED: list[Shape] = [
    *[(2,), (2, 1)],
    *[(4,), (4, 1), (2, 2, 1)],
    *[(8,), (8, 1), (2, 4, 1)],
    *[(16, 1), (4, 4, 1), (2, 8)],
    *[(32, 1), (4, 8, 1), (4, 8), (2, 2, 8)],
    *[(72, 1), (9, 8, 1), (9, 8), (3, 3, 8)],
]

# What predictions assume: the nominal bytes per millisecond that one GPU sends, and the delay of any transfer.
NVLINK, NETWORK, LATENCY_MS = 450e6, 50e6, 0.02
NODE = 8  # GPUs


class Predicted(NamedTuple):
    name: str
    gpus: int
    kernels_ms: float
    sent_mb: float
    speedup_on_nvlink: float
    speedup_across_nodes: float


add_arguments = timing.add_arguments


def run(args: argparse.Namespace) -> int:
    rows = predict(SCALED, DISTRIBUTED, timing.require_gpu(), timing.Timer(args.rounds, args.round_ms))
    report.save_and_print(rows, Predicted._fields, args.csv)
    print(f"Only kernels_ms is measured. The speedups are predictions, with {NODE} GPUs in a node.")
    return 0


def predict(shapes: list[Shape], sizes: Sizes, device: str, timer: timing.Timer) -> Iterator[Predicted]:
    """Times the first rank, whose share of the tokens is the longest, and adds what its transfers should take."""
    qkv = operands(sizes, device)
    ranks = {name_of(shape): LoneRank(shape, 0, *qkv) for shape in shapes}
    with ThreadPoolExecutor(COMPILING_THREADS) as pool:  # so that kernels compile side by side
        list(pool.map(LoneRank.__call__, ranks.values()))
    times = timer.time_calls({"one call": lambda: foveal.attention(*qkv), **ranks}, device)

    whole = times["one call"] / 1e3
    yield Predicted("one call", 1, whole, 0, 1, 1)
    for shape, (name, rank) in zip(shapes, ranks.items(), strict=True):
        ms, sent = times[name] / 1e3, [axis.sent_bytes for axis in rank.axes]
        on_nvlink, across_nodes = (whole / predicted_ms(shape, ms, sent, n) for n in (math.prod(shape), NODE))
        yield Predicted(name, math.prod(shape), ms, sum(map(sum, sent)) / 1e6, on_nvlink, across_nodes)


def predicted_ms(shape: Shape, kernels_ms: float, sent_bytes: list[list[int]], node: int) -> float:
    """An axis that leaves a node runs wholly at the network's speed. Only a ring's transfers overlap the kernels."""
    transfers_ms = []
    for axis, transfers in enumerate(sent_bytes):
        stays_in_node = math.prod(shape) <= node or node % math.prod(shape[axis:]) == 0
        transfers_ms.append(sum(LATENCY_MS + size / (NVLINK if stays_in_node else NETWORK) for size in transfers))
    if len(shape) == 2:
        step_ms = kernels_ms / shape[0]
        return max(kernels_ms, transfers_ms[0] + step_ms) + transfers_ms[1]
    return kernels_ms + sum(transfers_ms)
