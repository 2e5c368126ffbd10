"""How often pretrained models defeat the fixed softmax reference of Hopper's prefill, and what that costs.

    python -m foveal._tools.bench.overflows count    # on a CPU. It downloads three models.
    python -m foveal._tools.bench.overflows time     # on an H100

`count` models the rule of kernels/prefill/softmax.cuh and kernels/hopper/steps_16_bit.cuh at head size 64.
"""

import argparse
import math
from collections import Counter
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import foveal
from foveal._tools.bench import timing
from foveal._tools.bench.contenders import Runner
from foveal._tools.bench.measure import side_stream

TILE_KEYS, WARP_ROWS, PIECE_ROWS = 128, 16, 192
FAR = 1024  # octaves of a reference, past which its warp keeps a running maximum
MOST_SUM, MOST_FLOAT16_SUM, SHRUNK_OCTAVES = 2.0**90, 2.0**15, 12
DTYPES = torch.bfloat16, torch.float16
TOKENS = {"HuggingFaceTB/SmolLM2-135M": 2048, "openai-community/gpt2": 1024, "facebook/dinov2-small": 1370}
TIMED_SHAPES = (4, 4096, 32), (1, 1024, 12)  # one that fills the GPU, and GPT-2's, whose pieces all run at once


def count(q: Tensor, k: Tensor, scale: float, causal: bool) -> tuple[Counter[str], float]:
    """What befalls [heads, tokens, channels], and the most octaves by which a score passes its first reference."""
    heads, tokens, _ = q.shape
    pieces = math.ceil(tokens / PIECE_ROWS)
    rows = torch.arange(pieces * PIECE_ROWS)[:, None]
    queries = pad(q.float(), (0, 0, 0, len(rows) - tokens)) * (scale / math.log(2))
    sums = torch.zeros(heads, len(rows), 4)  # of the four threads that share a row
    events = Counter({"pieces": heads * pieces})

    def by_warp(flags: Tensor) -> Tensor:
        return flags.view(heads, len(rows) // WARP_ROWS, -1).any(-1)

    for first in range(0, tokens, TILE_KEYS):
        keys = first + torch.arange(TILE_KEYS)
        scores = queries @ k[:, keys.clamp(max=tokens - 1)].float().mT
        scores.masked_fill_((keys >= tokens) | (causal & (keys > rows)), -math.inf)
        if first == 0:
            reference = highest = first_reference = scores.amax(-1, keepdim=True)
            far = by_warp(reference.abs() > FAR)
        highest = torch.maximum(highest, scores.amax(-1, keepdim=True))
        sums += (scores - reference).exp2().view(heads, len(rows), -1, 4, 2).sum((2, 4))
        events["steps"] += heads * math.ceil((tokens - causal * first) / WARP_ROWS)
        if q.dtype == torch.float16:
            shrinks = by_warp(sums > MOST_FLOAT16_SUM) & ~far
            octaves = (sums.sum(-1, keepdim=True).log2() - SHRUNK_OCTAVES).clamp(min=0)
            octaves = octaves.where(shrinks.repeat_interleave(WARP_ROWS, 1)[..., None], 0)
            reference, sums = reference + octaves, sums * (-octaves).exp2()
            events["shrunk"] += int(shrinks.sum())

    overflowed = by_warp(~(sums.view(heads, -1, 2, 8, 4).sum(2) < MOST_SUM)) & ~far  # a thread holds rows r and r + 8
    events["redone"], events["far"] = (int(x.view(heads, pieces, -1).any(-1).sum()) for x in (overflowed, far))
    return events, float((highest - first_reference).max())


def _inputs_of(name: str, model: Any) -> Tensor:
    """Python's reference manual, or a photograph of Grace Hopper."""
    import transformers
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    if model.main_input_name == "input_ids":
        text = " ".join((topics["types"] + topics["execmodel"]).split())
        return torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(text)[: TOKENS[name]]])
    photograph = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    side = model.config.patch_size * math.isqrt(TOKENS[name])
    pixels = torch.tensor(bytearray(photograph.resize((side, side)).tobytes())).view(1, side, side, 3) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def count_in(name: str) -> None:
    import transformers

    layers: dict[torch.dtype, list[tuple[Counter[str], float]]] = {dtype: [] for dtype in DTYPES}

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, scaling: float, **__: Any) -> tuple[Tensor, None]:
        keys = k[0].repeat_interleave(q.shape[1] // k.shape[1], 0)
        for dtype in DTYPES:
            layers[dtype].append(count(q[0].to(dtype), keys.to(dtype), scaling, module.is_causal))
        return foveal.attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=scaling, causal=module.is_causal), None

    transformers.AttentionInterface.register("counting", attend)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="counting")
    model(_inputs_of(name, model))
    for dtype, results in layers.items():
        total = sum((events for events, _ in results), Counter[str]())
        print(
            f"{name}, {dtype}: of {total['pieces']} pieces, {total['redone']} are redone and {total['far']} far; "
            f"{total['shrunk']} of {total['steps']} steps shrink; the largest jump is "
            f"{max(jump for _, jump in results):.0f} octaves; "
            f"layers with a redone piece: {[i for i, (events, _) in enumerate(results) if events['redone']]}"
        )


def time_fallbacks(dtype: torch.dtype, batch: int, tokens: int, heads: int) -> None:
    """Channel 0 adds the same ramp or step to the scores of every row, or of one head's rows."""
    q, k, v = torch.randn(3, batch, tokens, heads, 64, dtype=dtype, device="cuda")
    q[..., 0] = 8 * math.log(2)  # so that k's channel is in octaves
    tile, head = torch.arange(tokens, device="cuda")[:, None] // TILE_KEYS, torch.arange(heads, device="cuda")
    ramps = {
        "no fallback": 0 * tile,
        "one jump of 20 octaves": 20 * (tile > 0),
        "2 octaves more in every tile": 2 * tile,
        "one head redone": 200 * (tile > 0) * (head == 0),
        "every piece redone": 200 * (tile > 0),
    }

    def runner_with(ramp: Tensor) -> Runner:
        ramped = k.clone()
        ramped[..., 0] = ramp
        return lambda _: foveal.attention(q, ramped, v, causal=True)

    runners = {name: runner_with(ramp) for name, ramp in ramps.items()}
    runners["no fallback"](0)
    torch.cuda.synchronize()
    with side_stream("cuda"):
        times = timing.race({name: timing.lap_of(run, 1, "cuda") for name, run in runners.items()}, "cuda", 5, 8)
    for name, microseconds in times.items():
        print(
            f"{list(q.shape)}, {dtype}, {name}: {microseconds:.0f} us, {microseconds / times['no fallback'] - 1:+.1%}"
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["count", "time"])
    if parser.parse_args().task == "count":
        for name in TOKENS:
            count_in(name)
    else:
        for dtype in DTYPES:
            for shape in TIMED_SHAPES:
                time_fallbacks(dtype, *shape)


if __name__ == "__main__":
    main()
