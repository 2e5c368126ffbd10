"""Samples from a tiny random Wan with ComfyUI's own nodes, with and without Foveal's. test_comfyui.py runs it."""

import asyncio
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

import foveal

LAYERS, STEPS = 2, 2


def save_tiny_wan(folder):
    from comfy.ldm.wan.model import WanModel

    torch.manual_seed(0)
    model = WanModel(dim=256, ffn_dim=64, num_heads=2, num_layers=LAYERS, operations=torch.nn)
    weights = {name: torch.randn_like(x) / x[0].numel() ** 0.5 for name, x in model.state_dict().items()}
    folder.mkdir(parents=True)
    save_file(weights, folder / "wan.safetensors")


def main():
    sys.path.insert(0, os.environ["FOVEAL_COMFYUI"])
    importlib.import_module("comfy.options").enable_args_parsing()
    import folder_paths
    import nodes

    def run(name, **inputs):
        node = nodes.NODE_CLASS_MAPPINGS[name]
        assert inputs.keys() - node.INPUT_TYPES().get("optional", {}).keys() == node.INPUT_TYPES()["required"].keys()
        return getattr(node(), node.FUNCTION)(**inputs)[0]

    def sample(model):
        """The latent, and the number of Foveal's calls."""
        sampler = {"seed": 0, "steps": STEPS, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
        inputs = {"positive": prompt, "negative": prompt, "latent_image": {"samples": torch.zeros(1, 16, 3, 20, 20)}}
        with mock.patch.object(foveal._core, "attend", wraps=foveal._core.attend) as attend:
            return run("KSampler", model=model, **sampler, **inputs)["samples"], attend.call_count

    asyncio.run(nodes.init_external_custom_nodes())
    assert nodes.NODE_DISPLAY_NAME_MAPPINGS["FovealAttention"] == "Foveal Attention"
    save_tiny_wan(Path(folder_paths.models_dir, "diffusion_models"))
    model = run("UNETLoader", unet_name="wan.safetensors", weight_dtype="default")
    prompt = [[torch.randn(1, 12, 4096), {}]]

    native, calls = sample(run("FovealAttention", model=model, precision="native"))
    assert calls == 2 * LAYERS * STEPS  # each block has self attention and cross attention
    expected, calls = sample(model)
    assert calls == 0
    torch.testing.assert_close(native, expected, atol=1e-4, rtol=1e-4)

    rounded, _ = sample(run("FovealAttention", model=model, precision="8bit"))
    errors = [float((x - expected).norm() / expected.norm()) for x in (native, rounded)]
    print(errors)
    assert errors[0] < errors[1] < 0.05

    sparse, _ = sample(run("FovealAttention", model=model, precision="native", tau=1.0))
    assert errors[0] < float((sparse - expected).norm() / expected.norm()) < 0.3


if __name__ == "__main__":
    with torch.inference_mode():  # as ComfyUI's executor does
        main()
