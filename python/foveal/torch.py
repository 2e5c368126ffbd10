"""Runs torch's own attention functions on Foveal, in the whole process.

`enable` registers kernels with torch's dispatcher, so it also reaches references to those functions that were taken
earlier. It overrides SDPA itself and not torch's flash kernel, which gets no call with a mask or in float32 on a GPU.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.attention.varlen
from torch import Tensor
from torch._C import DispatchKey
from torch.nn.functional import pad

from foveal._api._sdpa import scaled_dot_product_attention
from foveal._runtime._torch import is_observed
from foveal.flash_attn import flash_attn_varlen_func

__all__ = ["disable", "enable"]

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_VARLEN = torch.ops.torch_attn._varlen_attn.default

_lock = threading.Lock()
_undo = ExitStack()


def enable() -> None:
    """Sends SDPA, `varlen_attn` and nn.MultiheadAttention to Foveal. Calls that it cannot take stay with torch."""
    with _lock:
        _undo.close()
        # SDPA decomposes at the autograd keys, which inference mode skips.
        keys = "AutogradCPU", "AutogradCUDA", "CPU", "CUDA"
        _override(_SDPA, scaled_dot_product_attention, DispatchKey.CompositeImplicitAutograd, *keys)
        _override(_VARLEN, _varlen, DispatchKey.CompositeExplicitAutograd, "CPU", "CUDA")
        # The fast path runs a whole layer as one op, with no call of SDPA.
        _undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)


def disable() -> None:
    """Undoes `enable`."""
    with _lock:
        _undo.close()


def _override(op: Any, attend: Callable[..., Any], torch_key: DispatchKey, *keys: str) -> None:
    """`attend` takes the op's arguments. If it returns None or refuses them, torch's kernel at `torch_key` runs."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Foveal stands for the flash backend, so `sdpa_kernel` can exclude it. Traces keep torch's op, since a
        # compiler's cache would hand their code to processes that never enabled Foveal.
        if torch.backends.cuda.flash_sdp_enabled() and not is_observed(args):
            with suppress(TypeError, ValueError):
                if (result := attend(*args, **kwargs)) is not None:
                    return result
        return op._op_dk(torch_key, *args, **kwargs)

    library = torch.library.Library(op.namespace, "IMPL")
    _undo.callback(library._destroy)
    for key in keys:
        library.impl(op, kernel, key)


def _varlen(*args: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    q, k, v, q_offsets, kv_offsets, max_q_len, max_kv_len = args[:7]
    # Later releases of torch add arguments, and the dispatcher leaves out trailing defaults.
    given = dict(zip((parameter.name for parameter in _VARLEN._schema.arguments[7:]), args[7:], strict=False))
    lengths, table = given.get("seqused_k"), given.get("block_table")
    is_trained = q.requires_grad or k.requires_grad or v.requires_grad  # autograd has turned grad mode off by now
    if is_trained or given.get("num_splits") or (lengths is None) != (table is None):
        return None
    out, lse, _ = flash_attn_varlen_func(
        q,
        k,
        v,
        q_offsets,
        kv_offsets if lengths is None else pad(lengths.cumsum(0), (1, 0)),
        max_q_len,
        max_kv_len,
        softmax_scale=given.get("scale"),
        causal=given.get("is_causal", False),
        window_size=given.get("window_size") or (-1, -1),
        return_attn_probs=True,
        block_table=table,
    )
    if q.stride(0) < q.stride(1):  # compiled code expects q's order of axes
        out = out.transpose(0, 1).contiguous().transpose(0, 1)
    return out, lse, q.new_zeros(2, dtype=torch.uint64)  # dropout's random state
