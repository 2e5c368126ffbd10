"""The pass behind torch.compile(backend="foveal") and foveal.compile.rewrite."""

import io
import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim, export
from torch.utils.checkpoint import checkpoint

import foveal.compile
from backends import CPU, GPU, on
from oracle import assert_accurate, operands
from tiny_models import Function

aten = torch.ops.aten
INF = math.inf


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the rewritten graph as it is, since building C++ takes seconds."""
    inductor = Mock(side_effect=lambda module, inputs, options: module)
    monkeypatch.setattr(torch._inductor, "compile", inductor)
    return inductor


def inputs(batch=2, q_len=5, kv_len=7, kv_heads=4, dtype=torch.float32):
    """q, k and v as [B, H, S, D], and a mask that is not causal and hides every key from one row."""
    q, k, v = (
        torch.randn(batch, *shape, 8).to(dtype) for shape in [(4, q_len), (kv_heads, kv_len), (kv_heads, kv_len)]
    )
    keep = torch.rand(batch, 1, q_len, kv_len) > 0.4
    keep[..., -1] = True
    keep[0, 0, 0] = False
    return q, k, v, keep


def rewritten(function, arguments, **settings):
    program = export(Function(function), arguments, **settings)
    findings = foveal.compile.rewrite(program)
    program.validate()
    return program, findings


def compiled(function, *arguments, **settings):
    with foveal.compile.report() as findings:
        return torch.compile(function, backend="foveal", fullgraph=True, **settings)(*arguments), findings


def calls(program):
    """The shapes of q, k and v in each call to Foveal, after checking that no other attention is left."""
    nodes = program.graph.nodes
    assert not [node for node in nodes if "softmax" in str(node.target) or "dot_product" in str(node.target)]
    return [
        [x.meta["val"] for x in node.args[:3]] for node in nodes if node.target is torch.ops.foveal.attention.default
    ]


def additive(keep, like, low=None):
    return like.new_zeros(keep.shape).masked_fill(~keep, low or torch.finfo(like.dtype).min)


def repeated(x):
    batch, heads, length, dim = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, dim).reshape(batch, 2 * heads, length, dim)


def in_place(q, k, v, keep):
    scores = q @ k.mT
    scores /= 3
    scores.masked_fill_(~keep, -1e4)
    scores += torch.arange(k.shape[2])
    return scores.softmax(-1) @ v


def merged_heads(q, k, v, keep):
    scores = torch.bmm(q.flatten(0, 1) * 0.3, k.flatten(0, 1).transpose(1, 2))
    scores = (scores.view(*q.shape[:3], -1) + additive(keep, q)).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1)).view(-1)


def with_baddbmm(q, k, v, keep):
    bias = keep.expand(-1, 4, -1, -1).flatten(0, 1).float()
    return torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, beta=2, alpha=0.3).softmax(2) @ v.flatten(0, 1)


def stabilised(q, k, v, keep):
    scores = q @ k.mT
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -INF)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1).type_as(scores) @ v


def tokens_first(q, k, v, keep):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.einsum("bqkh,bkhd->bqhd", torch.einsum("bkhd,bqhd->bqkh", k, q).softmax(2), v)


SPELLINGS = {
    "plain": lambda q, k, v, keep: (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v,
    "scaled operands": lambda q, k, v, keep: ((0.5 * q) @ (k.mT / 2)).softmax(-1) @ (v * 3),
    "scaled by a tensor": lambda q, k, v, keep: (q @ k.mT / torch.tensor(8.0).sqrt()).softmax(-1) @ v,
    "a temperature per head": lambda q, k, v, keep: (v[0, :, :1, :1] * (q @ k.mT)).softmax(-1) @ v,
    "added mask": lambda q, k, v, keep: (additive(keep, q) + q @ k.mT).softmax(-1) @ v,
    "subtracted mask": lambda q, k, v, keep: (q @ k.mT - 3 * keep).softmax(-1) @ v,
    "filled with -inf": lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, -INF).softmax(-1).nan_to_num() @ v,
    "filled, then scaled": lambda q, k, v, keep: ((q @ k.mT).masked_fill(keep == 0, -1e9) / 3).softmax(-1) @ v,
    "where": lambda q, k, v, keep: torch.where(keep, q @ k.mT, torch.tensor(-1e4)).softmax(-1) @ v,
    "where, reversed": lambda q, k, v, keep: torch.where(~keep, -1e4, q @ k.mT).softmax(-1) @ v,
    "softcap": lambda q, k, v, keep: (torch.tanh(q @ k.mT * 0.4 / 2) * 2 + additive(keep, q)).softmax(-1) @ v,
    "idle dropout": lambda q, k, v, keep: F.dropout((q @ k.mT).softmax(-1), 0.5, training=False) @ v,
    "transposed": lambda q, k, v, keep: v.mT @ (k @ q.mT).softmax(-2),
    "one head": lambda q, k, v, keep: (q[0, 0] @ k[0, 0].t()).softmax(1).mm(v[0, 0]),
    "one key": lambda q, k, v, keep: (q @ k[:, :, :1].mT).softmax(-1) @ v[:, :, :1],
    "einsum": lambda q, k, v, keep: torch.einsum("...ij,...jd", torch.einsum("...id,...jd", q, k).softmax(-1), v),
    "in place": in_place,
    "merged heads": merged_heads,
    "baddbmm": with_baddbmm,
    "stabilised": stabilised,
    "tokens first": tokens_first,
    "sdpa": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep, scale=0.2).view(-1),
    "causal sdpa": lambda q, k, v, keep: F.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True),
    "broadcast sdpa": lambda q, k, v, keep: F.scaled_dot_product_attention(q[:, None], k, v[:1], additive(keep, q)),
}


@pytest.mark.parametrize("name", ["where", "in place"])
def test_a_filler_hides_a_key_whatever_its_score(name):
    q, k, v, keep = inputs()
    k[:, :, 0], keep[..., 0] = 1e5, False  # as padding that was never written may be
    program, _ = rewritten(SPELLINGS[name], (q, k, v, keep))
    assert len(calls(program)) == 1
    torch.testing.assert_close(program.module()(q, k, v, keep), SPELLINGS[name](q, k, v, keep), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("fills_first", [False, True])
@pytest.mark.parametrize(
    ("filler", "added"), [(-1e4, -1e4), (-1e4, -6e3), (-1e4, None), (-1e6, -1e4), (-1e9, -1e9), (-INF, -1e4)]
)
def test_a_row_may_be_masked_by_a_filler_and_an_added_term(filler, added, fills_first):
    """As in early GPT-2 with left padding. Keys with -1e4 added keep their scores, beside filled keys."""

    def attend(q, k, v, future, padding):
        scores = q @ k.mT
        scores = scores.masked_fill(future, filler) + padding if fills_first else scores + padding
        return (scores if fills_first else scores.masked_fill(future, filler)).softmax(-1) @ v

    q, k, v, _ = inputs(q_len=7)
    is_token = torch.arange(7) >= torch.tensor([3, 7]).view(2, 1, 1, 1)
    arguments = q, k, v, torch.ones(7, 7, dtype=torch.bool).triu(1), additive(is_token, q, added)
    shapes = [(*[{2: Dim.AUTO}] * 3, {0: Dim.AUTO, 1: Dim.AUTO}, {3: Dim.AUTO})]
    program, _ = rewritten(attend, arguments, dynamic_shapes=shapes)
    assert len(calls(program)) == 1
    # float32 rounds a score near -1e4 to 1e-3.
    torch.testing.assert_close(program.module()(*arguments), attend(*arguments), atol=3e-3, rtol=0)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    arguments = inputs()
    program, findings = rewritten(SPELLINGS[name], arguments)
    assert [finding.replaced for finding in findings] == [True], findings
    assert len(calls(program)) == 1
    torch.testing.assert_close(
        program.module()(*arguments), SPELLINGS[name](*arguments), check_stride=name != "one key"
    )


def by_einsum(q, k, v, keep):
    group = q.shape[2] // k.shape[2]
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (-1, group)), k).flatten(1, 2)
    scores = (scores.float() * q.shape[-1] ** -0.5).masked_fill(~keep, -torch.inf)
    weights = scores.softmax(-1).nan_to_num(0).to(q.dtype)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, (-1, group)), v).flatten(2, 3)


GROUPED = {
    "expanded": lambda q, k, v, keep: (q @ repeated(k).mT + additive(keep, q)).softmax(-1) @ repeated(v),
    "interleaved": lambda q, k, v, keep: (q @ k.repeat_interleave(2, 1).mT).softmax(-1) @ v.repeat_interleave(2, 1),
    "einsum": lambda q, k, v, keep: by_einsum(*(x.transpose(1, 2) for x in (q, k, v)), keep),
    "sdpa": lambda q, k, v, keep: F.scaled_dot_product_attention(q, repeated(k), repeated(v), keep),
    "enable_gqa": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
}


@pytest.mark.parametrize("name", GROUPED)
def test_repeated_heads_fold_into_groups(name):
    program, _ = rewritten(GROUPED[name], arguments := inputs(kv_heads=2))
    assert [[x.shape for x in call] for call in calls(program)] == [[(2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)]]
    torch.testing.assert_close(program.module()(*arguments), GROUPED[name](*arguments))


def test_a_decomposed_program_with_dynamic_shapes_survives_saving():
    batch, q_len, kv_len = Dim.DYNAMIC, Dim.DYNAMIC, Dim.DYNAMIC
    shapes = [({0: batch, 2: q_len}, {0: batch, 2: kv_len}, {0: batch, 2: kv_len}, {0: batch, 2: q_len, 3: kv_len})]
    function = GROUPED["expanded"]
    program = export(Function(function), inputs(kv_heads=2), dynamic_shapes=shapes).run_decompositions()
    foveal.compile.rewrite(program)
    assert [k.shape[2] for _, k, _ in calls(program)] == [2]
    torch.export.save(program, file := io.BytesIO())
    arguments = inputs(3, 9, 4, kv_heads=2)
    torch.testing.assert_close(torch.export.load(file).module()(*arguments), function(*arguments))


def returns_probabilities(q, k, v, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def returns_scores(q, k, v, keep):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores.amax()


def writes_through_a_view(q, k, v, keep):
    scores = q @ k.mT
    scores[..., 0] = -INF
    return scores.softmax(-1) @ v


def overwrites_k(q, k, v, keep):
    k = k + 1
    scores = q @ k.mT
    k[0].zero_()
    return scores.softmax(-1) @ v


LOOKALIKES = {
    "probabilities are used by": returns_probabilities,
    "scores are also used by amax": returns_scores,
    "scores are also used by select": writes_through_a_view,
    "is overwritten": overwrites_k,
    "does not sum over the softmax's axis": lambda q, k, v, keep: (q @ k.mT).softmax(-2) @ v,
    "come from relu": lambda q, k, v, keep: (q @ k.mT).relu().softmax(-1) @ v,
    "go to mul": lambda q, k, v, keep: ((q @ k.mT).softmax(-1) * keep) @ v,
    "filled with 0": lambda q, k, v, keep: (q @ k.mT).masked_fill(keep, 0).softmax(-1) @ v,
    "cannot move to q": lambda q, k, v, keep: (q @ k.mT * keep).softmax(-1) @ v,
    "tanh follows a mask": lambda q, k, v, keep: (q @ k.mT + keep).tanh().softmax(-1) @ v,
    "mixes its axes": lambda q, k, v, keep: (k @ q.mT).view(2, 4, 5, 7).softmax(-1) @ v,
    "float64": lambda q, k, v, keep: F.scaled_dot_product_attention(q.double(), k.double(), v.double()),
    "640 channels": lambda q, k, v, keep: (q @ k.mT).softmax(-1) @ v.repeat(1, 1, 1, 80),
}


@pytest.mark.parametrize("reason", LOOKALIKES)
def test_lookalikes_are_left_alone(reason):
    program, (finding,) = rewritten(LOOKALIKES[reason], arguments := inputs())
    assert not finding.replaced
    assert reason in finding.detail
    torch.testing.assert_close(program.module()(*arguments), LOOKALIKES[reason](*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widened_operands_stay_narrow_and_hidden_rows_keep_their_mean(dtype):
    def function(q, k, v, keep):
        scores = (q.float() @ k.float().mT).to(dtype) * 0.3 + additive(keep, q)
        return scores.softmax(-1, dtype=torch.float32).to(dtype) @ v

    program, _ = rewritten(function, arguments := inputs(dtype=dtype))
    assert [x.dtype for x in calls(program)[0]] == [dtype] * 3
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(program.module()(*arguments), function(*arguments), rtol=tolerance, atol=tolerance)


def _forms(q, k, v, bias):
    """Each ATen form's output and LSE, under a causal mask."""
    return {
        "flash": lambda: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.2),
        "efficient": lambda: aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, True, scale=0.2),
        "cudnn": lambda: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, scale=0.2),
        "cpu": lambda: aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, attn_mask=bias, scale=0.2),
    }


