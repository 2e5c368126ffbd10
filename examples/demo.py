"""Runs prefill and cached decode on random data beside torch, and then streams text from a small model."""

import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F

import foveal

ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
HEADS, KV_HEADS, DIM = (32, 8, 128) if ON_GPU else (9, 3, 64)
PROMPT, BATCH, CONTEXT = (4096, 16, 4096) if ON_GPU else (1024, 4, 2048)
PAGE = 16


def random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def torch_attention(q, k, v, causal=False):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def exact_attention(q, k, v, causal=False):
    """In float64, one KV head at a time to save memory."""
    operands = zip(q.chunk(KV_HEADS, 2), k.chunk(KV_HEADS, 2), v.chunk(KV_HEADS, 2), strict=True)
    return torch.cat([torch_attention(*(x.double() for x in group), causal) for group in operands], 2)


def seconds_per_call(call):
    calls = 20 if ON_GPU else 2
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def race(title, plan, exact, ours, theirs):
    print(f"\n{title}")
    print("\n".join(f"  {line}" for line in plan.splitlines() if not line.startswith("not ")), flush=True)
    errors = [((call().double() - exact).norm() / exact.norm()).item() for call in (ours, theirs)]
    rounds = [(seconds_per_call(ours), seconds_per_call(theirs)) for _ in range(7)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, seconds, error in zip(("foveal", "torch"), times, errors, strict=True):
        print(f"  {name:<7}{seconds * 1e3:9.3f} ms   relative error {error:.1e}")
    print(f"  foveal runs at {times[1] / times[0]:.2f}x the speed of torch")


def prefill():
    q, k, v = random(1, PROMPT, HEADS, DIM), random(1, PROMPT, KV_HEADS, DIM), random(1, PROMPT, KV_HEADS, DIM)
    race(
        f"Causal prefill of {PROMPT} tokens",
        foveal.explain(q, k, v, causal=True),
        exact_attention(q, k, v, causal=True),
        ours=lambda: foveal.attention(q, k, v, causal=True),
        theirs=lambda: torch_attention(q, k, v, causal=True),
    )


def decode():
    q = random(BATCH, 1, HEADS, DIM)
    keys, values = random(BATCH, CONTEXT, KV_HEADS, DIM), random(BATCH, CONTEXT, KV_HEADS, DIM)
    new_k, new_v = keys[:, -1:], values[:, -1:]

    # Foveal gets the history in shuffled pages, and appends the last token itself.
    table = torch.randperm(BATCH * CONTEXT // PAGE, device=DEVICE, dtype=torch.int32).view(BATCH, -1)
    k_pages, v_pages = (torch.zeros(table.numel(), PAGE, KV_HEADS, DIM, device=DEVICE, dtype=DTYPE) for _ in "kv")
    for pages, tokens in (k_pages, keys), (v_pages, values):
        pages[table] = tokens.unflatten(1, (-1, PAGE))
        pages[table[:, -1], -1] = 0
    lengths = torch.full((BATCH,), CONTEXT - 1, device=DEVICE, dtype=torch.int32)
    cache = foveal.KVCache(k_pages, v_pages, lengths, page_table=table)

    race(
        f"Decode of {BATCH} sequences of {CONTEXT} tokens; foveal also appends, and its cache is paged",
        foveal.explain(q, new_k, new_v, cache),
        exact_attention(q, keys, values),
        ours=lambda: foveal.cached_attention(q, new_k, new_v, cache),
        theirs=lambda: torch_attention(q, keys, values),
    )


def command_line(*arguments):
    subprocess.run([sys.executable, "-m", "foveal", *arguments], check=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    command_line("info")
    print(f"\n{HEADS} heads of size {DIM} over {KV_HEADS} KV heads, {DTYPE} on {DEVICE}")
    prefill()
    decode()
    print(flush=True)
    command_line("generate", "--device", DEVICE)
