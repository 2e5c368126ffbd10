"""What the conformance suite, whose lists stand for masks, leaves out: repeats, slots, faults and refusals."""

import math
from dataclasses import replace

import pytest
import torch

import foveal
from backends import BAD_ENTRY, BAD_LENGTH, BAD_PAGE, CPU, EMULATED, GPU, HOST, on
from foveal import KeyList
from oracle import assert_accurate, assert_all, assert_same_bits, indices, normal, operands, paged, ramp

ALL = HOST + EMULATED[1:] + GPU
KERNELS = EMULATED[1:] + GPU


def random_entries(backend, *lists, end, width):
    return torch.rand(*lists, end).argsort(-1)[..., :width].to(backend.device, torch.int32)


def mask_of(entries, end):
    return entries.new_zeros(*entries.shape[:-1], end, dtype=torch.bool).scatter_(-1, entries.long(), True)


@on(ALL)
@pytest.mark.parametrize(
    ("entries", "options", "means"),
    [
        ([[7, 1], [-1, 4], [-1, -5]], {}, [4, 4, 0]),
        ([[9, 9, 0]], {}, [6, 6, 6]),  # a key counts as often as it is listed
        ([[2, 0], [1, -1]], {"rows": 2, "keys": 4}, [23 / 6, 23 / 6, 5.5]),  # entry 2 has only keys 8 and 9
        ([[8, 2, 99]], {"counts": [2, 1, 0]}, [5, 8, 0]),
    ],
    ids=str,
)
def test_known_values(backend, entries, options, means):
    options = {name: indices(backend, x) if name == "counts" else x for name, x in options.items()}
    assert_all(foveal.attention(*ramp(backend, 3, 10), key_list=KeyList(indices(backend, entries), **options)), means)


@on(ALL)
def test_a_list_with_no_entries_shows_no_key(backend):
    out, lse = foveal.attention(*ramp(backend, 3, 10), key_list=KeyList(indices(backend, [])), return_lse=True)
    assert_all(out, 0)
    assert (lse == -math.inf).all()


@on(ALL)
def test_keys_and_pages_that_no_entry_lists_are_not_used(backend):
    q, k, v = operands(backend, 1, 320, heads=8)
    entries = random_entries(backend, 1, 1, 1, end=200, width=70)
    unlisted = ~mask_of(entries, 320).view(1, -1, 1, 1)
    cache = paged(backend, k.masked_fill(unlisted, math.nan), v.masked_fill(unlisted, math.nan), [320], 16)
    cache.page_table[:, 13:] = -1
    out = foveal.cached_attention(q, None, None, cache, key_list=KeyList(entries))
    assert_accurate(out, q, k, v, mask=mask_of(entries, 320))
    assert cache.status == 0


