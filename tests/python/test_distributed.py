"""foveal.distributed, in real processes on gloo, and rank by rank on one device."""

import contextlib
import io
import math
import os
import random
import runpy
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import foveal
from backends import GPU, Backend, on
from foveal import distributed
from foveal.distributed import _local
from foveal.distributed._axis import GroupAxis
from oracle import assert_accurate, assert_same_bits, operands, plain_attention
from threaded_ranks import in_turn
from worlds import World, mesh_of

HOST = Backend("cpu", "cpu")
LIMITS = {"int8": 0.045, "fp8": 0.06}  # as in one process
MESHES = [
    *[("ulysses", (ranks,)) for ranks in (1, 2, 3, 4)],
    *[("ring", shape) for shape in [(1,), (2,), (3,), (4,), (9,), (2, 2), (2, 3)]],
    *[("attention2d", shape) for shape in [(2, 2), (3, 3), (2, 3), (1, 2), (3, 1), (2, 2, 2)]],
]
on_each_mesh = pytest.mark.parametrize(("scheme", "shape"), MESHES, ids=[f"{a}{list(b)}" for a, b in MESHES])


@pytest.fixture(scope="module")
def worlds():
    started = []
    yield started
    for world in started:
        world.close()


@pytest.fixture
def world(worlds, tmp_path_factory):
    if not (worlds and worlds[-1].is_open):
        worlds.append(World(9, tmp_path_factory.mktemp("world")))
    return worlds[-1]


def shard_of_rank(scheme, shape, q, k, v, splits, options):
    mesh, rank = mesh_of(shape), dist.get_rank()
    if mesh.get_coordinate() is None:
        return None
    q, k, v = (x.split(counts, 1)[rank] for x, counts in zip((q, k, v), (*splits, splits[1]), strict=True))
    if "key_mask" in options:
        options["key_mask"] = options["key_mask"].split(splits[1], 1)[rank]
    return getattr(distributed, scheme)(q, k, v, mesh=mesh, **options)


def shared_out(world, scheme, shape, q, k, v, splits=None, **options):
    """The ranks' results, joined. By default the tokens are shared out as evenly as they can be."""
    ranks = math.prod(shape)
    splits = splits or [[part.shape[1] for part in x.tensor_split(ranks, 1)] for x in (q, k)]
    results = world.run(shard_of_rank, scheme, shape, q, k, v, splits, options)[:ranks]
    outs, lses = zip(*results, strict=True) if options.get("return_lse") else (results, None)
    assert [out.shape[1] for out in outs] == splits[0]
    assert all(out.is_contiguous() for out in outs)
    return (torch.cat(outs, 1), torch.cat(lses, 2)) if lses else torch.cat(outs, 1)


def relative_error(out, exact):
    return float((out.double() - exact).norm() / exact.double().norm())


def any_splits(tokens, ranks, draw):
    return [end - start for start, end in pairwise([0, *sorted(draw.choices(range(tokens + 1), k=ranks - 1)), tokens])]


@on_each_mesh
def test_the_ranks_agree_with_one_process(world, scheme, shape):
    for tokens, dtype, causal in (144, torch.bfloat16, False), (144, torch.float32, True), (149, torch.float16, True):
        q, k, v = operands(HOST, tokens, tokens, heads=12, kv_heads=12, dim=16, dtype=dtype)
        assert_accurate(shared_out(world, scheme, shape, q, k, v, causal=causal), q, k, v, causal=causal)


