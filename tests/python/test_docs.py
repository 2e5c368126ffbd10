"""The manual: its Python runs, its commands parse, and its links lead somewhere.

tests/cpp runs the code of docs/cpp.md.
"""

import argparse
import ctypes
import re
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch

import foveal
from foveal.__main__ import main
from foveal._runtime._releases import RELEASES
from manual import PAGES, ROOT, blocks
from recording_tensorrt import TorchTensorRT
from worlds import World

_WITH_A_TEST_OF_THEIR_OWN = {
    "docs/frameworks.md",
    "docs/many-gpus.md",
    "docs/reference/tensorrt-llm.md",
    "docs/reference/testing.md",
    "docs/tensorrt.md",
}


def run(page, **given):
    """Runs the page's blocks in order, as one program. Returns its names."""
    names = {"__name__": "manual", **given}
    for block in blocks(page, "python"):
        exec(compile(block, ROOT / page, "exec"), names)
    return names


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p not in _WITH_A_TEST_OF_THEIR_OWN])
def test_a_page_runs_and_agrees_with_the_reference(page):
    with foveal.cross_check():
        assert run(page)["out"].isfinite().all()


def test_the_frameworks_page():
    transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2 is not on this machine, and could not be downloaded")
    unet = diffusers.UNet2DModel(
        block_out_channels=(32,), down_block_types=("AttnDownBlock2D",), up_block_types=("UpBlock2D",)
    )
    names = run("docs/frameworks.md", pipeline=diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))
    assert "Paris" in transformers.AutoTokenizer.from_pretrained(names["name"]).decode(names["tokens"][0])
    assert [finding.replaced for finding in names["findings"]] == [True]
    torch.testing.assert_close(names["out"], names["Attention"]()(names["q"], names["k"], names["v"]))


def _shape_of_a_ranks_result():
    return run("docs/many-gpus.md")["out"].shape


def test_the_page_on_many_gpus(tmp_path):
    world = World(4, tmp_path)
    assert world.run(_shape_of_a_ranks_result) == [(1, 250, 8, 64)] * 4
    world.close()


def test_the_page_on_tensorrt(monkeypatch):
    from tiny_models import Function, assert_close, tiny_model, transformers

    trt, open_library = TorchTensorRT(monkeypatch), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda path, *rest: "_tensorrt" in str(path) or open_library(path, *rest))
    model, inputs = Function(torch.nn.functional.scaled_dot_product_attention), tuple(torch.randn(3, 1, 2, 9, 16))
    llama, input_ids = tiny_model("llama", auto=transformers.AutoModelForCausalLM), torch.tensor([[5, 3, 8]])

    names = run("docs/tensorrt.md", model=model, inputs=inputs, language_model=llama, input_ids=input_ids)
    assert names["creator"] is not None
    assert_close(names["engine"](*inputs), model(*inputs))
    assert [layer.plugin.kind for layer in trt.engines[0].network.layers] == ["FovealAttention"]
    assert_close(names["logits"], llama(input_ids).logits)


@pytest.mark.parametrize("project", RELEASES)
def test_the_page_on_tensorrt_names_the_releases_that_are_served(project):
    releases = " to ".join(dict.fromkeys(RELEASES[project]))
    assert re.search(
        rf"^\| {project} \| (TensorRT-LLM )?{re.escape(releases)} \|", (ROOT / "docs/tensorrt.md").read_text(), re.M
    )


def test_the_page_on_tensorrt_llm(monkeypatch):
    op = torch.ops.foveal
    known = {"torch": type("Torch", (), {"get_cached_attention_op": lambda: op.cached_attention_with_cache.default})}
    registry = SimpleNamespace(has=known.__contains__, get=known.get)
    registry.register = lambda name: lambda descriptor: known.setdefault(name, descriptor)
    monkeypatch.setitem(sys.modules, "tensorrt_llm", SimpleNamespace(__version__="1.2.1"))
    interface, utils = SimpleNamespace(AttentionBackend=type("AttentionBackend", (), {})), SimpleNamespace()
    for name, module in {
        "auto_deploy.custom_ops.attention_interface": SimpleNamespace(AttentionRegistry=registry),
        "visual_gen.attention_backend.interface": interface,
        "visual_gen.attention_backend.utils": utils,
    }.items():
        monkeypatch.setitem(sys.modules, f"tensorrt_llm._torch.{name}", module)

    monkeypatch.setitem(RELEASES, "VisualGen", RELEASES["AutoDeploy"])  # no real release serves both parts of the page
    names = run("docs/reference/tensorrt-llm.md")
    assert "foveal" in known
    layer = utils.get_visual_gen_attention_backend("any")(layer_idx=0, num_heads=12, head_dim=128, device="cpu")
    assert torch.equal(layer(names["qkv"]), names["out"])


@pytest.mark.emulated
def test_the_page_on_testing():
    names = run("docs/reference/testing.md")
    torch.testing.assert_close(names["out"], foveal.attention(*map(names.get, "qkv"), causal=True), atol=0.02, rtol=0)


def _commands():
    """Those that start a line or a code span, and have no placeholder in capitals."""
    for page in PAGES:
        found = re.findall(r"(?:^ *|`)(?:\w+=\w+ )?foveal ([a-z]+ [^`#\n]+)", (ROOT / page).read_text(), re.MULTILINE)
        yield from (command.strip() for command in found if not re.search(r"\b[A-Z]{3,}\b", command))


@pytest.mark.parametrize("command", sorted(set(_commands())))
def test_a_command_parses(command, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_run_nothing(parser, arguments):
        return argparse.Namespace(**vars(parse(parser, arguments)) | {"run": lambda _: 0})

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_run_nothing)
    assert main(shlex.split(command)) == 0


def _prose(file):
    return re.sub(r"(?ms)^```.*?^```", "", file.read_text())


def _anchors(file):
    headings = re.findall(r"^#+ (.+)$", _prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    source = ROOT / page
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(source)):
        target = source.parent / path if path else source
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"
