"""vLLM's CPU attention, as a peer. A call stores the new keys and values and attends, with no RoPE."""

import torch
from torch import Tensor

from foveal._tools.bench.inputs import Inputs

PAGE_SIZE = 128  # vLLM's default on a CPU


class VllmCpuAttention:
    def __init__(self, inputs: Inputs) -> None:
        # These take seconds to import.
        from vllm.platforms import current_platform

        if not current_platform.is_cpu():
            raise ValueError("this vLLM is not built for the CPU")
        from vllm.v1.attention.backends import cpu_attn

        w = inputs.workload
        if not (w.causal or w.mask == "none") or w.head_dim != w.v_dim:
            raise ValueError("takes no dense mask, and one head size")
        self._ops, self._isa = cpu_attn.ops, cpu_attn._get_attn_isa(inputs.dtype, PAGE_SIZE, w.head_dim)
        pages = (w.kv_len + PAGE_SIZE - 1) // PAGE_SIZE
        table = torch.randperm(w.batch * pages, dtype=torch.int32).view(w.batch, pages)
        slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten(1)[:, : w.kv_len]
        tokens = [*inputs.dense_kv[0], slots]
        pool = torch.zeros(w.batch * pages, w.kv_heads, 2 * PAGE_SIZE, w.head_dim, dtype=inputs.dtype)
        self._store([x.flatten(0, 1).contiguous() for x in tokens], pool.chunk(2, dim=2))
        self._caches = [pool.clone().chunk(2, dim=2) for _ in range(inputs.copies)]
        self._new = [x[:, -w.q_len if w.causal else 0 :].flatten(0, 1).contiguous() for x in tokens]

        sequences = {
            "query_start_loc": torch.arange(w.batch + 1, dtype=torch.int32) * w.q_len,
            "seq_lens": torch.full((w.batch,), w.kv_len, dtype=torch.int32),
            "causal": w.causal,
        }
        # All the layers of a step share one schedule, so the schedule is not timed.
        schedule = self._ops.cpu_attn_get_scheduler_metadata(
            *(w.batch, w.q_heads, w.kv_heads, w.head_dim),
            dtype=inputs.dtype,
            sliding_window_size=w.window or -1,
            isa=self._isa,
            enable_kv_split=True,
            **sequences,
        )
        self._q, self._out = inputs.q.flatten(0, 1), torch.empty_like(inputs.q)
        self._options = sequences | {
            "output": self._out.flatten(0, 1),
            "scale": w.head_dim**-0.5,
            "sliding_window": w.window or -1,
            "block_table": table,
            "scheduler_metadata": schedule,
            "softcap": 0.0,
            "alibi_slopes": None,
            "s_aux": None,
        }

    def __call__(self, copy: int) -> Tensor:
        self._store(self._new, self._caches[copy])
        self._ops.cpu_attention_with_kv_cache(self._q, *self._caches[copy], **self._options)
        return self._out

    def _store(self, tokens: list[Tensor], cache: tuple[Tensor, ...]) -> None:
        k, v, slots = tokens
        self._ops.cpu_attn_reshape_and_cache(k, v, *cache, slots, self._isa)
