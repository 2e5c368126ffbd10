"""The arrays of other libraries: a minimal one that is made here, JAX, and on a GPU CuPy."""

import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import foveal
from backends import GPU, HOST, on
from foveal._runtime._streams import CallersStream
from oracle import assert_same_bits, indices, operands


class Bare:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Foreign(Bare):
    """Has a library too."""

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda x: type(self)(torch.from_dlpack(x)))


class Unversioned(Foreign):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def read_only(tensor):
    array = tensor.numpy()
    array.flags.writeable = False
    return Foreign(array)


@pytest.fixture
def jnp():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax.numpy


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
def test_results_are_of_the_callers_kind(backend, kind):
    q, k, v = operands(backend, 5, 9, batch=2)
    rope = foveal.Rope.from_config({"head_dim": 64, "rope_theta": 1e4}, positions=9)
    arrays = {"kv_lengths": torch.tensor([9, 4]), "sinks": torch.randn(2).half(), "mask": torch.rand(5, 9) < 0.8}
    arrays = {name: x.to(backend.device) for name, x in arrays.items()}
    expected = foveal.attention(q, k, v, **arrays, rope=rope, return_lse=True)
    foreign = {name: kind(x) for name, x in {"q": q, "k": k, "v": v, **arrays}.items()}
    results = foveal.attention(**foreign, rope=foveal.Rope(kind(rope.table)), return_lse=True)
    merged = foveal.merge(*([x] * 40 for x in results))
    for result, value in zip(
        (*results, *merged), (*expected, *foveal.merge(*([x] * 40 for x in expected))), strict=True
    ):
        assert type(result) is kind
        assert_same_bits(result.array, value)
    assert foveal.explain(**foreign) == foveal.explain(q, k, v, **arrays)


def test_an_array_with_no_library_gets_a_tensor():
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    assert_same_bits(foveal.attention(Bare(q), k, v.numpy()), foveal.attention(q, k, v))


def test_a_cache_and_out_are_written_in_place(backend):
    q, k, v = operands(backend, 3, 3)
    pools, out = k.new_zeros(2, 1, 8, 2, 64), Foreign(torch.empty_like(q))
    cache = foveal.KVCache(*map(Foreign, pools), Foreign(indices(backend, [0])))
    assert foveal.cached_attention(*map(Foreign, (q, k, v)), cache, out=out) is out
    assert_same_bits(out.array, foveal.cached_attention(q, None, None, foveal.KVCache(*pools, indices(backend, [3]))))
    foveal.write_cache(Foreign(k[0]), Foreign(v[0]), cache, Foreign(indices(backend, [5, 6, 7])))
    assert_same_bits(pools[:, :, :3], torch.stack([k, v]))
    assert_same_bits(pools[:, :, 5:], torch.stack([k, v]))
    assert cache.status == 0


def test_prefixes_are_found_and_taken(backend):
    q, (k, v) = operands(backend, 1, 1, batch=2)[0], operands(backend, 1, 1024, batch=3)[1:]
    lengths, table = indices(backend, [1030, 1027]), indices(backend, [[2, 0], [2, 1]])
    cache = foveal.KVCache(k, v, lengths, page_table=table)
    foreign = foveal.KVCache(Foreign(k), Foreign(v), Foreign(lengths), page_table=Foreign(table))
    expected, found = foveal.find_prefixes(cache), foveal.find_prefixes(foreign)
    assert type(found) is Foreign
    assert found.array[:, 0, 1].tolist() == [1024, 1024]
    assert foveal.find_prefixes(foreign, out=(out := Foreign(torch.zeros_like(expected)))) is out
    assert torch.equal(out.array, expected)
    result = foveal.cached_attention(Foreign(q), None, None, foreign, prefixes=found)
    assert_same_bits(result.array, foveal.cached_attention(q, None, None, cache, prefixes=expected))


@pytest.fixture(params=["unversioned", "flagged", "jax"])
def immutable(request):
    if request.param == "jax":
        return request.getfixturevalue("jnp").from_dlpack
    return Unversioned if request.param == "unversioned" else read_only


