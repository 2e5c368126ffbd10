"""foveal bench adapters: the GPU's time for a call through each adapter, over that of the native call."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import foveal
from foveal import flash_attn
from foveal._tools.bench import report, timing

MOST_DIFFERENCE = 0.01  # in relative L2, between two results in bfloat16
CAPTURES = 5  # of each call, since two graphs of the same short kernel can differ by 15%


class Shape(NamedTuple):
    """Causal attention: a whole prompt, or one token that sees every key."""

    batch: int
    queries: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128


SHAPES = {
    "prefill-small": Shape(1, 256, 256),
    "prefill-large": Shape(2, 4096, 4096),
    "decode-small": Shape(1, 1, 512),
    "decode-large": Shape(32, 1, 4096),
}


class Pair(NamedTuple):
    """Two calls whose results have the same shape."""

    native: Callable[[], Tensor]
    adapter: Callable[[], Tensor]


class Row(NamedTuple):
    name: str
    native_us: float
    adapter_us: float
    of_native: float
    difference: float
    agrees: bool


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _like_sdpa(function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return function(*_heads_first(q, k, v), is_causal=q.shape[1] > 1, enable_gqa=True).transpose(1, 2)


def _against_causal(adapter: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(foveal.attention, q, k, v, causal=True), partial(adapter, q, k, v))


def _varlen(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    queries, keys = q.shape[1], k.shape[1]
    sequences = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    q_offsets, kv_offsets = sequences * queries, sequences * keys
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    packing: dict[str, Any] = {"q_offsets": q_offsets, "kv_offsets": kv_offsets}
    return Pair(
        partial(foveal.attention, q, k, v, causal=True, max_q_len=queries, max_kv_len=keys, **packing),
        partial(flash_attn.flash_attn_varlen_func, q, k, v, q_offsets, kv_offsets, queries, keys, causal=True),
    )


def _kvcache(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Both append the same tokens to the same slots, again and again."""
    (batch, queries, _, dim), keys = q.shape, k.shape[1]
    new_k, new_v = k[:, -queries:].clone(), v[:, -queries:].clone()
    lengths = q.new_full((batch,), keys - queries, dtype=torch.int32)
    angles = torch.outer(torch.arange(keys), 1e4 ** -torch.arange(0, 1, 2 / dim)).to(q.device)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    rope, cache = foveal.Rope(torch.stack([cos, sin], -1).float()), foveal.KVCache(k, v, lengths)
    arguments = q, k, v, new_k, new_v, cos, sin, lengths
    return Pair(
        partial(foveal.cached_attention, q, new_k, new_v, cache, rope=rope),
        partial(flash_attn.flash_attn_with_kvcache, *arguments, causal=True, rotary_interleaved=False),
    )


def _transformers(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """The mask is made once for all layers of a model, and so outside the timing."""
    import transformers

    import foveal.transformers  # noqa: F401

    (batch, queries, *_), keys = q.shape, k.shape[1]
    make_mask, attend = transformers.AttentionMaskInterface()["foveal"], transformers.AttentionInterface()["foveal"]
    mask, layer = make_mask(batch, queries, keys, keys - queries, device=q.device), nn.Module()
    return _against_causal(lambda *qkv: attend(layer, *_heads_first(*qkv), mask)[0], q, k, v)


def _diffusers(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Cross attention with no projections, which would hide the adapter's cost. The module divides its result."""
    from diffusers.models.attention_processor import Attention

    from foveal.diffusers import enable

    _, _, heads, dim = k.shape
    module: Any = Attention(query_dim=1, heads=heads, dim_head=dim)
    module.to_q = module.to_k = module.to_v = module.to_out[0] = nn.Identity()
    q = q[:, :, :heads].contiguous()
    return Pair(
        lambda: foveal.attention(q, k, k).flatten(2) / module.rescale_output_factor,
        partial(enable(module.eval()), q.flatten(2), k.flatten(2)),
    )


def _compiled(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    from foveal.compile import report as findings_of

    def model(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _like_sdpa(F.scaled_dot_product_attention, q, k, v)

    compiled = torch.compile(model, backend="foveal", fullgraph=True, dynamic=False)
    with findings_of() as findings:
        compiled(q, k, v)
    if not all(finding.replaced for finding in findings):
        raise ValueError(f"the compile pass left SDPA in place: {findings}")
    return _against_causal(compiled, q, k, v)


ADAPTERS: dict[str, Callable[[Tensor, Tensor, Tensor], Pair]] = {
    "sdpa": partial(_against_causal, partial(_like_sdpa, foveal.scaled_dot_product_attention)),
    "flash_attn_func": partial(_against_causal, partial(flash_attn.flash_attn_func, causal=True)),
    "flash_attn_varlen_func": _varlen,
    "flash_attn_with_kvcache": _kvcache,
    "transformers": _transformers,
    "diffusers": _diffusers,
    "compile": _compiled,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", help="patterns of rows' names, such as 'flash*decode*' (default: all)")
    timing.add_arguments(parser)
    parser.set_defaults(round_ms=10)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any adapter disagrees with the native call."""
    cases = {f"{adapter}-{shape}": (adapter, shape) for adapter in ADAPTERS for shape in SHAPES}
    for pattern in args.rows:
        if not any(fnmatchcase(name, pattern) for name in cases):
            raise ValueError(f"no row matches {pattern!r}; use a row such as {next(iter(cases))}")
    cases = {name: case for name, case in cases.items() if any(fnmatchcase(name, x) for x in args.rows or ["*"])}
    device, timer = timing.require_gpu(), timing.Timer(args.rounds, args.round_ms)
    rows = report.save_and_print(measure(cases, device, timer), Row._fields, args.csv)
    worst = max(rows, key=lambda row: row.of_native)
    print(f"the slowest, {worst.name}, takes {worst.of_native:.3f} of the native call's time")
    return 0 if all(row.agrees for row in rows) else 1


def _operands(shape: Shape, device: str) -> list[Tensor]:
    sizes = (shape.queries, shape.heads), (shape.keys, shape.kv_heads), (shape.keys, shape.kv_heads)
    return [torch.randn(shape.batch, *size, shape.dim, dtype=torch.bfloat16, device=device) for size in sizes]


def measure(cases: dict[str, tuple[str, str]], device: str, timer: timing.Timer) -> Iterator[Row]:
    """`cases` has the adapter and the shape of each row."""
    torch.manual_seed(0)
    operands = {name: _operands(shape, device) for name, shape in SHAPES.items()}
    pairs = {name: ADAPTERS[adapter](*operands[shape]) for name, (adapter, shape) in cases.items()}
    with ThreadPoolExecutor(2 * len(pairs)) as pool:  # so that kernels compile side by side
        list(pool.map(lambda call: call(), [call for pair in pairs.values() for call in pair]))

    for name, pair in pairs.items():
        expected, found = (call().float() for call in pair)
        difference = float((found - expected).norm() / expected.norm())
        times = [timer.time_calls(pair._asdict(), device) for _ in range(CAPTURES)]
        native, adapter = (statistics.median(each[side] for each in times) for side in Pair._fields)
        yield Row(name, native, adapter, adapter / native, difference, difference <= MOST_DIFFERENCE)
