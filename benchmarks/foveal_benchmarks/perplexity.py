"""A small model's perplexity with each format of cache: `python -m foveal_benchmarks.perplexity`.

The text is the topics of Python's own help, which every installation has.
"""

import argparse
import math
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import foveal

NVFP4 = torch.float4_e2m1fn_x2
# The dtype of each format, and the largest magnitude that it holds under a scale of 1.
FORMATS: dict[str, tuple[torch.dtype, float]] = {
    "E4M3": (torch.float8_e4m3fn, 448),
    "INT8": (torch.int8, 127),
    "E5M2": (torch.float8_e5m2, 57344),
    "NVFP4": (NVFP4, 6 * 448),
}


def empty_cache(name: str, k: Tensor, v: Tensor) -> foveal.KVCache:
    """Each head's scale fits its largest magnitude, as a calibration on this very text would."""
    lengths = k.new_zeros(len(k), dtype=torch.int32)
    if name not in FORMATS:
        return foveal.KVCache(torch.empty_like(k), torch.empty_like(v), lengths)
    dtype, largest = FORMATS[name]
    fields: dict[str, Any] = {}
    for half, x in ("k", k), ("v", v):
        *rows, channels = x.shape
        fields[half] = x.new_empty(*rows, channels // 2 if dtype == NVFP4 else channels, dtype=dtype)
        fields[f"{half}_scale"] = x.abs().amax((0, 1, 3)).float() / largest
        if dtype == NVFP4:
            fields[f"{half}_block_scales"] = x.new_empty(*rows, channels // 16, dtype=torch.float8_e4m3fn)
    return foveal.KVCache(lengths=lengths, **fields)


def attend(name: str, _: Any, *qkv_and_mask: Tensor, scaling: float, **__: Any) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2) for x in qkv_and_mask[:3])
    return foveal.cached_attention(q, k, v, empty_cache(name, k, v), scale=scaling), None


@torch.no_grad()
def perplexity(model: Any, windows: Tensor, name: str) -> float:
    transformers.AttentionInterface.register(name, partial(attend, name))
    model.set_attn_implementation(name)
    losses = [float(model(tokens[None], labels=tokens[None], use_cache=False).loss) for tokens in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a decoder with no window")
    parser.add_argument("--windows", type=int, default=16, help="pieces of the text")
    parser.add_argument("--tokens", type=int, default=1024, help="in each piece")
    parser.add_argument("--device", default="cpu", help="where the model runs, in bfloat16")
    args = parser.parse_args()

    tokens = transformers.AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values())).input_ids
    if not 0 < args.windows * args.tokens <= len(tokens) or args.tokens < 2:
        parser.error(f"the text has {len(tokens)} tokens; ask for at least one piece of two tokens, and no more in all")
    windows = torch.tensor(tokens[: args.windows * args.tokens], device=args.device).view(args.windows, -1)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    for name in "bfloat16", *FORMATS:
        print(f"{name:<10}{perplexity(model.to(args.device), windows, name):.2f}", flush=True)


if __name__ == "__main__":
    main()
