"""foveal generate: streams text from a transformers model whose attention runs on Foveal."""

import argparse
import sys
import time
from typing import Any

from foveal._runtime._backend import NAMES, use_backend
from foveal._tools import flags, hub

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_PROMPT = "Explain in three sentences how the human eye focuses."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default=_DEFAULT_PROMPT, help="default: %(default)s")
    add("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--max-new-tokens", type=flags.positive, default=96, help="default: %(default)s")
    add("--backend", choices=NAMES, default="auto", help="default: %(default)s")
    add("--device", help="a torch device (default: a GPU if there is one)")
    add("--dtype", choices=flags.DTYPES, help="default: bfloat16 on a GPU, and float32 on the CPU")


def run(args: argparse.Namespace) -> int:
    import torch

    hub.check_name(args.model)
    import transformers

    from foveal.transformers import fuse

    device = _device(args.device or ("cuda" if torch.cuda.is_available() and args.backend != "cpu" else "cpu"))
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    config = hub.load_config(args.model)
    tokenizer = hub.load(transformers.AutoTokenizer.from_pretrained, args.model)
    model = hub.load_model(args.model, config=config, dtype=dtype, attn_implementation="foveal")

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ValueError(f"the prompt {args.prompt!r} has no tokens; give some text, and a model that has a tokenizer")
    model, inputs = model.to(device), inputs.to(device)
    try:
        fuse(model)
        how = "fused"
    except ValueError:
        how = "not fused"  # its attention still runs on Foveal
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    print(f"> {args.prompt}", flush=True)
    with use_backend(args.backend):
        model.generate(**inputs, max_new_tokens=2, do_sample=False)  # compiles the kernels, outside the timing
        start = time.perf_counter()
        tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False, streamer=streamer)
        seconds = time.perf_counter() - start
    count = tokens.shape[1] - inputs["input_ids"].shape[1]
    setting = f"{args.model}, {how}, {dtype} on {device}"
    print(f"[{setting}: {count} tokens, {count / seconds:.1f} tokens per second]", file=sys.stderr)
    return 0


def _device(name: str) -> Any:
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in known:
        raise ValueError(f"--device is {name!r}; this machine has {', '.join(known)}")
    return torch.device(name)
