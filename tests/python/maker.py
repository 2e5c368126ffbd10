"""Calls as dicts of arguments, which can be made twice: for a GPU kernel, and for the reference."""

import torch

import foveal

HEADS, KV_HEADS = 4, 2


class Maker:
    """Two makers give the same values, on any device."""

    def __init__(self, device):
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, dtype=torch.float16):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def below(self, end, *shape):
        return torch.randint(end, shape, generator=self.generator).to(self.device, torch.int32)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def pages(self, batch, width):
        return torch.randperm(batch * width, generator=self.generator).view(batch, width).to(self.device, torch.int32)

    def rope(self, channels, **options):
        angles = 3 * self.normal(512, channels // 2, dtype=torch.float32).cpu()
        return foveal.Rope(torch.stack([angles.cos(), angles.sin()], -1).to(self.device), **options)

    def tokens(self, *rows, dim=64):
        return {name: self.normal(*rows, HEADS if name == "q" else KV_HEADS, dim) for name in "qkv"}

    def bias_and_norm(self, dim=64):
        weights = 1 + self.normal(2, dim, dtype=torch.float32) / 8
        return {"qkv_bias": tuple(self.tokens(dim=dim).values()), "qk_norm": foveal.QKNorm(*weights)}

    def paged_cache(self, *lengths, page_size=16, width=8, dim=64, **options):
        pools = self.normal(2, len(lengths) * width, page_size, KV_HEADS, dim)
        return foveal.KVCache(*pools, self.ints(*lengths), page_table=self.pages(len(lengths), width), **options)


def attend(call):
    """The output, the LSE and the cache's pools."""
    if "cache" not in call:
        return foveal.attention(**call, return_lse=True)
    cache = call["cache"]
    pools = [pool for pool in (cache.k, cache.v, cache.second_k, cache.second_v) if pool is not None]
    return *foveal.cached_attention(**call, return_lse=True), *pools
