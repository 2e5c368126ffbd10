"""Multi-head latent attention (MLA). A layer caches a latent and a rotated key, and expands them to whole heads."""

from typing import Any

import torch
from torch import Tensor

from foveal._api._attention import cached_attention
from foveal._api._cache import KVCache
from foveal.transformers import _stock
from foveal.transformers._trace import Trace, memory_of, tensors_of

# Absorbing costs each query about three times the FLOPs, and saves expanding the cache. With DeepSeek V3's sizes the
# two are equal near 170 queries.
MOST_ABSORBED_QUERIES = 128


def is_latent(latent: Tensor, rotated: Tensor, key: Tensor) -> bool:
    """Whether the two cached tensors have one head each, and the second ends every head of the keys."""
    tail = key[..., -rotated.shape[-1] :]
    is_alike = latent.shape[1] == 1 and tail[:, :1].shape == rotated.shape and tail.shape != key.shape
    return is_alike and bool((tail == rotated).all())


def expansion_of(trace: Trace, latent: Tensor, rotated: Tensor, key: Tensor, value: Tensor) -> torch.nn.Linear | None:
    """The plain Linear whose output is, head by head, the rest of the key and then the value."""
    batch, heads, tokens, _ = key.shape
    expanded = torch.cat([key[..., : -rotated.shape[-1]], value], -1).transpose(1, 2)
    for event in reversed(trace.events):
        linear, given = event.callee, tensors_of(event.args)
        if given and memory_of(given[0]) == memory_of(latent):
            is_plain = type(linear) is torch.nn.Linear and linear.bias is None and _stock.is_untouched(linear)
            fits = is_plain and type(linear.weight) is torch.nn.Parameter and linear.in_features == latent.shape[-1]
            if fits and event.outputs[0].numel() == expanded.numel() and trace.reads_of(latent) == 1:
                return linear if torch.equal(event.outputs[0].reshape(batch, tokens, heads, -1), expanded) else None
    return None


def append(cache: KVCache, length: int, latent: Tensor, rotated: Tensor) -> tuple[Tensor, ...]:
    """Returns all that the cache then holds, for the layer to expand. Tensors are [B, 1, tokens, channels]."""
    held = cache.k[:, : length + latent.shape[2]].transpose(1, 2)
    held[:, :, length:] = torch.cat([latent, rotated], -1).detach()
    return tuple(held.split([latent.shape[-1], rotated.shape[-1]], -1))


def attend(
    q: Tensor, latent: Tensor, rotated: Tensor, expansion: torch.nn.Linear, cache: KVCache, options: dict[str, Any]
) -> Tensor:
    """Attends to the latents themselves. q is [B, S, H, D], and the new tokens are [B, 1, S, channels]."""
    plain = q.shape[-1] - rotated.shape[-1]
    weight = expansion.weight.unflatten(0, (q.shape[2], -1))
    absorbed = torch.cat([torch.einsum("bshd,hdr->bshr", q[..., :plain], weight[:, :plain]), q[..., plain:]], -1)
    k = torch.cat([latent, rotated], -1).transpose(1, 2).to(q.dtype)
    scale = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    out = cached_attention(absorbed, k, None, cache, **options | {"scale": scale})
    return torch.einsum("bshr,hdr->bshd", out, weight[:, plain:])