@on(ALL)
@pytest.mark.parametrize(("q_len", "page_size"), [(1, 16), (3, 24)])
def test_slots_give_the_bits_of_their_keys(backend, q_len, page_size):
    q, k, v = operands(backend, q_len, 150, batch=2, heads=8)
    cache = paged(backend, k, v, [150 - q_len] * 2, page_size)
    entries = random_entries(backend, 2, 1, q_len, end=149, width=90)
    entries[..., 0] = 149  # a key that the call appends
    pages = cache.page_table[:, None, None].take_along_dim(entries.long() // page_size, -1)
    slots = pages * page_size + entries % page_size
    k[:, -q_len:], v[:, -q_len:] = normal(backend, 2, 2, q_len, 2, 64)

    def call(key_list):
        return foveal.cached_attention(q, k[:, -q_len:], v[:, -q_len:], cache, causal=False, key_list=key_list)

    out = call(KeyList(slots, slots=True))
    assert_accurate(out, q, k, v, mask=mask_of(entries, 150))
    assert_same_bits(out, call(KeyList(entries)))


@on(ALL)
def test_slots_need_no_page_table_and_no_lengths(backend):
    q, k, _ = operands(backend, 1, 8, batch=3, heads=16, kv_heads=1, dim=576)
    cache = foveal.KVCache(k, k[..., :512], indices(backend, [0, 0, 0]))
    entries = random_entries(backend, 3, 1, 1, end=12, width=5)
    out = foveal.cached_attention(q, None, None, cache, key_list=KeyList(entries, keys=2, slots=True))
    pool = k.flatten(0, 1).expand(3, -1, -1, -1)
    assert_accurate(out, q, pool, pool[..., :512], mask=mask_of(entries, 12).repeat_interleave(2, -1))


@on(CPU + KERNELS)
@pytest.mark.parametrize("heads", [4, 40])
def test_a_long_list_is_accurate(backend, heads):
    """The CPU splits it, and a GPU sums it in segments."""
    q, k, v = operands(backend, 2, 6000, heads=heads, kv_heads=1, dim=32, dtype=torch.float32)
    entries = random_entries(backend, 1, 1, 2, end=2000, width=1500)
    out = foveal.attention(q, k, v, key_list=KeyList(entries, keys=3))
    assert_accurate(out, q, k, v, mask=mask_of(entries, 2000).repeat_interleave(3, -1))


def faulty_calls(backend, keys, lists):
    """A good call, and for each fault an element of the middle sequence, its bad value, a status and a message."""
    q, k, v = operands(backend, 1, 16 * keys, batch=3, heads=8)
    cache = paged(backend, k, v, [16 * keys] * 3, 4 * keys)
    entries, counts = indices(backend, [[[[3, 15, 0]]] * lists] * 3), indices(backend, [[[3]] * lists] * 3)
    faults = [
        (entries[1, :, 0, 1], 16, BAD_ENTRY, f"1 the entry 16; it must be below 16, since there are {16 * keys} slots"),
        (entries[1, :, 0, 1], 2**31 - 1, BAD_ENTRY, "the entry 2147483647"),
        (counts[1], 4, BAD_LENGTH, "sequence 1 a count of 4; it must be from 0 to 3"),
        (counts[1], -1, BAD_LENGTH, "a count of -1"),
        (cache.page_table[1, 3], 12, BAD_PAGE, r"cache.page_table\[1, 3\] is 12"),
    ]
    key_list = KeyList(entries, keys=keys, counts=counts)
    return lambda: foveal.cached_attention(q, None, None, cache, key_list=key_list), cache, faults


@on(ALL)
@pytest.mark.parametrize("fault", range(5))
@pytest.mark.parametrize(("keys", "lists"), [(4, 8), (16, 8), (4, 1)], ids=["gathered", "boxes", "decode"])
def test_a_bad_value_is_a_fault(backend, fault, keys, lists):
    call, cache, faults = faulty_calls(backend, keys, lists)
    element, value, status, message = faults[fault]
    expected = call()
    element.fill_(value)
    if not backend.reports_faults:
        with pytest.raises(ValueError, match=message):
            call()
        return
    out = call()
    assert cache.status == status
    assert out[1].isnan().all()
    assert_same_bits(out[::2], expected[::2])


@on(EMULATED[:1] + GPU[:1])
@pytest.mark.parametrize("place", [0, 599])
@pytest.mark.parametrize(
    ("mask", "plan"), [(None, "stream-K"), ([True] * 1000, "each list split over")], ids=["decode", "portable"]
)
def test_a_fault_in_any_split_of_a_list_spoils_its_query(backend, place, mask, plan):
    q, k, v = operands(backend, 2, 1000, heads=4, kv_heads=1)
    entries = random_entries(backend, 1, 1, 2, end=1000, width=600)
    expected_mask = mask_of(entries, 1000)
    entries[0, 0, 0, place] = 1000
    cache = foveal.KVCache(k, v, indices(backend, [1000]))
    call = {"causal": False, "key_list": KeyList(entries), "mask": mask and torch.tensor(mask, device=backend.device)}
    assert plan in foveal.explain(q, None, None, cache, **call)
    out = foveal.cached_attention(q, None, None, cache, **call)
    assert cache.status == BAD_ENTRY
    assert out[:, 0].isnan().all()
    assert_accurate(out[:, 1:], q[:, 1:], k, v, mask=expected_mask[:, :, 1:])


@on(CPU)
def test_refusals(backend):
    q, k, v = operands(backend, 6, 32, heads=8)
    cache, entries = paged(backend, k, v, [32], 16), torch.zeros(6, 2, dtype=torch.int32)
    slots = KeyList(entries, slots=True)

    def refused(message, key_list, cache=cache, **options):
        with pytest.raises(ValueError, match=message):
            foveal.cached_attention(q, None, None, cache, key_list=key_list, **options)

    refused(r"broadcast to \[B = 1, H or Hkv = 8, ceil\(Sq / rows\) = 6, n\]", KeyList(entries.expand(4, -1, -1)))
    refused(r"ceil\(Sq / rows\) = 2", KeyList(entries, rows=4))
    refused("key_list.counts has shape", KeyList(entries, counts=torch.zeros(5, dtype=torch.int32)))
    refused("key_list.rows is 0", KeyList(entries, rows=0))
    refused("key_list.keys is -1", KeyList(entries, keys=-1))
    refused("2 entries in a list", KeyList(entries, keys=2**28))
    refused("the shape of key_list.indices allows from 0 to 5", KeyList(entries[:5]), q_lengths=torch.tensor([6]))
    refused("a slot has no position; turn causal off", slots)
    refused("beside window", slots, causal=False, window=(3, None))
    refused("beside cache.left_padding", slots, replace(cache, left_padding=torch.tensor([1])), causal=False)
    refused("there are 32 slots in cache.k", KeyList(entries + 32, slots=True), causal=False)
    with pytest.raises(ValueError, match="there is no cache"):
        foveal.attention(q, k, v, key_list=slots)
    with pytest.raises(ValueError, match="key_list is given with an E4M3 q"):
        foveal.attention(*(x.to(torch.float8_e4m3fn) for x in (q, k, v)), key_list=KeyList(entries))
