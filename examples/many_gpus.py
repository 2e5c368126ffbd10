"""Shares one video's attention out among the ranks, with each scheme, and checks it against a single call.

    torchrun --standalone --nproc-per-node 4 examples/many_gpus.py

It runs on GPUs if each rank has one, and else on the CPU.
"""

import argparse
import math
import os
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import foveal
from foveal.distributed import attention2d, ring, ulysses

DIM = 128


def layouts(ranks, heads):
    """Each scheme that fits, with the shape of its mesh."""
    rows = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    shared = math.gcd(ranks // rows, heads)
    if heads % ranks == 0:
        yield "ulysses", ulysses, (ranks,)
    yield "ring", ring, (ranks,)
    if 1 < shared < ranks:
        yield "ring and ulysses", ring, (ranks // shared, shared)
    yield "attention2d", attention2d, (rows, ranks // rows)


def timed(call, device):
    """The result, and the milliseconds of the slowest rank. The first call compiles kernels and opens connections."""
    call()
    dist.barrier()
    torch.get_device_module(device).synchronize()
    begin = time.perf_counter()
    out = call()
    torch.get_device_module(device).synchronize()
    return out, largest(1e3 * (time.perf_counter() - begin), device)


def largest(value, device):
    dist.all_reduce(value := torch.as_tensor(value, device=device), dist.ReduceOp.MAX)
    return float(value)


def main():
    device = "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32760 if device == "cuda" else 1001)
    parser.add_argument("--heads", type=int, default=40 if device == "cuda" else 4)
    parser.add_argument("--precision", choices=["8bit", "fp8"])
    parser.add_argument("--causal", action="store_true")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank makes the whole sequence only to check the result. In a model it has just its own run.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, args.tokens, args.heads, DIM, dtype=torch.bfloat16, device=device)
    runs = whole.tensor_split(ranks, 2)
    expected = foveal.attention(*whole, causal=args.causal).tensor_split(ranks, 1)[rank].float()
    options = {"causal": args.causal, "precision": args.precision, "q_splits": [run.shape[2] for run in runs]}

    if rank == 0:
        print(f"{args.tokens} tokens and {args.heads} heads on {ranks} {device} ranks")
    for name, scheme, shape in layouts(ranks, args.heads):
        mesh = init_device_mesh(device, shape)
        out, milliseconds = timed(partial(scheme, *runs[rank], mesh=mesh, **options), device)
        difference = largest((out - expected).norm() / expected.norm(), device)
        if rank == 0:
            print(f"{name:<17}{shape!s:<8}{milliseconds:9.2f} ms, differs from one 16-bit call by {difference:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