@on_each_mesh
def test_any_lengths_go_with_gqa_padding_and_causal_masks(world, scheme, shape):
    """Some ranks have no tokens, some only padding, and some rows see no key."""
    draw, ranks = random.Random(0), math.prod(shape)
    for kv_heads, q_len, kv_len, causal in [
        (1, 40, 40, True),
        (2, 23, 61, True),
        (4, 50, 19, True),
        (3, 31, 44, "top_left"),
        (6, 44, 31, "top_left"),
        (2, 37, 5, False),
        (12, 2, 30, False),
    ]:
        sizes = {"batch": 3, "heads": 12, "kv_heads": kv_heads, "dim": 8, "v_dim": 5, "dtype": torch.float32}
        q, k, v = operands(HOST, q_len, kv_len, **sizes)
        keep = torch.stack([torch.rand(kv_len) < 0.7, torch.arange(kv_len) < kv_len // 3, torch.zeros(kv_len).bool()])
        splits = [any_splits(tokens, ranks, draw) for tokens in (q_len, kv_len)]
        options = {"causal": causal, "scale": 0.5, "return_lse": True}
        told = {"q_splits": splits[0], "kv_splits": splits[1]} if kv_heads % 2 else {}
        results = shared_out(world, scheme, shape, q, k, v, splits, key_mask=keep, **told, **options)
        with foveal.use_backend("reference"):
            torch.testing.assert_close(results, foveal.attention(q, k, v, mask=keep[:, None, None], **options))


@pytest.mark.parametrize(("scheme", "shape"), [mesh for mesh in MESHES if math.prod(mesh[1]) in (2, 3, 4, 9)], ids=str)
def test_eight_bits_keep_their_limits(world, scheme, shape):
    heads = shape[-1] if scheme == "ulysses" else 2
    q, k, v = operands(HOST, 740, 740, heads=heads, kv_heads=1)
    exact = plain_attention(q.double(), k.double(), v.double())
    for precision, limit in LIMITS.items():
        error = relative_error(shared_out(world, scheme, shape, q, k, v, precision=precision), exact)
        assert 0.02 < error <= limit  # 16 bits would give a tenth of it


@pytest.mark.parametrize(("scheme", "shape"), [("ulysses", (3,)), ("ring", (2, 2)), ("attention2d", (2, 2))], ids=str)
def test_e4m3_inputs_travel_with_their_scales(world, scheme, shape):
    codes = [x.to(torch.float8_e4m3fn) for x in operands(HOST, 101, 101, batch=2, heads=6, kv_heads=2)]
    scales = 0.5, torch.tensor([0.5, 2.0]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    q, k, v = codes[0].double() * 0.5, codes[1].double() * scales[1][:, None], codes[2].double()
    out = shared_out(world, scheme, shape, *codes, qkv_scales=scales)
    assert out.dtype == torch.bfloat16
    assert relative_error(out, plain_attention(q, k, v * scales[2][:, None, :, None])) <= LIMITS["fp8"]


def test_qs_scale_may_be_given_for_each_kv_head(world):
    codes = [x.to(torch.float8_e4m3fn) for x in operands(HOST, 20, 20, heads=6, kv_heads=2)]
    grouped = torch.tensor([0.5, 2.0])
    out, expected = (
        shared_out(world, "ulysses", (3,), *codes, qkv_scales=(x, None, None))
        for x in (grouped, grouped.repeat_interleave(3))
    )
    assert torch.equal(out, expected)


def test_a_float_key_mask_is_added(world):
    q, k, v = operands(HOST, 30, 30, batch=2, dtype=torch.float32)
    bias = torch.randn(2, 30)
    assert_accurate(shared_out(world, "ring", (2, 2), q, k, v, key_mask=bias), q, k, v, mask=bias[:, None, None])


def attend_in_a_slice(videos):
    mesh = mesh_of((3, 3), ("tokens", "videos"))
    place, video = mesh.get_coordinate()
    return distributed.ring(*(x[video, None].chunk(3, 1)[place] for x in videos), mesh=mesh["tokens"], causal=True)


def test_slices_of_a_mesh_each_take_their_own_sequence(world):
    q, k, v = operands(HOST, 30, 30, batch=3)
    outs = world.run(attend_in_a_slice, (q, k, v))
    assert_accurate(torch.cat([torch.cat(outs[video::3], 1) for video in range(3)]), q, k, v, causal=True)


def events_in_a_ring():
    events = []

    def note(event, function):
        return lambda *arguments, **options: (events.append(event), function(*arguments, **options))[1]

    def start(*arguments):
        return note("wait", real_start(*arguments))

    mesh, real_start = mesh_of((3,)), note("send", GroupAxis._start)
    with (
        mock.patch.object(GroupAxis, "_start", start),
        mock.patch.object(_local, "attention", note("attend", foveal.attention)),
    ):
        if mesh.get_coordinate():
            distributed.ring(*torch.randn(3, 1, 4, 2, 8), mesh=mesh, causal=True, q_splits=[4, 4, 4])
    return " ".join(events)


def test_a_ring_attends_while_keys_travel_and_skips_those_that_are_hidden(world):
    busy, idle = "send send attend wait wait", "send send wait wait"
    assert world.run(events_in_a_ring)[:3] == [f"{busy} {idle}", f"{busy} {busy}", f"{busy} {busy} attend"]


def test_a_causal_grid_takes_no_key_that_its_rows_cannot_see(monkeypatch):
    scores = []

    def attention(q, k, v, **options):
        shown = foveal.attention(q * 0, k, v, **options | {"out": None})[1].exp().round()
        assert shown.max() == k.shape[1]
        scores.append(int(shown.sum()))
        return foveal.attention(q, k, v, **options)

    monkeypatch.setattr(_local, "attention", attention)
    in_turn((3, 3, 1), *torch.randn(3, 1, 90, 1, 8), causal=True)
    assert sum(scores) == 90 * 91 // 2


def refusal(scheme, shape, names, changes):
    mesh = mesh_of(shape, names) if isinstance(shape, tuple) else DeviceMesh("cpu", shape)
    if mesh.get_coordinate() is None:
        return None
    q, k, v = torch.randn(3, 1, 5, 4, 8)
    with mock.patch.object(GroupAxis, "_start", side_effect=AssertionError("a rank communicated")):
        try:
            getattr(distributed, scheme)(**{"q": q, "k": k, "v": v, "mesh": mesh} | changes)
        except (TypeError, ValueError) as error:
            return str(error)


@pytest.mark.parametrize(
    ("scheme", "shape", "names", "changes", "message"),
    [
        ("ulysses", (3,), None, {}, "4 heads, which 3 ranks of Ulysses cannot share"),
        ("ring", (2, 3), None, {}, "4 heads, which 3 ranks of Ulysses cannot share"),
        ("ulysses", (2, 2), None, {}, "this scheme takes (ulysses)"),
        ("attention2d", (4,), None, {}, "takes (rows, columns) or (rows, columns, ulysses)"),
        ("ring", (2, 2), ("ulysses", "ring"), {}, "takes (ring) or (ring, ulysses)"),
        ("ring", [1, 0], None, {}, "must rise"),
        ("ring", (2,), None, {"mesh": None}, "pass a DeviceMesh"),
        ("ring", (2,), None, {"window": 4}, "window is not an option"),
        ("ring", (2,), None, {"causal": "top"}, "causal is 'top'"),
        ("ring", (2,), None, {"precision": "int4"}, "precision is 'int4'"),
        ("ring", (2,), None, {"q": torch.zeros(5, 4, 8)}, "q has shape [5, 4, 8]"),
        ("ring", (2,), None, {"q": torch.zeros(1, 5, 4, 8, device="meta")}, "q is on meta"),
        ("ring", (2,), None, {"k": torch.zeros(1, 5, 4, 7)}, "k has shape [1, 5, 4, 7]"),
        ("ulysses", (2,), None, {"v": torch.zeros(1, 5, 4, 8).half()}, "v has dtype float16"),
        ("ring", (2,), None, {"key_mask": torch.ones(1, 10).bool()}, "it must be [1, 5]"),
        ("ring", (2,), None, {"key_mask": torch.ones(1, 5).int()}, "has dtype int32"),
        ("ring", (2,), None, {"qkv_scales": (1.0, 1.0, 1.0)}, "scale"),
        ("ring", (2,), None, {"q_splits": [5]}, "each of the mesh's 2 ranks"),
        ("ring", (2,), None, {"q_splits": torch.tensor([5, 5])}, "pass a list of ints"),
        ("ring", (2,), None, {"q_splits": [5, 5], "kv_splits": [4, 6]}, "holds 5 such tokens"),
        ("ring", (2,), None, {"kv_splits": [5, 5]}, "pass both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_rank_refuses_before_any_communicates(world, scheme, shape, names, changes, message):
    ranks = math.prod(shape) if isinstance(shape, tuple) else len(shape)
    for answer in world.run(refusal, scheme, shape, names, changes)[:ranks]:
        assert message in answer


def disagree(option):
    is_odd, qkv = dist.get_rank() == 3, torch.randn(3, 1, 5, 4, 8).to(torch.float8_e4m3fn)
    value = {"causal": is_odd, "qkv_scales": (1.0, 1.0 + is_odd, None)}[option]
    with pytest.raises(ValueError, match=r"ranks 0 and 3 make different calls|not in") as error:
        distributed.attention2d(*qkv, mesh=mesh_of((2, 2)), **{option: value})
    return "different calls" in str(error.value)


@pytest.mark.parametrize("option", ["causal", "qkv_scales"])
def test_ranks_that_disagree_all_raise(world, option):
    assert world.run(disagree, option) == [True] * 4 + [False] * 5


def use_in_a_model():
    mesh = mesh_of((2,))
    if mesh.get_coordinate():
        q, k, v = torch.randn(3, 1, 5, 4, 8)

        def layer(k):
            return 2 * distributed.ulysses(q + 1, k, v, mesh=mesh)

        compiled = torch.compile(layer, backend="eager") if dist.get_rank() == 0 else layer  # it takes seconds
        assert_same_bits(compiled(k), layer(k))
        with pytest.raises(RuntimeError, match="computes no gradients"):
            layer(k.requires_grad_()).sum().backward()


def test_a_compiled_model_runs_and_a_backward_pass_raises(world):
    world.run(use_in_a_model)


def print_the_example():
    main = runpy.run_path(Path(__file__).parents[2] / "examples/many_gpus.py")["main"]
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE="1000"),  # more than the GPUs
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch("sys.argv", ["many_gpus.py", "--tokens", "50", "--heads", "9", "--causal"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        main()
    return output.getvalue().splitlines()


def test_the_example_runs_every_scheme(world):
    _, *rows = world.run(print_the_example)[0]
    assert [row[:17].strip() for row in rows] == ["ulysses", "ring", "ring and ulysses", "attention2d"]
    assert all(float(row.split()[-1]) <= torch.finfo(torch.bfloat16).eps for row in rows)


# One device


def test_a_rank_that_fails_stops_the_others(monkeypatch):
    def attention(q, *operands, **options):
        if q.shape[1] == 3:  # only the last rank's
            raise RuntimeError("out of memory")
        return foveal.attention(q, *operands, **options)

    monkeypatch.setattr("foveal.distributed._local.attention", attention)
    with pytest.raises(RuntimeError, match="out of memory"):
        in_turn((3, 1), *torch.randn(3, 1, 11, 2, 8))


@on(GPU)
@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1)], ids=str)
def test_the_gpu_kernels_take_a_ranks_tensors(backend, shape):
    q, k, v = operands(backend, 301, 301, batch=2, heads=2, kv_heads=1)
    assert_accurate(in_turn(shape, q, k, v, causal=True), q, k, v, causal=True)


@on(GPU[1:])
@pytest.mark.parametrize(
    "shape", [(2, 2, 1), (3, 3, 1), (9, 1), (2, 2)], ids=["grid2", "grid3", "ring9", "ring2-ulysses2"]
)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("precision", [None, "int8"], ids=["16bit", "int8"])
def test_the_ranks_of_a_video_agree_with_one_call(backend, shape, causal, precision):
    q, k, v = torch.randn(3, 1, 32760, 4, 128, dtype=torch.bfloat16, device=backend.device)
    out = in_turn(shape, q, k, v, causal=causal, precision=precision)
    limit = LIMITS[precision] if precision else torch.finfo(q.dtype).eps
    assert relative_error(out, foveal.attention(q, k, v, causal=causal)) <= limit


@on(GPU[:1])
def test_nccl_takes_the_transfers_of_one_rank(backend, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        axis = GroupAxis(dist.group.WORLD)
        for dtype in torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64:
            x = (4 * torch.randn(2, 7, 3, 8, device=backend.device)).relu().to(dtype)
            assert_same_bits(axis.pass_on(x, 7)(), x)
            assert_same_bits(axis.gather(x, [7])(), x)
    finally:
        dist.destroy_process_group()


def test_ulysses_takes_sparsity(world):
    q, k, v = operands(HOST, 700, 700, heads=6, kv_heads=3, dtype=torch.float32)
    sparsity, key_mask = foveal.Sol(keep=[(0, 30)]), torch.rand(1, 700) < 0.9
    out = shared_out(world, "ulysses", (3,), q, k, v, sparsity=sparsity, key_mask=key_mask)
    torch.testing.assert_close(out, foveal.attention(q, k, v, sparsity=sparsity, mask=key_mask[:, None, None]))
    with pytest.raises(ValueError, match="use ulysses"):
        distributed._call.run([distributed.Solo(), distributed.Solo()], q, k, v, sparsity=sparsity)
