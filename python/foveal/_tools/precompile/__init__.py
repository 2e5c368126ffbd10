"""foveal precompile: fills the kernel cache with all that serving a model can need."""

import argparse
import time
from dataclasses import replace
from typing import Any

import torch

from foveal import _core
from foveal._api._rope import Rope
from foveal._api._rope_config import UnrotatedLayersError
from foveal._api._sweep import Calls, Gpu, Kernel, kernels_of, largest_sizes
from foveal._runtime._compilers import compile_each
from foveal._tools import flags, hub
from foveal._tools.precompile.layers import layers_of
from foveal._tools.precompile.serving import Serving

_KEYWORDS = ("rope", "positions", "qk_norm", "batch_invariant")

# The ways of serving, and the options that not all of them take.
_WAYS = {
    "backend": {"tensor_parallel"},
    "fuse": {"cache_dtype"},
    "linear": {"tensor_parallel", "cache_dtype", "keywords"},
    "paged": {"tensor_parallel", "cache_dtype", "keywords", "page_size"},
}

# What `fuse` hands to the kernel follows from a run of the model's layers, and a config tells it only for these.
_FUSED_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# The most that a CTA can have.
_SHARED_KB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, a folder or a config.json")
    parser.add_argument(
        "--for",
        dest="way",
        choices=_WAYS,
        required=True,
        help="transformers with Foveal as its backend, a fused model, or cached_attention on a linear or paged cache",
    )
    parser.add_argument("--dtype", choices=flags.DTYPES, help="default: the config's, or else bfloat16")
    parser.add_argument("--cache-dtype", choices=["float8_e4m3fn", "float8_e5m2", "int8"], help="default: the model's")
    parser.add_argument("--page-size", type=flags.positive, help="default: 16")
    parser.add_argument("--keywords", nargs="*", choices=_KEYWORDS, help="those that your calls pass (default: rope)")
    parser.add_argument(
        "--tensor-parallel", type=flags.positive, metavar="RANKS", help="how many ranks share the heads (default: 1)"
    )
    parser.add_argument(
        "--arch", type=int, choices=_SHARED_KB, help="with --sms, a GPU that this machine need not have"
    )
    parser.add_argument("--sms", type=flags.positive, help="`foveal info` shows both")


def run(args: argparse.Namespace) -> int:
    start = time.perf_counter()
    _check_options(args)
    gpus = _gpus(args.arch, args.sms)
    config = hub.load_config(args.model)
    jobs = {(*kernel, gpu.arch) for gpu in gpus for kernel in kernels_for(config, args, gpu)}
    print(f"{len(jobs)} kernels for", " and ".join(f"sm_{gpu.arch} with {gpu.sms} SMs" for gpu in gpus), flush=True)
    compiled = sum(compile_each(jobs))
    print(f"{compiled} compiled in {time.perf_counter() - start:.0f} s; all are in {_core.describe_kernel_cache()}")
    return 0


def kernels_for(config: Any, args: argparse.Namespace, gpu: Gpu) -> set[Kernel]:
    # A cache may be larger than the longest text.
    longest = 2 * max(getattr(config.get_text_config(), "max_position_embeddings", 2**17), 1024)
    largest = (call for calls in calls_for(config, args) for call in calls(largest_sizes(longest)))
    return kernels_of(largest, gpu, with_smaller=True)


def calls_for(config: Any, args: argparse.Namespace) -> list[Calls]:
    """Of each kind of layer."""
    if args.way == "fuse" and config.model_type not in _FUSED_TYPES:
        raise ValueError(
            f"--for fuse covers {', '.join(_FUSED_TYPES)}, and not {config.model_type}; use --for backend, "
            "or run the fused model once to fill the kernel cache"
        )
    usual = config.dtype or torch.bfloat16
    dtype = getattr(torch, args.dtype) if args.dtype else usual
    cache_dtype = getattr(torch, args.cache_dtype) if args.cache_dtype else dtype
    page_size = (args.page_size or 16) if args.way == "paged" else None
    keywords = ["rope"] if args.keywords is None else args.keywords
    text = config.get_text_config()
    layers = [layer.split_over(args.tensor_parallel or 1) for layer in layers_of(text)]
    if "qk_norm" in keywords and not any(layer.has_norm for layer in layers):
        raise ValueError(f"--keywords has qk_norm, but {args.model} has no such norm; leave it out")

    if args.way == "backend":
        return [Serving(layer, dtype, dtype).backend for layer in layers]
    servings = [
        Serving(layer, dtype, cache_dtype, page_size, rope, keywords)
        for layer in layers
        for rope in (_ropes_of(text, layer.type) if "rope" in keywords else [None])
    ]
    return [serving.fused if args.way == "fuse" else serving.cached for serving in servings]


def _ropes_of(config: Any, layer_type: str | None) -> list[Rope | None]:
    """Neither the table's length nor M-RoPE's axes choose a kernel."""
    try:
        return [replace(Rope.from_config(config, positions=1, layer_type=layer_type), axes=None)]
    except UnrotatedLayersError:
        is_nested = layer_type in config.rope_parameters
        return [None] if is_nested else [None, *_ropes_of(config, None)]
    except ValueError as error:
        raise ValueError(f"Rope.from_config refuses this model ({error}); pass --keywords without rope") from error


def _check_options(args: argparse.Namespace) -> None:
    for name in sorted(_WAYS["paged"] - _WAYS[args.way]):
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --for {args.way}; leave it out")
    if args.way == "fuse" and args.cache_dtype not in (None, "float8_e4m3fn"):
        raise ValueError(f"--cache-dtype is {args.cache_dtype}, but a fused model has no such cache; use float8_e4m3fn")
    if (args.arch is None) != (args.sms is None):
        raise ValueError("--arch and --sms describe a GPU together; pass both, as in --arch 90 --sms 132")


def _gpus(arch: int | None, sms: int | None) -> set[Gpu]:
    if arch and sms:
        return {Gpu(arch, sms, _SHARED_KB[arch] << 10)}
    gpus = {gpu for gpu in map(Gpu.of, range(torch.cuda.device_count())) if gpu.arch >= 80}
    if not gpus:
        raise ValueError("this machine has no GPU of sm_80 or later; describe one, as in --arch 90 --sms 132")
    return gpus
