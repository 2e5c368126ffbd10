"""The accuracy of 8-bit attention. `-m gpu -rP` prints the figures of docs/eight-bit.md."""

import os

import pytest
import torch

import foveal
from backends import CPU, GPU, on
from foveal._tools import oracle
from oracle import assert_accurate, assert_all, assert_same_bits, operands, paged, plain_attention

E4M3 = torch.float8_e4m3fn

# Of the relative L2 error against float64, by the kind of inputs.
LIMITS = {"int8": {"normal": 0.045, "offset": 0.045, "outliers": 0.06}, "fp8": {"normal": 0.06}}
MEAN_LSE_LIMIT = 0.02
LENGTHS = {"cpu": [1024], "cuda": [1024, 4096, 16384, 32768]}
PREFILL_ROWS = 80  # too many for decode, which keeps 16-bit products
MODES = "int8", "fp8", "e4m3 inputs"

pytestmark = on(CPU + GPU)


def attend(q, k, v, mode="int8", **options):
    if mode == "e4m3 inputs":
        q, k, v = q.to(E4M3), k.to(E4M3), v.to(E4M3)
    else:
        options["precision"] = mode
    assert any(line in foveal.explain(q, k, v, **options) for line in ("quantize:", "prefill's products:"))
    return foveal.attention(q, k, v, **options)


def random_inputs(kind, length, dim, device):
    heads = 2 if device == "cpu" else max(32768 // length, 2)
    qkv = torch.randn(3, 1, length, heads, dim, device=device)
    if kind == "offset":
        qkv[1] += 8 * torch.randn(heads, dim, device=device)
    if kind == "outliers":
        qkv *= torch.where(torch.rand_like(qkv) < 0.001, 10, 1)
    return qkv.bfloat16()


def in_float64(q, k, v):
    """The oracle's result and LSE, for 512 queries at a time so that the scores fit in memory."""
    k, v = k.double(), v.double()
    outs, lses = zip(*(oracle.attend(rows, k, v)[-2:] for rows in q.double().split(512, 1)), strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 1).mT


def relative_error(out, exact):
    return float((out - exact).norm() / exact.norm())


@pytest.mark.parametrize("dim", [40, 64, 128, 256])
@pytest.mark.parametrize("precision", LIMITS)
def test_the_error_stays_within_its_limits(backend, precision, dim):
    too_large = []
    for length in LENGTHS[backend.device]:
        for kind in LIMITS["int8"]:
            qkv = random_inputs(kind, length, dim, backend.device)
            (out, lse), (exact, exact_lse) = attend(*qkv, precision, return_lse=True), in_float64(*qkv)
            error, lse_error = relative_error(out, exact), float((lse - exact_lse).abs().mean())
            line = f"{backend.name} {precision} D={dim} S={length} {kind}: error {error:.4f}, LSE {lse_error:.4f}"
            print(line)
            if kind in LIMITS[precision] and not (error <= LIMITS[precision][kind] and lse_error <= MEAN_LSE_LIMIT):
                too_large.append(line)
    assert not too_large


def test_partial_results_merge(backend):
    q, k, v = operands(backend, PREFILL_ROWS, 1500)
    parts = [attend(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(300), slice(300, None))]
    out, _ = foveal.merge(*zip(*parts, strict=True))
    assert relative_error(out, in_float64(q, k, v)[0]) <= LIMITS["int8"]["normal"]


# Faults that other libraries have had.


@pytest.mark.parametrize("mode", MODES)
def test_a_long_sum_of_equal_weights_loses_nothing(backend, mode):
    """On a GPU, few queries are split over many CTAs, and many are not."""
    k = torch.randn(1, 131_072, 1, 128, device=backend.device).bfloat16()
    for rows in [PREFILL_ROWS, 40_000][: 1 + k.is_cuda]:
        out = attend(k.new_zeros(1, rows, 1, 128), k, torch.ones_like(k), mode)
        assert (out.float() - 1).abs().max() <= 0.01


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("length", "high_keys", "low", "high"),
    [(4096, slice(1), -8, 0), (4096, slice(-1, None), -8, 0), (1024, slice(128, -128), 0, 2)],
    ids=["small-weights-last", "small-weights-first", "rising-weights"],
)
def test_weights_add_up_to_one(backend, mode, length, high_keys, low, high):
    q, k, v = operands(backend, PREFILL_ROWS, length, dim=128)
    k.fill_(low)[:, high_keys] = high
    out = attend(q.fill_(1), k, v.fill_(1), mode, scale=1 / 128)
    assert (out.float() - 1).abs().max() <= 0.01


def test_values_with_a_mean_do_not_drift(backend):
    q, k, v = operands(backend, PREFILL_ROWS, 32_768, heads=1, kv_heads=1, dim=128)
    v += 3
    assert relative_error(attend(q, k, v), in_float64(q, k, v)[0]) < 0.01


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("zeros", ["", "q", "k", "v", "qkv"])
def test_zeros_have_a_scale(backend, precision, zeros):
    qkv = dict(zip("qkv", operands(backend, 128, 128, dim=128), strict=True))
    qkv["v"][..., 7] = 0
    for name in zeros:
        qkv[name].zero_()
    out, exact = attend(*qkv.values(), precision), in_float64(*qkv.values())[0]
    assert not out[..., 7].any()
    assert (out - exact).norm() <= LIMITS[precision]["normal"] * exact.norm()


