import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

import foveal
from backends import CPU, GPU, on
from foveal import scaled_dot_product_attention as sdpa
from oracle import normal, operands


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def observed(*args, **kwargs):
    """Takes the way of the op."""
    with torch.device("cpu"):
        return sdpa(*args, **kwargs)


def checked(*args, **kwargs):
    """Raises unless the call reaches the engine."""
    with pytest.raises(ValueError, match="the tensors are on"), foveal.use_backend("cuda-portable"):
        sdpa(*args, **kwargs)
    return sdpa(*args, **kwargs)


def compare(q, k, v, **options):
    out = foveal.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, **options))
    return out


@pytest.mark.parametrize(
    ("q_axes", "k_axes", "v_axes", "mask_axes"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((2, 3), (2, 3), (2, 3), (2, 1)),
        ((2, 3), (1, 3), (2, 1), ()),
        ((2, 1), (2, 3), (2, 3), (3,)),
        ((2, 3), (), (), ()),
        ((4, 2, 3), (4, 2, 3), (4, 2, 3), (4, 1, 1)),
        ((4, 2, 3), (2, 1), (4, 1, 1), (3,)),
    ],
)
def test_leading_axes_broadcast_as_in_torch(q_axes, k_axes, v_axes, mask_axes):
    q, k, v = torch.randn(*q_axes, 5, 8), torch.randn(*k_axes, 7, 8), torch.randn(*v_axes, 7, 12)
    compare(q, k, v, is_causal=True)
    compare(q, k, v, attn_mask=torch.randn(*mask_axes, 5, 7), scale=0.3)
    compare(q, k, v, attn_mask=torch.rand(*mask_axes, 5, 7) < 0.7)


@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (2, 3)])
def test_gqa(k_heads, v_heads):
    compare(torch.randn(2, 6, 5, 8), torch.randn(2, k_heads, 7, 8), torch.randn(2, v_heads, 7, 8), enable_gqa=True)


LAYOUTS = {
    "contiguous": lambda x: x,
    "tokens-first": lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2),
    "batch-last": lambda x: x.movedim(0, -2).contiguous().movedim(-2, 0),
    "sliced-tokens": lambda x: torch.cat([x, x], -2)[..., : x.shape[-2], :],
    "sliced-channels": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "fused-projection": lambda x: torch.cat([x.transpose(-3, -2)] * 3, -2)[..., : x.shape[-3], :].transpose(-3, -2),
    "channels-first": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1].expand_as(x),
}
SHAPES = {  # of q, k, v and the mask
    "usual": ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), None),
    "gqa": ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (5, 7)),
    "mask-of-4": ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (2, 1, 1, 7)),
    "mask-of-3": ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (4, 5, 7)),
    "own-v": ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16), None),
    "shared-batch": ((2, 4, 5, 8), (1, 4, 7, 8), (1, 4, 7, 8), None),
    "shared-query": ((2, 1, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), None),
    "rank-5": ((3, 2, 4, 5, 8), (3, 2, 4, 7, 8), (3, 2, 4, 7, 8), None),
}
if torch.__version__ >= "2.16":  # whose fused kernels take these too
    SHAPES["rank-3"] = ((4, 5, 8), (4, 7, 8), (4, 7, 8), None)
    SHAPES["rank-3-masked"] = ((4, 5, 8), (4, 7, 8), (4, 7, 8), (4, 5, 7))
    SHAPES["rank-3-mask-of-2"] = ((4, 5, 8), (4, 7, 8), (4, 7, 8), (5, 7))
    SHAPES["shared-head"] = ((2, 4, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8), None)


def strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


@pytest.mark.parametrize("attend", [sdpa, observed])
@pytest.mark.parametrize("shapes", SHAPES)
def test_the_result_has_torchs_strides(attend, shapes):
    q, k, v, mask = (shape and torch.randn(shape) for shape in SHAPES[shapes])
    for of_q, of_k in itertools.product(LAYOUTS, ["contiguous", "tokens-first", "channels-first"]):
        arguments = LAYOUTS[of_q](q), LAYOUTS[of_k](k), v, mask
        out, expected = (f(*arguments, enable_gqa=shapes == "gqa") for f in (attend, F.scaled_dot_product_attention))
        torch.testing.assert_close(out, expected)
        assert strides(out) == strides(expected), (of_q, of_k)


@pytest.mark.parametrize("layout", ["sliced-tokens", "batch-last", "fused-projection"])
def test_a_compiled_call_keeps_the_strides_at_other_lengths(layout):
    function = compiled(sdpa, dynamic=True)
    for tokens in 5, 9:
        x = LAYOUTS[layout](torch.randn(2, 3, tokens, 8))
        torch.testing.assert_close(function(x, x, x), F.scaled_dot_product_attention(x, x, x), check_stride=True)


