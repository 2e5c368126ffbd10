"""libfoveal.so through ctypes gives Python's bits, with every option. tests/c has its refusals."""

import ctypes
import dataclasses
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_bool, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
import torch

import foveal
import test_options as groups
from backends import CPU, GPU, on
from foveal import _core
from foveal._runtime._launch import to_host
from manual import ROOT
from oracle import assert_same_bits
from test_options import BATCH, DIM, HEADS, TOKENS

FP8, NVFP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
DTYPES = (
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
    torch.int32,
    torch.bool,
    FP8,
    torch.int8,
    NVFP4,
    torch.int64,
    torch.float8_e5m2,
    torch.uint8,
)
CANCELLED = 6
Allocate, Progress = CFUNCTYPE(c_void_p, c_size_t, c_void_p), CFUNCTYPE(c_bool, c_size_t, c_size_t, c_void_p)


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 4),
    )


def view(x):
    device = (1, x.get_device()) if x.is_cuda else (0, 0)
    return CTensor(x.data_ptr(), DTYPES.index(x.dtype), device, x.ndim, tuple(x.shape), x.stride())


class Library:
    """Calls foveal_NAME, and raises if it fails."""

    def __init__(self, path):
        self.path, self.raw = path, ctypes.CDLL(path)
        self.raw.foveal_last_error.restype = self.raw.foveal_version.restype = c_char_p

    def __getattr__(self, name):
        def checked(*arguments):
            code = getattr(self.raw, f"foveal_{name}")(*(x.encode() if isinstance(x, str) else x for x in arguments))
            if code:
                raise RuntimeError(code, self.raw.foveal_last_error().decode())

        return checked

    def get(self, name, kind, *arguments):
        """For a function whose last argument receives its result."""
        result = kind()
        getattr(self, name)(*arguments, byref(result))
        return result if kind is c_void_p else result.value

    def new_call(self, options):
        call = self.get("call_create", c_void_p)
        for name, value in options.items():
            option = _core.SCHEMA[name]
            convert = {"integer": c_int64, "real": c_double, "flag": c_bool, "choice": option.choices.__getitem__}
            value = byref(view(value)) if option.kind == "tensor" else convert[option.kind](value)
            getattr(self, f"call_set_{option.kind}")(call, name, value)
        return call

    def new_context(self, backend="auto"):
        context = self.get("context_create", c_void_p)
        self.context_set_backend(context, backend)
        return context


@pytest.fixture(scope="module")
def c():
    build = os.environ.get("FOVEAL_BUILD_DIR") or pytest.skip("needs the build that `make test` makes")
    with pytest.MonkeyPatch.context() as patch:
        if nvrtc := re.search(r"/\S*libnvrtc\.so[.\d]*", _core.describe_machine()):  # it searches no Python packages
            patch.setenv("FOVEAL_NVRTC", nvrtc[0])
        yield Library(Path(build, "libfoveal.so"))


def tokens(*rows, dtype=torch.float32):
    return dict(zip("qkv", torch.randn(3, *rows, HEADS, DIM).to(dtype), strict=True))


def packed():
    offsets = {"q_offsets": torch.tensor([0, 5, 12]), "kv_offsets": torch.tensor([0, 9, 12])}
    return tokens(TOKENS) | offsets | {"max_q_len": 7, "max_kv_len": 9, "batch_invariant": True, "return_lse": True}


def eight_bit_inputs():
    scales = {"qkv_scales": (0.5, 0.25, 2.0), "out_scale": 3.0, "out_dtype": NVFP4}
    return tokens(BATCH, TOKENS, dtype=FP8) | scales


def eight_bit_products():
    return tokens(BATCH, TOKENS, dtype=torch.bfloat16) | {"precision": "8bit"}


def sol():
    return tokens(BATCH, 400) | {"sparsity": foveal.Sol(0.5, keep=[(0, 9)])}


def listed_slots():
    cache = foveal.KVCache(*torch.randn(2, BATCH, 16, HEADS, DIM), torch.tensor([13, 13]))
    return tokens(BATCH, 1) | {"cache": cache, "key_list": foveal.KeyList(torch.tensor([29, 2, 13]), slots=True)}