@pytest.mark.parametrize("form", ["flash", "efficient", "cudnn", "cpu"])
def test_each_aten_form_has_its_own_alignment_and_results(form):
    q, k, v, _ = inputs()
    bias = torch.randn(2, 4, 5, 7)
    program, _ = rewritten(lambda *x: _forms(*x)[form]()[:2], (q, k, v, bias))
    shapes = [x.meta["val"].shape for x in program.graph.output_node().args[0]]
    out, lse = program.module()(q, k, v, bias)
    assert [out.shape, lse.shape] == shapes

    hidden = torch.ones(5, 7, dtype=torch.bool).triu(3 if form == "flash" else 1)
    scores = (q @ k.mT * 0.2 + bias * (form in ("efficient", "cpu"))).masked_fill(hidden, -INF)
    torch.testing.assert_close(out, scores.softmax(-1) @ v)
    torch.testing.assert_close(lse.flatten(2)[..., :5], scores.logsumexp(-1))
    assert lse.shape[2] == (32 if form == "efficient" else 5)


@pytest.mark.parametrize(
    ("backend", "form"),
    [
        pytest.param(*each.values, form, marks=each.marks, id=form)
        for each, form in [(CPU[0], "cpu"), (GPU[0], "flash"), (GPU[0], "efficient"), (GPU[0], "cudnn")]
    ],
    indirect=["backend"],
)
def test_aten_forms_agree_with_torch(backend, form):
    """With more queries than keys, and a row that the bias hides, so that some rows see no key."""
    q, k, v = (x.transpose(1, 2) for x in operands(backend, 96, 64, dtype=torch.float16))
    bias = torch.randn(1, 2, 96, 64).to(q)
    bias[:, :, 3] = -INF
    program, _ = rewritten(lambda *x: _forms(*x)[form]()[:2], (q, k, v, bias))
    assert len(calls(program)) == 1
    expected = _forms(q, k, v, bias)[form]()[:2]
    torch.testing.assert_close(program.module()(q, k, v, bias), expected, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, keep: F.dropout((q @ k.mT).softmax(-1), 0.1) @ v,
        lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
    ],
)
def test_dropout_is_refused(function):
    with pytest.raises(RuntimeError, match="Foveal is for inference"):
        compiled(function, *inputs())