@pytest.mark.parametrize("attend", [sdpa, observed])
@pytest.mark.parametrize(("batch", "heads", "queries", "keys"), (torch.eye(4, dtype=torch.int) * -3 + 3).tolist())
def test_an_axis_may_be_empty(attend, batch, heads, queries, keys):
    q, kv = torch.randn(batch, heads, queries, 8), torch.randn(batch, heads, keys, 8)
    torch.testing.assert_close(attend(q, kv, kv), torch.zeros_like(q))


@pytest.mark.parametrize("scale", [0, -1.5, torch.tensor(0.3)])
def test_any_scale(scale):
    q, k, v = torch.randn(3, 2, 2, 5, 8)
    with sdpa_kernel(SDPBackend.MATH):  # torch's fused kernel scales the causal mask too
        compare(q, k, v, scale=scale, is_causal=True)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 7), (7, 3), (1, 7)])
def test_a_causal_bias_is_its_triangle(backend, make, queries, keys):
    q, k, v = (x.transpose(1, 2) for x in operands(backend, queries, keys, batch=2, dtype=torch.float32))
    bias = make(queries, keys)
    expected = F.scaled_dot_product_attention(q.cpu(), k.cpu(), v.cpu(), bias)
    for attend in sdpa, observed:
        torch.testing.assert_close(attend(q, k, v, bias).cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_compiles(make):
    q, kv, bias = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8), make(3, 7)
    torch.testing.assert_close(compiled(sdpa)(q, kv, kv, bias), F.scaled_dot_product_attention(q, kv, kv, bias))


def test_a_causal_bias_that_does_not_fit_is_refused():
    q, kv = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    with pytest.raises(ValueError, match="pass the lengths of query and key, 3 and 7"):
        sdpa(q, kv, kv, causal_lower_right(3, 6))
    with pytest.raises(ValueError, match="without is_causal"):
        sdpa(q, kv, kv, causal_lower_right(3, 7), is_causal=True)
    with pytest.raises(ValueError, match="as it was made"):
        sdpa(q, kv, kv, causal_upper_left(3, 7).clone())


def nested(lengths, heads, layout=torch.jagged, device="cpu"):
    sequences = [torch.randn(length, *heads, 8, device=device) for length in lengths]
    tensor = torch.nested.nested_tensor(sequences, layout=layout)
    return tensor.transpose(1, 2) if heads else tensor


@on(CPU + GPU[:1])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads"), [([4], [4]), ([4], [2]), ([], [])])
@pytest.mark.parametrize("is_causal", [False, True])
def test_each_nested_sequence_attends_to_its_own_keys(backend, layout, heads, kv_heads, is_causal):
    q = nested([3, 5, 1], heads, layout, backend.device)
    k, v = (nested([4, 2, 9], kv_heads, layout, backend.device) for _ in range(2))
    options = {"is_causal": is_causal, "scale": 0.2, "enable_gqa": heads != kv_heads}
    out = sdpa(q, k, v, **options)
    assert out.layout == layout
    for result, *sequence in zip(*(x.unbind() for x in (out + q, q, k, v)), strict=True):
        expected = F.scaled_dot_product_attention(*(x.cpu() for x in sequence), **options)
        torch.testing.assert_close((result - sequence[0]).cpu(), expected, rtol=1e-4, atol=1e-4)


def test_jagged_tensors_agree_with_torch_eagerly_and_compiled():
    x = nested([3, 5], [4])
    expected = F.scaled_dot_product_attention(x, x, x)
    for attend in checked, compiled(sdpa):
        out = attend(x, x, x)
        assert out.shape == expected.shape
        torch.testing.assert_close(out.values(), expected.values())