@pytest.mark.parametrize("kind_of_q", [Foreign, torch.as_tensor, np.asarray])
def test_an_immutable_array_is_never_written(immutable, kind_of_q):
    x, lse, slots = kind_of_q(torch.ones(1, 1, 2, 8)), kind_of_q(torch.ones(1, 2, 1)), kind_of_q(torch.tensor([0]))
    out, other_lse, k, v = (immutable(torch.zeros(shape)) for shape in [(1, 1, 2, 8), (1, 2, 1), *[(1, 4, 2, 8)] * 2])
    cache = foveal.KVCache(k, v, kind_of_q(torch.tensor([1])))
    token, writable = kind_of_q(torch.ones(1, 2, 8)), kind_of_q(torch.ones(1, 1, 2, 8))
    for call in (
        lambda: foveal.attention(x, x, x, out=out),
        lambda: foveal.attention(x, x, x, return_lse=True, out=(writable, other_lse)),
        lambda: foveal.merge([x], [lse], out=(out, other_lse)),
        lambda: foveal.cached_attention(x, x, x, cache),
        lambda: foveal.write_cache(token, token, cache, slots),
    ):
        with pytest.raises((TypeError, ValueError), match=r"is read-only|pass arrays of one library"):
            call()
    assert not any(torch.from_dlpack(each).any() for each in (out, other_lse, k, v))


@pytest.mark.parametrize("kind", [Foreign, torch.as_tensor, np.asarray])
def test_immutable_prefixes_are_never_written(immutable, kind):
    pool, out = kind(torch.ones(1, 4, 2, 8)), immutable(torch.zeros(1, 4, 2, dtype=torch.int32))
    cache = foveal.KVCache(pool, pool, kind(torch.tensor([1])), page_table=kind(torch.tensor([[0]])))
    with pytest.raises((TypeError, ValueError), match=r"is read-only|pass arrays of one library"):
        foveal.find_prefixes(cache, out=out)
    assert not torch.from_dlpack(out).any()


def test_what_cannot_be_viewed_is_refused():
    x = np.ones((1, 3, 2, 8), np.float32)
    with pytest.raises(ValueError, match="k has a negative stride"):
        foveal.attention(Foreign(x), Foreign(x[:, ::-1]), x)
    with pytest.raises(TypeError, match="k is a masked array"):
        foveal.attention(Foreign(x), np.ma.array(x), x)
    with pytest.raises(ValueError, match="v cannot be read through DLPack"):
        foveal.attention(Foreign(x), x, Foreign(torch.ones(x.shape, requires_grad=True)))
    with pytest.raises(TypeError, match="out_dtype is 'fast'"):
        foveal.attention(Foreign(x), x, x, out_dtype="fast")
    for device, message in ((10, 0), "k is on a device of DLPack's type 10"), ((2, 0), "k is on a GPU, but q is not"):
        elsewhere = Foreign(x)
        elsewhere.__dlpack_device__ = lambda device=device: device
        with pytest.raises(ValueError, match=message):
            foveal.attention(Foreign(x), elsewhere, x)


def test_numpys_own_arrays_may_be_reversed_among_others():
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    out = foveal.attention(Foreign(q), k.numpy()[:, ::-1], v, kv_lengths=np.array([4]))
    torch.testing.assert_close(out.array, foveal.attention(q, k.flip(1), v, kv_lengths=torch.tensor([4])))


class TestJax:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
    @on(HOST)
    def test_arrays_give_arrays(self, backend, jnp, dtype):
        tensors = operands(backend, 5, 9, heads=4, dtype=dtype)
        q, k, v = (jnp.from_dlpack(x) * 1 for x in tensors)  # which JAX computes in the background
        with foveal.cross_check():
            results = foveal.attention(q, k, v, causal=True, kv_lengths=jnp.array([7]), return_lse=True)
        expected = foveal.attention(*tensors, causal=True, kv_lengths=torch.tensor([7]), return_lse=True)
        for result, value in zip(results, expected, strict=True):
            assert type(result) is type(q)
            assert_same_bits(torch.from_dlpack(result), value)

    def test_it_agrees_with_jaxs_attention_and_reads_a_cache(self, jnp):
        import jax

        qkv = jnp.from_dlpack(torch.randn(2, 9, 8 * 16))
        q, k, v = foveal.split_qkv(qkv, 4, 2)
        expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        np.testing.assert_allclose(foveal.attention(q, k, v, causal=True), expected, atol=1e-5)
        out = foveal.cached_attention(q[:, -1:], None, None, foveal.KVCache(k, v, jnp.array([9, 9])))
        np.testing.assert_allclose(out, expected[:, -1:], atol=1e-5)

    def test_its_dtypes_name_the_result(self, jnp):
        x = jnp.ones((1, 3, 2, 16), jnp.bfloat16)
        out = foveal.attention(x, x, x, out_dtype=jnp.float8_e4m3fn, out_scale=2.0)
        assert out.dtype == jnp.float8_e4m3fn
        assert (np.asarray(out, np.float32) == 2).all()
        with pytest.raises(TypeError, match="both torch and q's library"):
            foveal.attention(x, x, x, out_dtype=torch.float4_e2m1fn_x2)

    def test_a_traced_array_is_refused(self, jnp):
        import jax

        with pytest.raises(ValueError, match=r"q cannot be read through DLPack.*Tracer"):
            jax.jit(lambda x: foveal.attention(x, x, x))(jnp.ones((1, 3, 2, 8)))

    def test_it_needs_no_torch(self, jnp):
        program = """
import sys
sys.modules["torch"] = None
import jax
import foveal

x = jax.numpy.ones((1, 3, 2, 8), device=jax.devices("cpu")[0])
out = foveal.attention(x, x, x)
print(type(out) is type(x), out.mean())
for keywords in {"v": x, "out": 0 * x}, {"v": x.astype("bfloat16")}:
    try:
        foveal.attention(x, x, **keywords)
    except ValueError as error:
        print(*str(error).split()[:3])
"""
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert result.stdout == "True 1.0\nout is read-only;\nv cannot be\n", result.stderr


