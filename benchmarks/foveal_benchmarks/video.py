"""foveal bench video: a block of a video transformer on one GPU, and its attention divided among several ranks."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._tools.bench import report, timing
from foveal_benchmarks import video_sparse
from foveal_benchmarks.ranks import LoneRank, Shape, name_of


class Sizes(NamedTuple):
    heads: int
    hidden: int  # of the feed-forward network
    tokens: int = 32760  # 81 frames of 480 x 832
    text_tokens: int = 512
    dim: int = 128


MODELS = {"wan-1.3b": Sizes(heads=12, hidden=8960), "wan-14b": Sizes(heads=40, hidden=13824)}
DISTRIBUTED = MODELS["wan-14b"]

SOL = "foveal 8bit Sol"
IN_TURN: list[Shape] = [(2, 2, 1), (3, 3, 1), (4, 1)]

# From a 16-bit result, in relative L2. The second is the limit of 8 bits against float64.
MOST_DIFFERENCE = {None: 0.01, "8bit": 0.045}


class Timed(NamedTuple):
    name: str
    ms: float
    of_first: float  # the time over that of the first row of its group
    difference: float | None = None  # ranks are timed on stand-ins for what they receive, so only tests check them
    agrees: bool | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sparse", action="store_true", help="race block-sparse attention and Sol-Attn instead")
    parser.add_argument("--peers", nargs="*", choices=video_sparse.PEERS, help="of that race (default: all)")
    timing.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any result is wrong, or if a contender of the sparse race is missing or fails."""
    if args.peers is not None and not args.sparse:
        raise ValueError("--peers applies only to the sparse race; add --sparse, or leave the flag out")
    device, timer = timing.require_gpu(), timing.Timer(args.rounds, args.round_ms)
    if args.sparse:
        raced = video_sparse.race(video_sparse.PEERS if args.peers is None else args.peers, device, timer)
        return int(
            any(row.status != "ok" for row in report.save_and_print(raced, video_sparse.Timed._fields, args.csv))
        )
    groups = [time_block(name, sizes, device, timer) for name, sizes in MODELS.items()]
    groups += [time_ranks(IN_TURN, precision, DISTRIBUTED, device, timer) for precision in MOST_DIFFERENCE]
    rows = report.save_and_print(chain(*groups), Timed._fields, args.csv)
    return 1 if any(row.agrees is False for row in rows) else 0


# One block


Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.heads * sizes.dim, sizes.heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.q_norm, self.k_norm = (nn.RMSNorm(width, eps=1e-6) for _ in range(2))

    def forward(self, attention: Attention, x: Tensor, context: Tensor, rotations: Tensor | None = None) -> Any:
        projections = self.q_norm(self.q(x)), self.k_norm(self.k(context)), self.v(context)
        q, k, v = (each.unflatten(2, (self.heads, -1)) for each in projections)
        if rotations is not None:
            q, k = _rotated(q, rotations), _rotated(k, rotations)
        return self.out(attention(q, k, v).flatten(2))


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(torch.unflatten(x.float(), 3, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(3).to(x.dtype)


class Block(nn.Module):
    """Wan's block: self attention with RoPE, cross attention to text, and a feed-forward network."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.heads * sizes.dim
        self.video, self.text, self.text_norm = _Attention(sizes), _Attention(sizes), nn.LayerNorm(width)
        self.network = nn.Sequential(nn.Linear(width, sizes.hidden), nn.GELU("tanh"), nn.Linear(sizes.hidden, width))

    def forward(self, attention: Attention, x: Tensor, text: Tensor, rotations: Tensor, modulation: Tensor) -> Any:
        def normed(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)

        inputs = normed(x, *modulation[:2])
        x = x.addcmul(self.video(attention, inputs, inputs, rotations), modulation[2])
        x = x + self.text(attention, self.text_norm(x), text)
        return x.addcmul(self.network(normed(x, *modulation[3:5])), modulation[5])


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _sdpa_on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return _sdpa(q, k, v)


def _sol(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In self attention only. It is approximate, so `--sparse` checks it against its own rule."""
    sparsity = foveal.Sol(video_sparse.TAU) if q.shape == k.shape else None
    out: Tensor = foveal.attention(q, k, v, precision="8bit", sparsity=sparsity)
    return out


def time_block(model: str, sizes: Sizes, device: str, timer: timing.Timer) -> Iterator[Timed]:
    torch.manual_seed(0)
    width = sizes.heads * sizes.dim
    with torch.device(device):
        block = Block(sizes).bfloat16().requires_grad_(False)
        x, text = (torch.randn(1, tokens, width).bfloat16() for tokens in (sizes.tokens, sizes.text_tokens))
        rotations = torch.exp(2j * math.pi * torch.rand(sizes.tokens, 1, sizes.dim // 2))
        modulation = torch.randn(6, width).bfloat16()

    attentions: dict[str, Attention] = {"sdpa": _sdpa}
    if device == "cuda":
        attentions["sdpa, cuDNN"] = partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION)
    attentions |= {"foveal": foveal.attention, "foveal 8bit": partial(foveal.attention, precision="8bit"), SOL: _sol}

    runners = {
        name: partial(block, attention, x, text, rotations, modulation) for name, attention in attentions.items()
    }
    added = {name: runner().float() - x for name, runner in runners.items()}  # x itself would hide a difference
    times = timer.time_calls(runners, device)
    for name, microseconds in times.items():
        difference = float((added[name] - added["sdpa"]).norm() / added["sdpa"].norm())
        agrees = None if name == SOL else difference <= MOST_DIFFERENCE["8bit" if "8bit" in name else None]
        yield Timed(f"{model} {name}", microseconds / 1e3, microseconds / times["sdpa"], difference, agrees)


# Many ranks


def operands(sizes: Sizes, device: str) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    return torch.randn(3, 1, sizes.tokens, sizes.heads, sizes.dim, dtype=torch.bfloat16, device=device).unbind()


def time_ranks(shapes: list[Shape], precision: Any, sizes: Sizes, device: str, timer: timing.Timer) -> Iterator[Timed]:
    """The sum of all ranks' times, without their transfers, against one call."""
    qkv = operands(sizes, device)

    def run_all(ranks: list[LoneRank]) -> None:
        for rank in ranks:
            rank()

    runners: dict[str, Callable[[], Any]] = {"one call": lambda: foveal.attention(*qkv, precision=precision)}
    for shape in shapes:
        ranks = [LoneRank(shape, rank, *qkv, precision=precision) for rank in range(math.prod(shape))]
        runners[name_of(shape)] = partial(run_all, ranks)
    times = timer.time_calls(runners, device)
    for name, microseconds in times.items():
        yield Timed(f"{precision or 'bfloat16'} {name}", microseconds / 1e3, microseconds / times["one call"])