def test_autocast_and_its_exceptions_hold(without_inductor):
    def function(q, k, v, keep):
        with torch.autocast("cpu", enabled=False):
            exact = SPELLINGS["plain"](q, k, v, keep)
        return exact, SPELLINGS["plain"](q, k, v, keep)

    arguments = inputs()
    with torch.inference_mode(), torch.autocast("cpu"):
        (exact, rounded), findings = compiled(function, *arguments)
    assert ["q=float32" in findings[0].detail, "q=bfloat16" in findings[1].detail] == [True, True]
    torch.testing.assert_close(exact, SPELLINGS["plain"](*arguments))
    torch.testing.assert_close(rounded, exact.bfloat16(), rtol=0.03, atol=0.03)


def test_torch_layers_checkpoints_and_writes_to_inputs(without_inductor):
    def function(x, log):
        x = checkpoint(lambda x: layer.self_attn(x, x, x)[0], x, use_reentrant=False)
        log[0] = x
        with torch.no_grad():
            return layer(x)

    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x, log, expected_log = torch.randn(3, 5, 16), torch.zeros(2, 3, 5, 16), torch.zeros(2, 3, 5, 16)
    out, findings = compiled(function, x, log)
    torch.testing.assert_close((out, log), (function(x, expected_log), expected_log))
    assert [finding.replaced for finding in findings] == [True, False]
    assert "set_fastpath_enabled" in str(findings[1])