@pytest.mark.parametrize("precision", LIMITS)
def test_taking_the_mean_from_k_leaves_the_inputs_alone(backend, precision):
    q, k, v = operands(backend, 256, 256, dim=128)
    k += 50
    before = [x.clone() for x in (q, k, v)]
    out = attend(q, k, v, precision)
    for x, original in zip((q, k, v), before, strict=True):
        assert_same_bits(x, original)
    assert relative_error(out, in_float64(q, k, v)[0]) <= LIMITS[precision]["normal"]


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("rows", [1, PREFILL_ROWS])
@pytest.mark.parametrize("storage", ["linear", "paged"])
def test_every_path_applies_the_scales_of_a_cache(backend, storage, rows, precision):
    def attend_to(k, v):
        pools = paged(backend, k, v, [300], 16 if storage == "paged" else 300)
        table = pools.page_table if storage == "paged" else None
        cache = foveal.KVCache(
            pools.k.to(E4M3), pools.v.to(E4M3), pools.lengths, page_table=table, k_scale=0.125, v_scale=3
        )
        return foveal.cached_attention(q, None, None, cache, causal=False, precision=precision)

    q, k, v = operands(backend, rows, 300, dim=128)
    k, v = (8 * k).to(E4M3).bfloat16(), v.to(E4M3).bfloat16()
    assert_all(attend_to(k, torch.full_like(v, 2)), 6)
    if precision and rows > 1:
        exact = plain_attention(q.double(), k.double() / 8, 3 * v.double())
        assert relative_error(attend_to(k, v), exact) <= LIMITS[precision]["normal"]
    else:
        assert_accurate(attend_to(k, v), q, k / 8, 3 * v)


# Real activations.

PARAGRAPHS = [
    "The fovea is a small pit near the middle of the retina, where cones are packed more tightly than anywhere else in"
    " the eye. It covers about two degrees of the visual field, which is the width of a thumb held at arm's length, yet"
    " a large part of the visual cortex is given over to it. To read a line of text, the eyes jump several times a"
    " second, so that each group of letters falls on the pit in turn. Between the jumps we see almost nothing.",
    "Mix the flour, the water and the salt in a large bowl, and leave the dough to rest for an hour before you add the"
    " yeast. Fold it over itself four times during the afternoon, then shape it into a round loaf and keep it in the"
    " cold until morning. Bake it in a covered iron pot at 240 degrees for twenty minutes, take off the lid, and go on"
    " until the crust is dark brown. However good it smells, do not cut the bread while it is still warm!",
    "The central bank left its interest rate at 4.25 percent on Thursday, although three of the nine members of its"
    " committee voted for a cut. Prices rose more slowly in March than most economists had expected, but wages are"
    " still growing faster than output. Shares fell after the announcement, and the currency gained half a cent against"
    " the dollar. Builders, who have sold fewer houses this spring than in any year since 2009, called it a mistake.",
    "By the time the ferry reached the island, the rain had stopped and the harbour was full of gulls. She carried her"
    " one bag up the hill, past the closed hotel and the school, and found the key under the stone where it had always"
    " been. Inside, the clock had run down and the table was still laid for two. She opened every window, lit the stove"
    " and sat on the step until it was dark, listening to the sea and wondering whom she ought to tell first.",
]


@pytest.fixture(scope="module")
def minilm():
    """FOVEAL_TEST_MINILM may name a folder that holds the model."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("foveal.transformers")
    name = os.environ.get("FOVEAL_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="foveal")
    except OSError:
        pytest.skip(f"{name} is not on this machine, and could not be downloaded")
    return tokenizer, model


@torch.no_grad()
def test_a_pretrained_model_keeps_its_embeddings(backend, minilm, monkeypatch):
    """Only the attention is in 16 or 8 bits, so that no other rounding counts. The batch is padded."""
    tokenizer, model = minilm
    texts = [*PARAGRAPHS, " ".join(PARAGRAPHS[:2]), " ".join(PARAGRAPHS)]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(backend.device)

    def embeddings(precision):
        def attention(*qkv, **options):
            q, k, v = (x.bfloat16() for x in qkv)
            return (
                attend(q, k, v, precision, **options) if precision else foveal.attention(q, k, v, **options)
            ).float()

        monkeypatch.setattr("foveal.transformers._interface.attention", attention)
        return (model.to(backend.device)(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)

    native = embeddings(None)
    cosines = {name: float(torch.cosine_similarity(embeddings(name), native).min()) for name in LIMITS}
    print(backend.name, "all-MiniLM-L6-v2, least cosine:", *(f"{name} {x:.5f}" for name, x in cosines.items()))
    assert 0.995 <= cosines["int8"] < 1
