"""FlexAttention's BlockMask as a mask."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention

import foveal
from backends import CPU, EMULATED, GPU, HOST, on
from foveal._api import _block_mask, _flex
from oracle import assert_accurate, assert_same_bits, indices, operands, paged


def causal(b, h, i, j):
    return j <= i


def by_sequence_and_head(b, h, i, j):
    return (i + 3 * b >= j) & (i - j < 20 + 9 * h)


def documents(device):
    ids = (torch.arange(150, device=device) + torch.tensor([[0], [17]], device=device)) // 41
    return lambda b, h, i, j: ids[b, i] == ids[b, j]


def masked(mask_mod, q_len=40, kv_len=40, *, batch=None, heads=None, size=16, device="cpu"):
    return create_block_mask(mask_mod, batch, heads, q_len, kv_len, device, BLOCK_SIZE=size)


def random_blocks(mask_mod, batch, heads, lengths, size, device="cpu"):
    """A BlockMask whose blocks do not follow from its mask_mod, and what it shows in a call of B = 2 and H = 4."""
    kinds = torch.randint(3, (batch, heads, *(-(-n // each) for n, each in zip(lengths, size, strict=True)))).to(device)

    def lists(kind):
        return (kinds == kind).sum(-1).int(), (kinds != kind).int().argsort(stable=True).int()

    mask = BlockMask.from_kv_blocks(*lists(1), *lists(2), size, mask_mod, seq_lengths=lengths)
    kinds = kinds[:, :, torch.arange(lengths[0]) // size[0]][..., torch.arange(lengths[1]) // size[1]]
    return mask, (kinds == 2) | ((kinds == 1) & create_mask(mask_mod, 2, 4, *lengths, device))


def flex(function, q, k, v, mask):
    return function(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=mask, enable_gqa=True).transpose(1, 2)


@pytest.fixture
def conversions():
    with mock.patch.object(_flex, "convert", wraps=_flex.convert) as convert:
        yield convert


@pytest.mark.parametrize("size", [(128, 128), (64, 32), (24, 50), (1, 7), (200, 2**30)], ids=str)
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (2, 1), (1, 4), (2, 4)])
@on(CPU + GPU)
def test_full_blocks_skip_mask_mod_and_unlisted_ones_are_hidden(backend, size, batch, heads):
    q, k, v = operands(backend, 131, 150, batch=2, heads=4, dim=16)
    for mask_mod in by_sequence_and_head, documents(backend.device):
        mask, shown = random_blocks(mask_mod, batch, heads, (131, 150), size, backend.device)
        assert_accurate(foveal.attention(q, k, v, mask=mask), q, k, v, mask=shown)


@pytest.mark.slow
@on(EMULATED[1:])
def test_the_gpu_kernels_take_the_conversion(backend):
    q, k, v = operands(backend, 131, 150, batch=2, heads=4)
    mask, shown = random_blocks(by_sequence_and_head, 1, 4, (131, 150), (24, 50))
    assert_accurate(foveal.attention(q, k, v, mask=mask), q, k, v, mask=shown)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@on(CPU + GPU)
def test_it_agrees_with_flex_attention(backend):
    q, k, v = operands(backend, 131, 150, batch=2, heads=4, dim=16, dtype=torch.float32)
    mask = masked(by_sequence_and_head, 131, 150, batch=2, heads=4, size=32, device=backend.device)
    torch.testing.assert_close(foveal.attention(q, k, v, mask=mask), flex(flex_attention, q, k, v, mask))


@pytest.mark.slow
@on(CPU + GPU)
def test_it_agrees_with_the_compiled_kernel_which_alone_reads_the_blocks(backend):
    q, k, v = operands(backend, 300, 410, batch=2, heads=4, dim=16, dtype=torch.float32)
    mask, _ = random_blocks(by_sequence_and_head, 1, 1, (300, 410), (128, 128), backend.device)
    torch.testing.assert_close(foveal.attention(q, k, v, mask=mask), flex(torch.compile(flex_attention), q, k, v, mask))


def test_a_conversion_has_only_the_axes_and_bits_that_it_needs():
    def words(mask_mod):
        return getattr(foveal.convert_block_mask(masked(mask_mod), batch=3, heads=5).get("bit_mask"), "words", None)

    assert words(causal).shape == (1, 1, 40, 2)
    assert words(lambda b, h, i, j: j <= i + h).shape == (1, 5, 40, 2)
    assert words(lambda b, h, i, j: j <= i + b).shape == (3, 1, 40, 2)
    assert words(lambda b, h, i, j: j // 16 <= i // 16) is None


def test_a_conversion_may_take_many_steps(monkeypatch):
    mask = masked(by_sequence_and_head)
    whole = foveal.convert_block_mask(mask, batch=2, heads=2)
    monkeypatch.setattr(_block_mask, "_SCORES_AT_ONCE", 1500)
    assert torch.equal(foveal.convert_block_mask(mask, batch=2, heads=2)["bit_mask"].words, whole["bit_mask"].words)


CHANGES = {
    "a number": lambda state, mask: setattr(state, "shift", 3),
    "another tensor": lambda state, mask: setattr(state, "offset", torch.tensor(3)),
    "a tensor in place": lambda state, mask: state.offset.fill_(3),
    "a tensor's data": lambda state, mask: state.table.data[20:].fill_(3),
    "NumPy's memory": lambda state, mask: state.table.numpy().fill(3),
    "a branch": lambda state, mask: setattr(state, "compare", torch.lt),
    "mask_mod": lambda state, mask: setattr(mask, "mask_mod", lambda b, h, i, j: j == i),
    "the lists": lambda state, mask: mask.kv_num_blocks[..., 1].zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mask_is_converted_once_and_again_after_a_change(change, mode, conversions):
    with mode():
        q, k, v = torch.randn(3, 1, 40, 2, 8)
        state = SimpleNamespace(shift=0, offset=torch.tensor(0), table=torch.zeros(40).long(), compare=torch.le)
        mask = masked(lambda b, h, i, j: state.compare(j, i + state.shift + state.offset + state.table[i]))
        first = foveal.attention(q, k, v, mask=mask)
        assert_same_bits(foveal.attention(q, k, v, mask=mask), first)
        assert conversions.call_count == 1

        CHANGES[change](state, mask)
        second = foveal.attention(q, k, v, mask=mask)
        assert not torch.equal(second, first)
        assert_same_bits(second, foveal.attention(q, k, v, **foveal.convert_block_mask(mask, batch=1, heads=2)))


def test_a_mask_serves_calls_of_other_heads_and_takes_its_conversion_along():
    mask = masked(lambda b, h, i, j: j <= i - h, size=64)
    for heads in 1, 3:
        q, k, v = torch.randn(3, 1, 40, heads, 8)
        shown = create_mask(mask.mask_mod, 1, heads, 40, 40, "cpu")
        assert_accurate(foveal.attention(q, k, v, mask=mask), q, k, v, mask=shown)
    words = weakref.ref(_flex._conversions[mask].options["bit_mask"].words)
    del mask
    gc.collect()
    assert words() is None


@on(HOST + GPU)
def test_cached_and_packed_calls(backend):
    q, k, v = operands(backend, 40, 40, batch=2, heads=4)
    mask = masked(by_sequence_and_head, batch=2, heads=4, device=backend.device)
    shown = create_mask(by_sequence_and_head, 2, 4, 40, 40, backend.device)
    cache = paged(backend, torch.zeros_like(k), torch.zeros_like(v), [0, 0], page_size=16)
    assert_accurate(foveal.cached_attention(q, k, v, cache, mask=mask), q, k, v, mask=shown, causal=True)

    packed = (x.flatten(0, 1)[:70] for x in (q, k, v))
    out = foveal.attention(*packed, q_offsets=indices(backend, [0, 40, 70]), mask=mask)
    assert_accurate(out[None, :40], q[:1], k[:1], v[:1], mask=shown[:1])
    assert_accurate(out[None, 40:], q[1:, :30], k[1:, :30], v[1:, :30], mask=shown[1:, :, :30, :30])


def test_an_empty_batch():
    q = torch.ones(0, 40, 2, 8)
    assert foveal.attention(q, q, q, mask=masked(by_sequence_and_head)).shape == q.shape


def test_numpy_arrays_and_explain():
    q, k, v = torch.randn(3, 1, 40, 2, 8)
    out = foveal.attention(q.numpy(), k.numpy(), v.numpy(), mask=masked(causal))
    np.testing.assert_array_equal(out, foveal.attention(q, k, v, mask=masked(causal)))
    assert foveal.explain(q, k, v, mask=masked(causal)).startswith("cpu")


def test_compiled_and_exported_calls():
    q, k, v = torch.randn(3, 1, 40, 2, 8)
    offset = torch.tensor(0)
    mask = masked(lambda b, h, i, j: j <= i - offset)

    class Layer(torch.nn.Module):
        def forward(self, q):
            return foveal.attention(2 * q, k, v, mask=mask) + 1

    compiled = torch.compile(Layer(), backend="eager")
    for _ in range(2):
        assert_same_bits(compiled(q), Layer()(q))
        offset += 1
    with pytest.raises(ValueError, match="convert_block_mask"):
        torch.export.export(Layer(), (q,), strict=False)

    keywords = foveal.convert_block_mask(mask, batch=1, heads=2)
    whole = torch.compile(lambda q: foveal.attention(q, k, v, **keywords), backend="eager", fullgraph=True)
    assert_same_bits(whole(q), foveal.attention(q, k, v, mask=mask))


def listing(counts, columns, **keywords):
    lists = torch.tensor([[counts]]).int(), torch.tensor([[columns]]).int()
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(40, 20), compute_q_blocks=False, **keywords)


BAD_CALLS = {
    "but q has 40 tokens": lambda: {"mask": masked(causal, q_len=41)},
    "but k has 40 tokens": lambda: {"mask": masked(causal, kv_len=39)},
    "max_kv_len allows from 0 to 39": lambda: {"mask": masked(causal, kv_len=39), "kv_lengths": torch.tensor([40])},
    "max_q_len is 30": lambda: {"mask": masked(causal), "max_q_len": 30},
    "must broadcast to .B = 1, H = 2": lambda: {"mask": masked(causal, heads=3)},
    "block_map is given with": lambda: {"mask": masked(causal), "block_map": foveal.BlockMap(torch.ones(1).bool())},
    "lists a block twice": lambda: {"mask": listing([2], [[1, 1]])},
    "each from 0 to 1": lambda: {"mask": listing([1], [[2, 0]])},
    "up to 2 entries": lambda: {"mask": listing([3], [[0, 1]])},
    r"they must be \[B, H, 1\]": lambda: {"mask": listing([1, 1], [[0], [0]], seq_lengths=(40, 40))},
    "must return one bool": lambda: {"mask": listing([1], [[0, 1]], mask_mod=lambda b, h, i, j: i - j)},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused(message):
    q, k, v, out = torch.ones(4, 1, 40, 2, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.attention(q, k, 2 * v, out=out, **BAD_CALLS[message]())
    assert (out == 1).all()


def test_sdpa_refuses_it_as_torch_does():
    x = torch.ones(1, 40, 2, 8).transpose(1, 2)
    for q in x, x.contiguous():
        with pytest.raises(TypeError, match=r"mask is a .*BlockMask"):
            foveal.scaled_dot_product_attention(q, x, x, masked(causal))


@on(GPU)
def test_a_cuda_graph_takes_only_a_conversion(backend):
    q, k, v = operands(backend, 40, 40)
    mask = masked(causal, device="cuda")
    keywords, graph = foveal.convert_block_mask(mask, batch=1, heads=2), torch.cuda.CUDAGraph()
    expected = foveal.attention(q, k, v, mask=mask)
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="convert_block_mask"):
            foveal.attention(q, k, v, mask=mask)
        out = foveal.attention(q, k, v, **keywords)
    graph.replay()
    assert_same_bits(out, expected)