class Round(torch.autograd.Function):
    """Passes a gradient straight through, where that of its forward pass is 0."""

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.compiler.allow_in_graph
def opaque_round(x):
    return Round.apply(x)


@pytest.mark.parametrize("rounded", [Round.apply, opaque_round], ids=["traced", "opaque"])
def test_a_custom_function_keeps_its_backward(without_inductor, rounded):
    def function(weight):
        return rounded(weight) * SPELLINGS["plain"](*arguments)

    arguments, weight = inputs(), torch.randn(8, requires_grad=True)
    out, (finding,) = compiled(function, weight)
    assert not finding.replaced
    assert "autograd.Function" in finding.detail
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), weight) for x in (out, function(weight))))
    with torch.no_grad():
        assert [finding.replaced for finding in compiled(function, weight)[1]] == [True]


def test_ops_with_a_backward_of_their_own_are_no_obstacle(without_inductor):
    double = torch.library.custom_op("tests::double", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    double.register_fake(torch.empty_like)
    double.register_autograd(lambda ctx, gradient: 2 * gradient)

    def function(q, k, v, keep):
        return SPELLINGS["plain"](double(foveal.attention(q, q, q)), k, v, keep)

    q, *others = inputs()
    assert [finding.replaced for finding in compiled(function, q.requires_grad_(), *others)[1]] == [True]


def test_mode_and_options_reach_inductor(without_inductor):
    compiled(SPELLINGS["plain"], *inputs(), mode="reduce-overhead")
    compiled(SPELLINGS["sdpa"], *inputs(), options={"max_autotune": True})
    assert [call.args[2] for call in without_inductor.call_args_list] == [
        {"triton.cudagraphs": True},
        {"max_autotune": True},
    ]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 0.125

    def forward(self, q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        weights = (q @ repeated(k).mT * self.scale).softmax(-1, dtype=torch.float32).to(q.dtype)
        return (weights @ repeated(v)).transpose(1, 2).contiguous()


@on(CPU + GPU[:1])
def test_inductor_runs_forward_with_gradients_on_but_not_backward(backend):
    layer = torch.compile(Layer(), backend="foveal", fullgraph=True, dynamic=True)
    with foveal.compile.report() as findings:
        for q_len, kv_len in (5, 21), (7, 30):
            q, k, v = operands(backend, q_len, kv_len, batch=3, heads=4)
            out = layer(q.requires_grad_(), k, v)
            assert_accurate(out.detach(), q.detach(), k, v)
    assert [finding.replaced for finding in findings] == [True]
    with pytest.raises(RuntimeError, match="Foveal is for inference"):
        out.sum().backward()


def test_a_number_that_changes_is_not_baked_in(without_inductor):
    layer = Layer()
    q, k, v = (x.transpose(1, 2) for x in inputs(kv_heads=2)[:3])
    for layer.scale in 0.5, 0.25, 0.75:
        torch.testing.assert_close(compiled(layer, q, k, v)[0], layer(q, k, v))