class TestTheOrderOfStreams:
    """On stand-ins for torch's streams, of which the current one is 7 and the default one 0."""

    @pytest.fixture
    def events(self):
        events = []

        def stream(number, device=None):
            return SimpleNamespace(
                cuda_stream=number,
                synchronize=lambda: events.append(f"the host waits for {number}"),
                wait_stream=lambda other: events.append(f"{number} waits for {other.cuda_stream}"),
            )

        with mock.patch.multiple(
            torch.cuda,
            current_stream=lambda gpu: stream(7),
            default_stream=lambda gpu: stream(0),
            ExternalStream=stream,
            device=nullcontext,
            stream=lambda each: nullcontext(events.append(f"run on {each.cuda_stream}")),
        ):
            yield events

    @staticmethod
    def array(stream):
        if stream == "torch":
            return torch.ones(1)
        return SimpleNamespace(**{"__cuda_array_interface__": {"stream": stream}} if stream else {})

    @pytest.mark.parametrize(
        ("streams", "number", "expected"),
        [
            ([9, 9], 9, ["run on 9"]),
            ([1, 1], 1, ["run on 0"]),
            ([None], 7, ["run on 7", "the host waits for 7"]),
            ([9, 8], 9, ["run on 9", "the host waits for 9"]),
            ([9, "torch", "torch"], 9, ["run on 9", "9 waits for 7", "7 waits for 9"]),
            ([7, "torch"], 7, ["run on 7"]),
        ],
    )
    def test_each_library_waits_for_the_others(self, events, streams, number, expected):
        arrays = list(map(self.array, streams))
        stream = CallersStream(arrays[0], "q", 0)
        with stream.entered():
            assert set(map(stream.admit, arrays)) == {number}
        assert events == expected

    def test_each_producer_is_told_the_stream(self, events):
        class OnGpu(Foreign):
            __cuda_array_interface__ = property(lambda self: {"stream": 9})

            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self, stream, **keywords):
                events.append(f"{stream} waits for an array")
                return super().__dlpack__(**keywords)

        tensors = torch.randn(3, 1, 5, 2, 8)
        assert_same_bits(foveal.attention(*map(OnGpu, tensors)).array, foveal.attention(*tensors))
        assert events == ["run on 9", *["9 waits for an array"] * 3]

    def test_the_per_thread_stream_is_refused(self, events):
        with pytest.raises(ValueError, match="q is on the per-thread default stream"):
            CallersStream(self.array(2), "q", 0)


@pytest.mark.parametrize("is_default", [False, True])
@on(GPU)
def test_cupy_runs_on_its_current_stream(backend, is_default):
    cupy = pytest.importorskip("cupy")
    tensors = operands(backend, 2048, 2048, dtype=torch.float16)
    expected, sources = foveal.attention(*tensors, causal=True), list(map(cupy.from_dlpack, tensors))
    torch.cuda.synchronize()
    stream = cupy.cuda.Stream.null if is_default else cupy.cuda.Stream(non_blocking=True)
    with stream, mock.patch.object(foveal._core, "attend", wraps=foveal._core.attend) as attend:
        with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)  # so that a call on any other stream would read the copies too early
        out = foveal.attention(*(x.copy() for x in sources), causal=True)
        assert type(out) is cupy.ndarray
        assert attend.call_args.args[7] == stream.ptr
        assert_same_bits(torch.from_numpy(out.get()), expected.cpu())


@on(GPU)
def test_jax_runs_on_a_gpu(backend):
    jnp = pytest.importorskip("jax.numpy")
    if jnp.ones(1).device.platform != "gpu":
        pytest.skip("JAX has no CUDA plugin")
    tensors = operands(backend, 2048, 2048)
    out = foveal.attention(*(jnp.from_dlpack(x) * 1 for x in tensors), causal=True)
    assert_same_bits(torch.from_dlpack(out * 1), foveal.attention(*tensors, causal=True))