def four_bit_cache():
    pools = torch.randint(256, (2, BATCH, 16, HEADS, DIM // 2), dtype=torch.uint8).view(NVFP4)
    k_scales, v_scales = torch.rand(2, BATCH, 16, HEADS, DIM // 16).to(FP8)
    cache = foveal.KVCache(*pools, torch.tensor([13, 13]), k_block_scales=k_scales, v_block_scales=v_scales)
    return tokens(BATCH, 2) | {"cache": cache}


def shared_prefix():
    cache = groups.shared_pages()
    with foveal.use_backend("cpu"):
        prefixes = foveal.find_prefixes(cache)
    cache = dataclasses.replace(cache, k=cache.k.bfloat16(), v=cache.v.bfloat16())
    return tokens(BATCH, 1, dtype=torch.bfloat16) | {"cache": cache, "prefixes": prefixes}


def eight_bit_cache():
    return {"k_scale": 0.05, "v_scale": 0.02}


def arguments_of(group):
    if group not in (*groups.CACHES, eight_bit_cache):
        return tokens(BATCH, TOKENS) | group()
    pools = torch.randn(2, BATCH, 16, HEADS, DIM)
    pools = (pools * 30).to(torch.int8) if group is eight_bit_cache else pools
    cache = foveal.KVCache(*pools, torch.tensor([13, 13]), **group())
    rope = foveal.Rope.from_config(groups.ROPE_CONFIG)
    return tokens(BATCH, 2) | {"cache": cache, "window": 8, "sink_tokens": 2, "rope": rope}


GROUPS = [*groups.GROUPS, *groups.CACHES, packed, eight_bit_inputs, eight_bit_products, eight_bit_cache]
GROUPS += [four_bit_cache, listed_slots, sol, shared_prefix]


def run_in_python(arguments, monkeypatch):
    """The call's flat options after it has run, and copies of them from before."""
    attend, seen = _core.attend, []

    def record(q, k, v, out, lse, options, *rest):
        named = {"q": q, "k": k, "v": v, "out": out, "lse": lse, **options, "status": None}
        given = {name: x for name, x in named.items() if x is not None}
        out.view(torch.uint8).zero_()  # so that the copy cannot hold an earlier call's result
        seen.extend([given, to_host(given, q.device)])
        attend(q, k, v, out, lse, options, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(_core, "attend", record)
        (foveal.cached_attention if "cache" in arguments else foveal.attention)(**arguments)
    return seen


def test_the_groups_hold_every_option(monkeypatch):
    names = {name for group in GROUPS for name in run_in_python(arguments_of(group), monkeypatch)[0]}
    assert names | {"first_out_token"} == _core.SCHEMA.keys()


@on(CPU + GPU)
@pytest.mark.parametrize("group", GROUPS)
def test_c_gives_the_bits_of_python(c, backend, group, monkeypatch):
    def move(x):
        return move(x.view(torch.uint8)).view(NVFP4) if x.dtype == NVFP4 else x.to(backend.device)

    arguments = groups.converted(arguments_of(group), move)
    expected, options = run_in_python(arguments, monkeypatch)
    options = groups.converted(options, move)
    status, workspaces = torch.zeros(1, dtype=torch.int32, device=backend.device), []

    @Allocate
    def allocate(size, _):
        workspaces.append(torch.empty(size, dtype=torch.uint8, device=backend.device))
        return workspaces[-1].data_ptr()

    call, context = c.new_call(options), c.new_context(backend.name)
    c.context_set_status(context, c_void_p(status.data_ptr()))
    c.context_set_allocate(context, allocate, None)
    (c.cached_attention if "cache" in arguments else c.attention)(call, context)

    assert expected["out"].view(torch.uint8).any()
    for name in options.keys() & {name for name, option in _core.SCHEMA.items() if option.written != "never"}:
        assert torch.equal(options[name].view(torch.uint8), expected[name].view(torch.uint8)), name
    needed = c.get("workspace_bytes", c_size_t, call, context)
    assert sum(map(len, workspaces)) == needed <= c.get("workspace_bound", c_size_t, call, context)
    assert (
        c.get("explain", c_char_p, call, context).decode().split("\n")[0] == foveal.explain(**arguments).split("\n")[0]
    )


def test_first_out_token_moves_the_block_scales(c, monkeypatch):
    expected, options = run_in_python(eight_bit_inputs(), monkeypatch)
    options |= {"out_block_scales": torch.zeros(256, 4, dtype=FP8), "first_out_token": 128}
    c.attention(c.new_call(options), c.new_context())
    assert torch.equal(
        options["out_block_scales"][128:].view(torch.uint8), expected["out_block_scales"].view(torch.uint8)
    )


def test_write_cache(c):
    (k, v), memory, slots = torch.randn(2, 2, HEADS, DIM), torch.zeros(2, 3, 4, HEADS, DIM), torch.tensor([-1, 6])
    call = c.new_call({"k": k, "v": v, "cache.k": memory[0], "cache.v": memory[1]})
    c.write_cache(call, byref(view(slots)), c.new_context())
    assert_same_bits(memory[:, 1, 2], torch.stack([k[1], v[1]]))
    c.call_set_tensor(call, "qk_norm.k", byref(view(k[0, 0])))
    with pytest.raises(RuntimeError, match=r"qk_norm\.k is set"):
        c.write_cache(call, byref(view(slots)), c.new_context())


@on(CPU + GPU)
def test_find_prefixes(c, backend):
    cache = groups.converted(groups.shared_pages(), lambda x: x.to(backend.device))
    table, lengths = cache.page_table.int(), cache.lengths.int()
    call = c.new_call({"cache.k": cache.k, "cache.lengths": lengths, "cache.page_table": table})
    found, context = table.new_zeros(BATCH, _core.PREFIX_LEVELS, 2), c.new_context(backend.name)
    c.find_prefixes(call, byref(view(found)), context)
    assert found[:, :, 1].tolist() == [[1024, 0, 0, 0]] * BATCH
    assert torch.equal(found, foveal.find_prefixes(cache))


def test_what_find_prefixes_refuses(c):
    cache = groups.shared_pages()
    paged = {"cache.k": cache.k, "cache.lengths": cache.lengths.int(), "cache.page_table": cache.page_table.int()}
    found = torch.zeros(BATCH, _core.PREFIX_LEVELS, 2, dtype=torch.int32)
    for options, prefixes, message in (
        ({}, found, "cache.k is missing"),
        ({"cache.k": cache.k}, found, "cache.page_table is missing"),
        (paged | {"cache.lengths": paged["cache.lengths"][:1]}, found, "cache.lengths has shape"),
        (paged, None, "prefixes is null"),
        (paged, found[:, :3], "prefixes has shape"),
        (paged, found.view(torch.float32), "prefixes has dtype"),
        (paged | {"cache.lengths": found[:, 0, 0]}, found, "overlap"),
    ):
        with pytest.raises(RuntimeError, match=message):
            c.find_prefixes(c.new_call(options), None if prefixes is None else byref(view(prefixes)), c.new_context())
    assert not found.any()


def test_merge(c):
    outs, lses = torch.randn(4, BATCH, TOKENS, HEADS, DIM), torch.randn(4, BATCH, HEADS, TOKENS)
    parts = ((CTensor * 2) * 4)(*((view(out), view(lse)) for out, lse in zip(outs, lses, strict=True)))
    expected = foveal.merge(outs[:3], lses[:3])
    c.merge(parts, c_size_t(3), parts[3], c.new_context())
    assert_same_bits(outs[3], expected[0])
    assert_same_bits(lses[3], expected[1])


SCALINGS = {
    "linear": (_core.LinearScaling, {"factor": 2.0}),
    "dynamic_ntk": (_core.DynamicNtkScaling, {"factor": 2.0, "trained_length": 32}),
    "llama3": (
        _core.Llama3Scaling,
        {"factor": 3.0, "trained_length": 32, "low_freq_factor": 0.5, "high_freq_factor": 3.0},
    ),
    "yarn": (
        _core.YarnScaling,
        {"factor": 3.0, "trained_length": 32, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}
        | {"mscale": 0.7, "mscale_all_dim": 0.3, "magnitude": None},
    ),
    "long_rope": (
        _core.LongRopeScaling,
        {
            "factor": 3.0,
            "trained_length": 32,
            "short_factors": [1.0, 1.5, 2.0, 2.5],
            "long_factors": [2.0, 3.0, 4.0, 5.0],
        }
        | {"short_magnitude": 1.1, "long_magnitude": 1.3},
    ),
}


@pytest.mark.parametrize("length", [20, 50])
@pytest.mark.parametrize(("name", "change"), [*((name, {}) for name in SCALINGS), ("yarn", {"magnitude": 1.5})])
def test_rope_tables(c, name, change, length):
    kind, settings = SCALINGS[name]
    settings = settings | change
    frequencies = c.get("rope_frequencies_create", c_void_p, name)
    for setting, value in (settings | {"theta": 100.0, "length": length}).items():
        if isinstance(value, list):
            c.rope_frequencies_set_reals(frequencies, setting, (c_double * 4)(*value), c_size_t(4))
        elif value is not None:
            setter, convert = {bool: ("flag", c_bool), int: ("integer", c_int64), float: ("real", c_double)}[
                type(value)
            ]
            getattr(c, f"rope_frequencies_set_{setter}")(frequencies, setting, convert(value))

    table, expected = torch.empty(length, 4, 2), np.empty((length, 4, 2), np.float32)
    c.fill_rope_table(byref(view(table)), frequencies)
    _core.fill_rope_table(expected, 100.0, kind(**settings), length)
    assert np.array_equal(table, expected)
    most = _core.max_rope_positions(kind(**settings), length)
    assert c.get("max_rope_positions", c_int64, frequencies) == (most or 2**63 - 1)


def test_the_other_tables(c):
    slopes, logn = torch.empty(6), torch.empty(40)
    c.fill_alibi_slopes(byref(view(slopes)), c_int64(1), c_int64(2))
    c.fill_logn_table(byref(view(logn)), c_int64(8))
    assert torch.equal(slopes, foveal.Alibi.for_heads(6, rank=1, ranks=2).slopes)
    assert torch.equal(logn, foveal.logn_table(40, 8))


def test_compiling_ahead_reports_and_can_be_cancelled(c, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
    x = tokens(1, 1, dtype=torch.bfloat16)
    call, context, reports = c.new_call(x | {"out": torch.empty_like(x["q"])}), c.new_context(), []
    assert c.get("precompile", c_size_t, call, context, None, None) == 0  # the CPU has no kernels to compile

    c.context_set_gpu(context, (c_int32 * 3)(90, 132, 0))
    progress = Progress(lambda done, total, _: reports.append((done, total)) or True)
    compiled = c.get("precompile", c_size_t, call, context, progress, None)
    assert compiled == len(list((tmp_path / "kernels").iterdir())) > 0
    assert reports == [(done, compiled) for done in range(compiled + 1)]
    assert c.get("precompile", c_size_t, call, context, None, None) == 0
    with pytest.raises(RuntimeError, match=f"{CANCELLED}, 'cancelled after 0 of"):
        c.precompile(call, context, Progress(lambda *_: False), None, None)


def test_threads_share_handles_and_keep_their_own_errors(c):
    call = c.new_call({})

    def work(index):
        for _ in range(200):
            c.call_set_integer(call, "chunk", c_int64(index))
            c.context_destroy(c.new_context())
            with pytest.raises(RuntimeError, match=f'"no_{index}" is not an option'):
                c.call_unset(call, f"no_{index}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_the_library_exports_its_header_and_nothing_else(c):
    declared = set(re.findall(r"(foveal_\w+)\((?!\*)", (ROOT / "include/foveal/c_api.h").read_text()))
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", c.path], text=True)
    assert set(re.findall(r" [^A ] ([^@\n]+)", symbols)) == declared
    assert "[libfoveal.so.0]" in subprocess.check_output(["readelf", "--dynamic", c.path], text=True)
    assert c.raw.foveal_version().decode() == foveal.__version__


def test_the_manual_lists_every_option_with_its_kind():
    rows = re.findall(r"^\| `foveal_call_set_(\w+)` \| (.+) \|$", (ROOT / "docs/c.md").read_text(), re.MULTILINE)
    listed = {
        name: (kind, tuple(re.findall(r'"(\w+)"', choices)))
        for kind, names in rows
        for name, choices in re.findall(r"`([\w.]+)`(?: \((.+?)\))?", names)
    }
    assert listed == {name: (option.kind, option.choices) for name, option in _core.SCHEMA.items()}