def test_nested_tensors_that_are_not_sequences_of_tokens_are_refused():
    x, dense = nested([3, 5], [4]), torch.randn(2, 4, 5, 8)
    gaps = torch.nested.narrow(torch.randn(2, 6, 4, 8), 1, 0, torch.tensor([3, 5]), torch.jagged).transpose(1, 2)
    for arguments, message in [
        ((x, dense, dense), "nested alike"),
        ((dense, x, x), "nest all three operands"),
        ((x, x, x, torch.zeros(5, 5)), "pass no attn_mask"),
        ((x, x, nested([4, 4], [4])), "a value for each key"),
        ((x, gaps, gaps), "key is jagged.*no gaps"),
        ((x.transpose(1, 2),) * 3, r"pass \[B, H, tokens, D\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            sdpa(*arguments)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, None), (None, 2, 1, None), (None, None, None, 1)])
def test_vmap(axes):
    shapes = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (5, 7)
    arguments = [
        torch.randn(shape) if axis is None else torch.randn(3, *shape).movedim(0, axis).contiguous()
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    with sdpa_kernel(SDPBackend.MATH):
        entries = [[x if a is None else x.select(a, n) for x, a in zip(arguments, axes, strict=True)] for n in range(3)]
        expected = torch.stack([F.scaled_dot_product_attention(*entry) for entry in entries])
    torch.testing.assert_close(torch.vmap(sdpa, axes)(*arguments), expected)
    torch.testing.assert_close(compiled(torch.vmap(sdpa, axes))(*arguments), expected)


def test_transforms_compose():
    q, k, v = torch.randn(3, 2, 3, 2, 5, 8)
    expected = F.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(torch.vmap(torch.vmap(sdpa))(q, k, v), expected)
    torch.testing.assert_close(torch.func.functionalize(torch.vmap(sdpa))(q, k, v), expected)
    torch.testing.assert_close(torch.func.grad(lambda weight: (weight * sdpa(q, k, v)).sum())(q), expected)
    torch.testing.assert_close(torch.func.jvp(lambda weight: weight * sdpa(q, k, v), (q,), (k,))[1], k * expected)
    with pytest.raises(RuntimeError, match="Foveal is for inference"):
        torch.vmap(sdpa)(q.requires_grad_(), k, v).sum().backward()


class Tagged(torch.Tensor):
    """Has a __torch_function__ of its own that changes no value, as MONAI's and torchvision's tensors do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class Hidden(torch.Tensor):
    """To SDPA it stands for its complement."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            return function(*args[:3], ~args[3].as_subclass(torch.Tensor), *args[4:], **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("position", range(4))
def test_a_subclass_has_the_meaning_that_it_gives_torchs_sdpa(position):
    arguments = [*torch.randn(3, 2, 2, 5, 8), torch.rand(5, 5) < 0.5]
    arguments[position] = arguments[position].as_subclass(Hidden if position == 3 else Tagged)
    out, expected = checked(*arguments), F.scaled_dot_product_attention(*arguments)
    assert type(out) is type(expected)
    torch.testing.assert_close(out, expected)


def test_a_subclass_compiles():
    x = torch.randn(2, 2, 5, 8).as_subclass(Tagged)
    out = torch.compile(sdpa, fullgraph=True, backend="eager")(x, x, x)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(x, x, x))


@pytest.mark.parametrize("position", range(4))
def test_a_wrapper_runs_the_op_on_what_it_holds(position):
    arguments = [*torch.randn(3, 2, 2, 5, 8), torch.randn(5, 5)]
    arguments[position] = TwoTensor(arguments[position].clone(), 2 * arguments[position])
    out, expected = checked(*arguments), F.scaled_dot_product_attention(*arguments)
    torch.testing.assert_close((out.a, out.b), (expected.a, expected.b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden", [False, -torch.inf, "lowest"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_each_mask_dtype_and_a_row_that_it_hides(dtype, hidden, is_wide):
    q, k, v = torch.randn(3, 2, 2, 5, 8).to(dtype)
    keep = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    bias = torch.randn(5, 5, dtype=torch.float32 if is_wide else dtype)
    mask = bias.where(keep, torch.finfo(bias.dtype).min if hidden == "lowest" else hidden) if hidden else keep
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask.float() if hidden else mask)
    torch.testing.assert_close(sdpa(q, k, v, mask).float(), expected, rtol=tolerance, atol=tolerance)


def test_autocast_applies():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = foveal.scaled_dot_product_attention(q, k, v.bfloat16())
    assert torch.equal(out, foveal.scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_refusals():
    q, kv = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(TypeError, match="types Tensor, ndarray, NoneType; pass torch tensors"):
        foveal.scaled_dot_product_attention(q, q.numpy(), None)
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        foveal.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    with pytest.raises(ValueError, match="4, 2 and 2 heads; pass enable_gqa=True"):
        foveal.scaled_dot_product_attention(q, kv, kv)
    with pytest.raises(ValueError, match=r"key has shape \[8\]"):
        foveal.scaled_dot_product_attention(q, q[0, 0, 0], q)


@pytest.mark.parametrize("contiguous", [False, True])
def test_an_eager_call_equals_one_through_the_op(backend, contiguous):
    q, k, v = (x.transpose(1, 2) for x in operands(backend, 5, 7, batch=2, heads=4, v_dim=32))
    q = q.contiguous() if contiguous else q
    options = {"attn_mask": normal(backend, 4, 5, 7), "is_causal": True, "scale": 0.3, "enable_gqa": True}
    out = foveal.scaled_dot_product_attention(q, k, v, **options)
    expected = foveal.scaled_dot_product_attention(q.requires_grad_(), k, v, **options)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, check_stride=True)
