"""A video transformer: a whole block on one GPU, and its attention shared out among many."""

import argparse
import csv
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._tools.bench import timing
from foveal._tools.bench.measure import COMPILING_THREADS, side_stream
from foveal._tools.bench.ranks import LoneRank, Shape, in_turn

SUITES = "video", "scaling"


class Sizes(NamedTuple):
    heads: int
    hidden: int  # of the feed-forward network
    tokens: int = 32760  # 81 frames of 480 x 832
    text_tokens: int = 512
    dim: int = 128


MODELS = {"wan-1.3b": Sizes(heads=12, hidden=8960), "wan-14b": Sizes(heads=40, hidden=13824)}
SHARED_OUT = MODELS["wan-14b"]

IN_TURN: list[Shape] = [(2, 2, 1), (3, 3, 1), (4, 1)]
SCALED: list[Shape] = [
    *[(2,), (2, 1)],
    *[(4,), (4, 1), (2, 2, 1)],
    *[(8,), (8, 1), (2, 4, 1)],
    *[(16, 1), (4, 4, 1), (2, 8)],
    *[(32, 1), (4, 8, 1), (4, 8), (2, 2, 8)],
    *[(72, 1), (9, 8, 1), (9, 8), (3, 3, 8)],
]

# From a 16-bit result, in relative L2. The second is the limit of 8 bits against float64.
MOST_DIFFERENCE = {None: 0.01, "8bit": 0.045}

# What predictions assume: the nominal bytes per millisecond that one GPU sends, and the delay of any transfer.
NVLINK, NETWORK, LATENCY_MS = 450e6, 50e6, 0.02
NODE = 8  # GPUs


class Timed(NamedTuple):
    name: str
    ms: float
    of_first: float  # the time over that of the first row of its group
    difference: float
    agrees: bool

    def __str__(self) -> str:
        return (
            f"{self.name:<32}{self.ms:8.2f}{self.of_first:10.3f}{self.difference:12.1e}{'  wrong' * (not self.agrees)}"
        )


class Predicted(NamedTuple):
    name: str
    gpus: int
    kernels_ms: float
    sent_mb: float
    speedup_on_nvlink: float
    speedup_across_nodes: float

    def __str__(self) -> str:
        return "{:<32}{:5}{:12.3f}{:9.0f}{:9.1f}x{:13.1f}x".format(*self)


Race = Callable[[Mapping[str, Callable[[int], Any]]], dict[str, float]]


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any result is wrong."""
    race = partial(race_on, "cuda", args.rounds, args.round_ms)
    agree = True
    with args.csv.open("w", newline="") as file:
        writer = csv.writer(file)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        if "scaling" in args.rows:
            print(f"{'':<37}{'measured':>12}{'':9}{'predicted speed-up':>24}")
            print(f"{'':<32}{'GPUs':>5}{'kernels, ms':>12}{'sent, MB':>9}{'NVLink':>10}{f'nodes of {NODE}':>14}")
            rows = list(predict(SCALED, SHARED_OUT, "cuda", race))
            writer.writerows([Predicted._fields, *rows])
            print(*rows, sep="\n")
        else:
            print(f"{'':<32}{'ms':>8}{'of first':>10}{'difference':>12}")
            writer.writerow(Timed._fields)
            groups = [time_block(name, sizes, "cuda", race) for name, sizes in MODELS.items()]
            groups += [time_ranks(IN_TURN, precision, SHARED_OUT, "cuda", race) for precision in MOST_DIFFERENCE]
            for group in groups:
                for row in group:
                    agree &= row.agrees
                    writer.writerow(row)
                    print(row, flush=True)
                print()
    print(f"Wrote {args.csv}.")
    return 0 if agree else 1


def race_on(device: str, rounds: int, round_ms: float, runners: Mapping[str, Callable[[int], Any]]) -> dict[str, float]:
    """Milliseconds a call."""
    torch.get_device_module(device).synchronize()
    with side_stream(device):
        for runner in runners.values():
            runner(0)
        laps = {name: timing.lap_of(runner, 1, device) for name, runner in runners.items()}
        return {name: us / 1e3 for name, us in timing.race(laps, device, rounds, round_ms).items()}


def _rows(prefix: str, times: dict[str, float], results: dict[str, Tensor], exact: Tensor) -> Iterator[Timed]:
    first = next(iter(times.values()))
    for name, ms in times.items():
        difference = float((results[name].float() - exact.float()).norm() / exact.float().norm())
        limit = MOST_DIFFERENCE["8bit" if "8bit" in prefix + name else None]
        yield Timed(f"{prefix} {name}", ms, ms / first, difference, difference <= limit)


# One block


Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.heads * sizes.dim, sizes.heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.q_norm, self.k_norm = (nn.RMSNorm(width, eps=1e-6) for _ in range(2))

    def forward(self, attention: Attention, x: Tensor, context: Tensor, turns: Tensor | None = None) -> Any:
        projections = self.q_norm(self.q(x)), self.k_norm(self.k(context)), self.v(context)
        q, k, v = (each.unflatten(2, (self.heads, -1)) for each in projections)
        if turns is not None:
            q, k = _rotated(q, turns), _rotated(k, turns)
        return self.out(attention(q, k, v).flatten(2))


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(torch.unflatten(x.float(), 3, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).to(x.dtype)


class Block(nn.Module):
    """Wan's: self attention with RoPE, cross attention to text and a feed-forward network, under a timestep's gates."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.heads * sizes.dim
        self.video, self.text, self.text_norm = _Attention(sizes), _Attention(sizes), nn.LayerNorm(width)
        self.network = nn.Sequential(nn.Linear(width, sizes.hidden), nn.GELU("tanh"), nn.Linear(sizes.hidden, width))

    def forward(self, attention: Attention, x: Tensor, text: Tensor, turns: Tensor, modulation: Tensor) -> Any:
        def normed(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)

        inputs = normed(x, *modulation[:2])
        x = x.addcmul(self.video(attention, inputs, inputs, turns), modulation[2])
        x = x + self.text(attention, self.text_norm(x), text)
        return x.addcmul(self.network(normed(x, *modulation[3:5])), modulation[5])


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _sdpa_on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return _sdpa(q, k, v)


