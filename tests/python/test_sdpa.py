import pytest
import torch
import torch.nn.functional as F

import foveal
from oracle import normal, operands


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


def test_the_result_is_laid_out_like_the_query():
    x = torch.randn(2, 3, 5, 8)
    assert compare(x, x, x).is_contiguous()
    x = x.transpose(1, 2)
    assert compare(x, x, x).transpose(1, 2).is_contiguous()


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
