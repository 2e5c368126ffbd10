"""The calls of FlashInfer's wrappers, and of its XQA."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._tools.bench.contenders import Runner
from foveal_benchmarks.race.inputs import Inputs
from foveal_benchmarks.race.step import DTYPE, Layer

WORKSPACE_BYTES = 394 * 2**20  # as vLLM gives


class _Pages(NamedTuple):
    """A page table in compressed rows."""

    offsets: Tensor
    ids: Tensor
    last_lengths: Tensor  # the keys in each row's last page


def paged(backend: str, library: Any, inputs: Inputs) -> Runner:
    step, layer = inputs.step, inputs.step.layer
    if layer.latent:
        return _mla(backend, library, inputs)
    if step.q_len == 1 and backend == "fa2":
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(_workspace(inputs), use_tensor_cores=True, backend=backend)
        wrapper.plan(*_own_pages(inputs), *_sizes(layer), **_options(layer))
    else:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(inputs), backend=backend)
        wrapper.plan(inputs.q_offsets, *_own_pages(inputs), *_sizes(layer), causal=True, **_options(layer))
    return lambda copy: wrapper.run(inputs.q, inputs.pools[copy])


def cascade(library: Any, inputs: Inputs) -> Runner:
    """The first level is one request of all the queries on the shared pages."""
    step = inputs.step
    shared = inputs.integers([0, step.tokens]), *_pages(inputs, 0, [step.shared])
    own = inputs.q_offsets, *_own_pages(inputs, step.shared)
    wrapper = library.MultiLevelCascadeAttentionWrapper(2, _workspace(inputs))
    wrapper.plan(*zip(shared, own, strict=True), *_sizes(step.layer), causal=True, **_options(step.layer))
    return lambda copy: wrapper.run(inputs.q, inputs.pools[copy])


def xqa(library: Any, inputs: Inputs) -> Runner:
    attend = partial(
        library.decode.xqa_batch_decode_with_kv_cache,
        inputs.q,
        workspace_buffer=_workspace(inputs),
        block_tables=inputs.page_table,
        seq_lens=inputs.lengths,
        max_seq_len=inputs.step.max_kv_len,
        bmm1_scale=inputs.step.layer.scale,
        window_left=_window_left(inputs.step.layer),
    )
    return lambda copy: attend(inputs.pools[copy])


def _mla(backend: str, library: Any, inputs: Inputs) -> Runner:
    layer, pages = inputs.step.layer, _own_pages(inputs)
    wrapper = library.mla.BatchMLAPagedAttentionWrapper(_workspace(inputs), backend=backend)
    wrapper.plan(
        metadata=library.mla.MLAPlanMetadata.csr(inputs.q_offsets, pages.offsets, pages.ids, inputs.lengths),
        num_heads=layer.q_heads,
        head_dim_ckv=layer.v_dim,
        head_dim_kpe=layer.head_dim - layer.v_dim,
        page_size=layer.page_size,
        causal=True,
        sm_scale=layer.scale,
        q_data_type=DTYPE,
        kv_data_type=layer.cache_dtype,
    )
    pools = [k.squeeze(2) for k, _ in inputs.pools]
    return lambda copy: wrapper.run(query=inputs.q, kv_cache=pools[copy])


def _own_pages(inputs: Inputs, first_key: int = 0) -> _Pages:
    return _pages(inputs, first_key, [request.keys for request in inputs.step.requests])


def _pages(inputs: Inputs, first_key: int, ends: list[int]) -> _Pages:
    """The keys of row b, from `first_key`, which starts a page, up to `ends[b]`."""
    step = inputs.step
    rows = [inputs.page_table[b, step.pages_for(first_key) : step.pages_for(end)] for b, end in enumerate(ends)]
    last_lengths = [(end - 1) % step.layer.page_size + 1 for end in ends]
    return _Pages(inputs.integers([0, *accumulate(map(len, rows))]), torch.cat(rows), inputs.integers(last_lengths))


def _sizes(layer: Layer) -> tuple[int, ...]:
    return layer.q_heads, layer.kv_heads, layer.head_dim, layer.page_size


def _options(layer: Layer) -> dict[str, object]:
    dtypes = {"q_data_type": DTYPE, "kv_data_type": layer.cache_dtype}
    return {"window_left": _window_left(layer), "logits_soft_cap": layer.softcap, **dtypes}


def _window_left(layer: Layer) -> int:
    return layer.window - 1 if layer.window else -1


def _workspace(inputs: Inputs) -> Tensor:
    """XQA's semaphores must start at zero."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=inputs.step.device)