def time_block(model: str, sizes: Sizes, device: str, race: Race) -> Iterator[Timed]:
    torch.manual_seed(0)
    width = sizes.heads * sizes.dim
    with torch.device(device):
        block = Block(sizes).bfloat16().requires_grad_(False)
        x, text = (torch.randn(1, tokens, width).bfloat16() for tokens in (sizes.tokens, sizes.text_tokens))
        turns = torch.exp(2j * math.pi * torch.rand(sizes.tokens, 1, sizes.dim // 2))
        modulation = torch.randn(6, width).bfloat16()

    attentions: dict[str, Attention] = {"sdpa": _sdpa}
    if device == "cuda":
        attentions["sdpa, cuDNN"] = partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION)
    attentions |= {"foveal": foveal.attention, "foveal 8bit": partial(foveal.attention, precision="8bit")}

    def step(attention: Attention, _: int) -> Any:
        return block(attention, x, text, turns, modulation)

    runners = {name: partial(step, attention) for name, attention in attentions.items()}
    added = {name: runner(0).float() - x for name, runner in runners.items()}  # x itself would hide a difference
    yield from _rows(model, race(runners), added, added["sdpa"])


# Many ranks


def name_of(shape: Shape) -> str:
    *outer, ulysses = shape
    parts = [f"{('ring', 'attention2d')[len(outer) - 1]} {'x'.join(map(str, outer))}"] if outer else []
    return ", ".join(parts + [f"ulysses {ulysses}"] * (ulysses > 1))


def _operands(sizes: Sizes, device: str) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    return torch.randn(3, 1, sizes.tokens, sizes.heads, sizes.dim, dtype=torch.bfloat16, device=device).unbind()


def time_ranks(shapes: list[Shape], precision: Any, sizes: Sizes, device: str, race: Race) -> Iterator[Timed]:
    """The sum of all ranks' times, without their transfers, against one call."""
    qkv = _operands(sizes, device)

    def run_all(ranks: list[LoneRank], _: int) -> None:
        for rank in ranks:
            rank()

    runners: dict[str, Callable[[int], Any]] = {"one call": lambda _: foveal.attention(*qkv, precision=precision)}
    results = {"one call": runners["one call"](0)}
    for shape in shapes:
        ranks = [LoneRank(shape, rank, *qkv, precision=precision) for rank in range(math.prod(shape))]
        runners[name_of(shape)] = partial(run_all, ranks)
        results[name_of(shape)] = in_turn(shape, *qkv, precision=precision)
    yield from _rows(precision or "bfloat16", race(runners), results, foveal.attention(*qkv))


def predict(shapes: list[Shape], sizes: Sizes, device: str, race: Race) -> Iterator[Predicted]:
    """Times the first rank, whose run is the longest, and adds what its transfers should take."""
    qkv = _operands(sizes, device)
    ranks = {name_of(shape): LoneRank(shape, 0, *qkv) for shape in shapes}
    with ThreadPoolExecutor(COMPILING_THREADS) as pool:  # so that kernels compile side by side
        list(pool.map(LoneRank.__call__, ranks.values()))
    times = race({"one call": lambda _: foveal.attention(*qkv), **ranks})

    whole = times["one call"]
    yield Predicted("one call", 1, whole, 0, 1, 1)
    for shape, (name, rank) in zip(shapes, ranks.items(), strict=True):
        sent = [axis.sent_bytes for axis in rank.axes]
        on_nvlink, across_nodes = (whole / predicted_ms(shape, times[name], sent, n) for n in (math.prod(shape), NODE))
        yield Predicted(name, math.prod(shape), times[name], sum(map(sum, sent)) / 1e6, on_nvlink, across_nodes)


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
