"""The classes of call that ATen's three SDPA operators get, within the 0.01 that Torch-TensorRT's tests allow them."""

import math
from dataclasses import dataclass

import pytest
import torch

import foveal
from backends import CPU, GPU, on


@dataclass(frozen=True)
class Sdpa:
    operator: str  # "standard"; "flash", whose causal mask is bottom right; or "efficient". The last two give an LSE.
    q_len: int
    kv_len: int
    dim: int
    batch: int = 2
    heads: tuple[int, int] = (4, 4)
    causal: bool = False
    scale: float | None = None
    mask: str | None = None  # "bool", "bias" or "triangle"
    mask_axes: str = "bhqk"


GQA_HEADS = (32, 8), (24, 8), (16, 4), (14, 2), (8, 4), (8, 2), (8, 1)
CLASSES = {
    "plain": Sdpa("standard", 128, 128, 64, batch=4, heads=(8, 8)),
    "plain-scale-half": Sdpa("standard", 64, 64, 32, scale=0.5),
    "plain-scale-2": Sdpa("standard", 64, 64, 32, scale=2.0),
    "vit": Sdpa("standard", 576, 576, 64, batch=1, heads=(16, 16)),
    "causal-16": Sdpa("standard", 33, 33, 16, causal=True),
    "causal-48": Sdpa("standard", 100, 100, 48, causal=True),
    "causal-96": Sdpa("standard", 512, 512, 96, batch=1, causal=True),
    "causal-long": Sdpa("standard", 2048, 2048, 128, batch=1, heads=(1, 1), causal=True),
    "causal-unequal": Sdpa("standard", 40, 150, 128, causal=True),
    "decode": Sdpa("standard", 1, 4096, 128, batch=1, heads=(8, 8)),
    "bool-full": Sdpa("standard", 96, 96, 64, mask="bool"),
    "bool-broadcast": Sdpa("standard", 96, 96, 64, mask="bool", mask_axes="bqk"),
    "bool-2d": Sdpa("standard", 96, 96, 64, mask="bool", mask_axes="qk"),
    "bool-cross": Sdpa("standard", 80, 300, 64, mask="bool", mask_axes="bk"),
    "float": Sdpa("standard", 96, 96, 64, mask="bias"),
    "float-scale-1": Sdpa("standard", 96, 96, 64, mask="bias", mask_axes="hqk", scale=1.0),
    **{f"gqa-{h}-{n}": Sdpa("standard", 70, 70, 128, batch=1, heads=(h, n), causal=True) for h, n in GQA_HEADS},
    "gqa-decode": Sdpa("standard", 1, 1000, 128, heads=(32, 8)),
    "flash-plain": Sdpa("flash", 256, 256, 64),
    "flash-causal-unequal": Sdpa("flash", 70, 200, 128, causal=True),
    "flash-decode": Sdpa("flash", 1, 2048, 128, causal=True),
    "flash-gqa": Sdpa("flash", 128, 128, 128, heads=(8, 2), causal=True),
    "efficient-plain": Sdpa("efficient", 128, 128, 32),
    "efficient-bias": Sdpa("efficient", 128, 200, 64, mask="bias"),
    "efficient-bias-decode": Sdpa("efficient", 1, 512, 64, mask="bias"),
    "efficient-bias-causal": Sdpa("efficient", 128, 128, 64, mask="bias", causal=True),
    "efficient-causal-as-bias": Sdpa("efficient", 128, 128, 64, mask="triangle"),
}


def mask_of(call, dtype):
    extents = call.batch, call.heads[0], call.q_len, call.kv_len
    shape = [extent if axis in call.mask_axes else 1 for axis, extent in zip("bhqk", extents, strict=True)]
    if call.mask == "bool":
        return torch.rand(shape[2:] if call.mask_axes == "qk" else shape) < 0.6
    if call.mask == "triangle":
        return torch.full(shape, -math.inf, dtype=dtype).triu(1)
    return torch.randn(shape).to(dtype) if call.mask else None


def expected_of(call, q, k, v, mask):
    k, v = (x.double().repeat_interleave(call.heads[0] // call.heads[1], 1) for x in (k, v))
    logits = q.double() @ k.mT * (call.scale or call.dim**-0.5)
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if call.mask == "bool" else logits + mask
    if call.causal:
        logits += torch.full_like(logits, -math.inf).triu(1 + (call.kv_len - call.q_len) * (call.operator == "flash"))
    return logits.softmax(-1) @ v, logits.logsumexp(-1)


@on(CPU + GPU)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("call", CLASSES.values(), ids=CLASSES)
def test_class(backend, call, dtype):
    dtype = getattr(torch, dtype)
    shapes = (call.heads[0], call.q_len), (call.heads[1], call.kv_len), (call.heads[1], call.kv_len)
    q, k, v = (torch.randn(call.batch, *shape, call.dim).to(backend.device, dtype) for shape in shapes)
    mask = mask_of(call, dtype).to(backend.device) if call.mask else None
    expected, expected_lse = expected_of(call, q, k, v, mask)

    if call.operator == "standard":
        options = {"is_causal": call.causal, "scale": call.scale, "enable_gqa": call.heads[0] != call.heads[1]}
        out = foveal.scaled_dot_product_attention(q, k, v, mask, **options)
    else:
        causal = call.causal and (call.operator == "flash" or "top_left")
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = foveal.attention(*inputs, mask=mask, causal=causal, scale=call.scale, return_lse=True)
        out = out.transpose(1, 2)
        torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=1e-4)
    tolerance = 1e-4 if dtype == torch.float32 else 0.01
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=tolerance)
