"""foveal bench video --sparse: one race of block-sparse attention and Sol-Attn against sparse and dense peers."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import foveal
from foveal._tools.bench import timing
from foveal._tools.bench.contenders import Runner, installed_peers
from foveal._tools.bench.inputs import Inputs
from foveal._tools.bench.measure import Entrant, check_and_time
from foveal._tools.bench.workloads import Workload
from foveal_benchmarks.video_blocks import BLOCK, Blocks, SolBlocks, at_random, in_window

HEADS, DIM = 12, 128
GRID, WINDOW = (8, 8, 8), (3, 5, 5)  # in tiles of 4 x 4 x 4 tokens; the window holds 14.6% of them
SHARE, TAU = 0.15, 1.0
PEERS = "flex", "fa4", "fa3"
DENSE = "dense"


class Timed(NamedTuple):
    work: str
    contender: str
    kept: float  # the share of the blocks
    ms: float | None
    over_flex: float | None  # speedups, on the same blocks
    over_fa4: float | None
    over_dense_fa3: float | None
    error: float | None
    status: str
    note: str


def race(peers: Sequence[str], device: str, timer: timing.Timer) -> Iterator[Timed]:
    torch.manual_seed(0)
    tokens = BLOCK * math.prod(GRID)
    with timing.side_stream(device):
        inputs = Inputs(Workload(device, DENSE, 1, tokens, tokens, HEADS, HEADS, DIM, DIM, "none"), torch.bfloat16)
        keeps = {f"random-{size}": at_random(HEADS, tokens // size, SHARE) for size in (BLOCK, 2 * BLOCK)}
        keeps[f"window-{BLOCK}"] = in_window(HEADS, GRID, WINDOW)
        works = {work: Blocks(inputs.given, keep) for work, keep in keeps.items()}
        entrants = {
            (work, name): Entrant(partial(call, blocks), partial(blocks.error, in_eight_bits="int8" in name), 1)
            for work, blocks in works.items()
            for name, call in _ON_BLOCKS.items()
            if name in peers or name not in PEERS
        }
        works["sol"] = sol = SolBlocks(inputs.given, TAU)
        for name, precision in ("foveal", None), ("foveal int8", "int8"):
            call = partial(_foveal, sol, sparsity=foveal.Sol(TAU), precision=precision)
            entrants["sol", name] = Entrant(call, partial(sol.error, in_eight_bits=bool(precision)), 1)
        if "fa3" in peers:
            entrants[DENSE, "fa3"] = Entrant(partial(_fa3, inputs), inputs.error, 1)
        results = check_and_time({" ".join(key): entrant for key, entrant in entrants.items()}, device, timer)
        kept = {work: float(blocks.keep.float().mean()) for work, blocks in works.items()} | {DENSE: 1.0}

    def speedup(own: float | None, rival: str) -> float | None:
        theirs = results[rival].microseconds if rival in results else None
        return theirs / own if theirs and own else None

    for work, name in entrants:
        result = results[f"{work} {name}"]
        time, note = result.microseconds, result.note.partition("\n")[0]
        flex, fa4, fa3 = (speedup(time, rival) for rival in (f"{work} flex", f"{work} fa4", f"{DENSE} fa3"))
        yield Timed(work, name, kept[work], time and time / 1e3, flex, fa4, fa3, result.error, result.status, note)


def _foveal(blocks: Blocks, **options: Any) -> Runner:
    return lambda _: foveal.attention(*blocks.qkv, **options)


def _key_list(blocks: Blocks, precision: str | None = None) -> Runner:
    counts, indices = blocks.lists()
    indices = indices[..., : int(counts.max())].contiguous()
    key_list = foveal.KeyList(indices, rows=blocks.size, keys=blocks.size, counts=counts)
    return _foveal(blocks, key_list=key_list, precision=precision)


def _block_map(blocks: Blocks, precision: str | None = None) -> Runner:
    block_map = foveal.BlockMap(blocks.keep[None], rows=blocks.size, keys=blocks.size)
    return _foveal(blocks, block_map=block_map, precision=precision)


def _as_full_blocks(blocks: Blocks) -> tuple[Any, ...]:
    """Both peers take lists of the blocks that need a mask, here empty, and then of those that need none."""
    full = blocks.lists()
    return *map(torch.zeros_like, full), *full


def _flex(blocks: Blocks) -> Runner:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention  # slow to import

    counts, indices, full_counts, full_indices = _as_full_blocks(blocks)
    mask = BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, BLOCK_SIZE=blocks.size)
    # On an H100 the default tile has 128 rows and 8 warps, and a tile must divide a block.
    tile = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4} if blocks.size < 128 else None
    attend: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    qkv = [x.transpose(1, 2) for x in blocks.qkv]
    return lambda _: attend(*qkv, block_mask=mask, kernel_options=tile).transpose(1, 2)


def _fa4(blocks: Blocks) -> Runner:
    library = importlib.import_module("flash_attn.cute.interface")
    lists = library.BlockSparseTensorsTorch(*_as_full_blocks(blocks), block_size=(blocks.size, blocks.size))
    return lambda _: library.flash_attn_func(*blocks.qkv, block_sparse_tensors=lists)[0]


def _fa3(inputs: Inputs) -> Runner:
    if not (contender := installed_peers("cuda").get("fa3")):
        raise ImportError("FlashAttention-3 is not installed")
    return contender(inputs)


_ON_BLOCKS: dict[str, Callable[[Blocks], Runner]] = {
    "key_list": _key_list,
    "key_list int8": partial(_key_list, precision="int8"),
    "block_map": _block_map,
    "block_map int8": partial(_block_map, precision="int8"),
    "flex": _flex,
    "fa4": _fa4,
}
