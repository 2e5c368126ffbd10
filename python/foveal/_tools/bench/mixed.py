"""A batch of one prompt and many decodes: in one call, and in one call for each kind."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

import foveal
from foveal._tools.bench.contenders import Runner
from foveal._tools.bench.inputs import Inputs
from foveal._tools.bench.workloads import PAGED_APPEND, Workload


class MixedInputs:
    """Sequence 0 has `q_len` new tokens, and each other has one. The tokens are packed, and the pages in one pool."""

    def __init__(self, workload: Workload, dtype: torch.dtype, rotated_bytes: int) -> None:
        self.workload = w = workload
        self._prompt = Inputs(replace(w, batch=1, feature=PAGED_APPEND), dtype)
        self._decodes = Inputs(replace(w, batch=w.batch - 1, q_len=1, feature=""), dtype, rotated_bytes)
        self.copies = self._decodes.copies
        prompt, decodes = self._prompt.step, self._decodes.step
        self.given = [torch.cat([x[0], y[:, 0]]) for x, y in zip(self._prompt.given, self._decodes.given, strict=True)]
        self.q_offsets = pad(w.q_len + torch.arange(w.batch, dtype=torch.int32, device=w.device), (1, 0))
        self.stored = torch.cat([prompt.stored, decodes.stored])
        self.page_table = torch.cat([prompt.page_table, decodes.page_table + len(prompt.k_pages)])
        self.rope = foveal.Rope(prompt.rope_table)

    def paged_kv(self) -> list[tuple[Tensor, Tensor]]:
        prompt, decodes = self._prompt.step, self._decodes.step
        return [
            (torch.cat([prompt.k_pages, decodes.k_pages]), torch.cat([prompt.v_pages, decodes.v_pages]))
            for _ in range(self.copies)
        ]

    def split(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """The prompt's tokens and the decodes', as [B, S, H, D]."""
        return packed[None, : self.workload.q_len], packed[self.workload.q_len :, None]

    def error(self, out: Tensor) -> tuple[float, float]:
        """That of the part which is nearer to its limit."""
        errors = map(Inputs.error, (self._prompt, self._decodes), self.split(out))
        return max(errors, key=lambda error: error[0] / error[1])


def together(backend: str, inputs: MixedInputs) -> Runner:
    q, k, v = inputs.given
    caches = [foveal.KVCache(*pools, inputs.stored, page_table=inputs.page_table) for pools in inputs.paged_kv()]
    attend = partial(
        foveal.cached_attention, q, k, v, rope=inputs.rope, q_offsets=inputs.q_offsets, max_q_len=inputs.workload.q_len
    )

    def run(copy: int) -> Tensor:
        with foveal.use_backend(backend):
            out: Tensor = attend(caches[copy])
        return out

    return run


def apart(backend: str, inputs: MixedInputs) -> Runner:
    """The prompt and then the decodes, each with the layout that it would have alone."""
    q, k, v = inputs.given
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    operands = list(zip(*map(inputs.split, (q, k, v, out)), strict=True))
    parts = slice(1), slice(1, None)
    caches = [
        [foveal.KVCache(*pools, inputs.stored[part], page_table=inputs.page_table[part]) for part in parts]
        for pools in inputs.paged_kv()
    ]

    def run(copy: int) -> Tensor:
        with foveal.use_backend(backend):
            for (q, k, v, target), cache in zip(operands, caches[copy], strict=True):
                foveal.cached_attention(q, k, v, cache, rope=inputs.rope, out=target)
        return out

    return run
