"""The ComfyUI node: its conventions, and a tiny Wan in the ComfyUI folder that FOVEAL_COMFYUI names."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

import foveal
from foveal.comfyui import NODE_CLASS_MAPPINGS
from manual import ROOT

SLOT = "optimized_attention_override"
NODE = NODE_CLASS_MAPPINGS["FovealAttention"]


class Patcher:
    """What the node uses of ComfyUI's ModelPatcher."""

    def __init__(self, **transformer_options):
        self.model_options = {"transformer_options": transformer_options}

    def clone(self):
        return Patcher(**copy.copy(self.model_options["transformer_options"]))


def patched(model=None, precision="native"):
    return getattr(NODE(), NODE.FUNCTION)(model=model or Patcher(), precision=precision)[0]


def override(model=None, precision="native"):
    return patched(model, precision).model_options["transformer_options"][SLOT]


def never(*args, **kwargs):
    pytest.fail("the call left Foveal")


def joined(x):
    """[B, H, S, D] as [B, S, H D]."""
    return x.transpose(1, 2).flatten(2)


def test_the_node_patches_a_clone():
    model = Patcher()
    assert SLOT in patched(model).model_options["transformer_options"]
    assert model.model_options == {"transformer_options": {}}
    assert NODE.INPUT_TYPES()["required"]["precision"][0] == ["native", "8bit", "fp8", "int8"]
    with pytest.raises(ValueError, match="precision is 'int4'; use 'native'"):
        patched(precision="int4")


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (5, 7), (2, 5, 7), (2, 1, 7), (1, 2, 5, 7)])
def test_layouts_and_masks(skip_reshape, skip_output_reshape, mask_shape):
    q, (k, v) = torch.randn(2, 2, 5, 8), torch.randn(2, 2, 2, 7, 8)  # B = H, so a mask on the wrong axis would fit
    mask = mask_shape and torch.randn(mask_shape)
    expected = F.scaled_dot_product_attention(q, k, v, mask[:, None] if mask_shape and mask.ndim == 3 else mask)
    operands = (q, k, v) if skip_reshape else map(joined, (q, k, v))
    keywords = {"skip_output_reshape": skip_output_reshape, "transformer_options": {}, "_inside_attn_wrapper": True}
    out = override()(never, *operands, 2, mask, None, skip_reshape, **keywords)
    torch.testing.assert_close(out, expected if skip_output_reshape else joined(expected))


def test_scale_and_shared_heads():
    q, (k, v) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 7, 8)
    out = override()(never, *map(joined, (q, k, v)), heads=4, scale=0.9, enable_gqa=True)
    torch.testing.assert_close(out, joined(F.scaled_dot_product_attention(q, k, v, scale=0.9, enable_gqa=True)))


@pytest.mark.parametrize("precision", ["8bit", "fp8"])
def test_precision_holds_unless_the_layer_rules_it_out(precision):
    q, k, v = torch.randn(3, 1, 256, 2, 64, dtype=torch.bfloat16)
    rounded, native = (foveal.attention(q, k, v, precision=each).flatten(2) for each in (precision, None))
    attend, operands = override(precision=precision), [x.flatten(2) for x in (q, k, v)]
    assert not torch.equal(rounded, native)
    assert torch.equal(attend(never, *operands, 2), rounded)
    assert torch.equal(attend(never, *operands, 2, low_precision_attention=False), native)
    assert torch.equal(attend(never, *operands, 2, attn_precision=torch.float32), native)


@pytest.mark.parametrize(
    ("x", "keywords", "reason"),
    [
        (torch.ones(1, 3, 640), {}, "more than 576 channels"),
        (torch.ones(1, 3, 8).double(), {}, "float64"),
        (torch.ones(1, 3, 8, requires_grad=True), {}, "being trained"),
        (torch.ones(1, 3, 8), {"mask": object()}, "their mask is a"),
        (torch.ones(1, 3, 8), {"window": 2}, "they pass window"),
        (torch.ones(1, 3, 8), {"mask": torch.ones(3, 3).long()}, "mask has dtype int64"),
    ],
)
def test_other_layers_go_to_the_replaced_function(x, keywords, reason, caplog):
    attend, replaced = override(), Mock()
    for _ in range(2):
        assert attend(replaced, x, x, x, 1, **keywords) is replaced.return_value
    replaced.assert_called_with(x, x, x, 1, **keywords)
    assert [reason in message for message in caplog.messages] == [True]


def test_other_layers_go_to_an_earlier_nodes_override():
    earlier, x = Mock(), torch.ones(1, 3, 640)
    attend = override(patched(Patcher(**{SLOT: earlier}), "8bit"))
    assert attend(never, x, x, x, 1) is earlier.return_value
    assert attend(never, x, x, x, 10).shape == x.shape
    earlier.assert_called_once_with(never, x, x, x, 1)


def test_the_override_compiles_whole():
    attend, x = override(), torch.randn(1, 3, 640)
    compiled = torch.compile(lambda heads: attend(lambda q, *_: -q, x, x, x, heads), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(10), attend(never, x, x, x, 10))
    assert torch.equal(compiled(1), -x)


@pytest.mark.slow
@pytest.mark.skipif("FOVEAL_COMFYUI" not in os.environ, reason="FOVEAL_COMFYUI names no ComfyUI folder")
def test_a_tiny_wan_runs_through_comfyuis_loader(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    (install,) = re.findall(r"^    (echo .+ > custom_nodes/.+)$", (ROOT / "docs/frameworks.md").read_text(), re.M)
    subprocess.run(install, shell=True, cwd=tmp_path, check=True)
    # ComfyUI reads the command line and changes sys.path as it is imported, so it gets a process of its own.
    program = Path(__file__).with_name("comfyui_wan.py")
    command = [sys.executable, program, "--cpu", "--use-pytorch-cross-attention", "--base-directory", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_tau_makes_self_attention_sparse():
    attend = NODE().patch(Patcher(), "native", tau=1.0)[0].model_options["transformer_options"][SLOT]
    q, k, v = torch.randn(3, 1, 600, 2, 32)
    sparse = attend(never, q.flatten(2), k.flatten(2), v.flatten(2), 2)
    assert torch.equal(sparse, foveal.attention(q, k, v, sparsity=foveal.Sol()).flatten(2))
    cross = attend(never, q.flatten(2), k[:, :500].flatten(2), v[:, :500].flatten(2), 2)
    assert torch.equal(cross, foveal.attention(q, k[:, :500], v[:, :500]).flatten(2))
    with pytest.raises(ValueError, match="tau is -1"):
        NODE().patch(Patcher(), "native", tau=-1)
