"""Compiles a Llama or Qwen model with Torch-TensorRT, with Foveal's plugin and without, and times their generation.

Both engines come from one exported program, and differ only in the attention layers. Each is built for a tight cache
and for a large one, so that a cost which grows with the capacity shows: the default engine rewrites its caches for each
token. transformers' own `generate`, whose cache holds only the tokens so far, is the baseline without such a cost.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
import transformers

import foveal.tensorrt


def export(decoder, batch):
    """One program for the prompt and for single tokens. The example has two tokens, since export would fix a 1."""
    caches = decoder.new_caches(batch)
    device, capacity = caches[0].device, caches[0].shape[3]
    input_ids = torch.zeros(batch, 2, dtype=torch.int64, device=device)
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    shapes = {1: torch.export.Dim("tokens", min=1, max=capacity)}, None, [None] * len(caches)
    return torch.export.export(decoder, (input_ids, lengths, caches), dynamic_shapes=shapes)


def in_plain_torch(q, k, v, cache, lengths, q_lengths, rope, *unused):
    """What the model's calls to Foveal's op compute, in ops that Torch-TensorRT lowers by itself."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    positions = lengths[:, None] + torch.arange(q.shape[2], device=q.device)
    cos, sin = (F.embedding(positions, part)[:, None].to(q.dtype) for part in rope.unbind(2))

    def rotate(x):
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    new = torch.stack([rotate(k), v], 1)
    cache = cache.scatter(3, positions[:, None, None, :, None].expand_as(new), new)
    visible = torch.arange(cache.shape[3], device=q.device) <= positions[:, None, :, None]
    out = F.scaled_dot_product_attention(rotate(q), cache[:, 0], cache[:, 1], visible, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), cache


def build(program):
    import torch_tensorrt

    inputs, _ = program.example_inputs
    return torch_tensorrt.dynamo.compile(program, arg_inputs=inputs, min_block_size=1, use_fp32_acc=True)


def generate(step, caches, input_ids, count):
    """Greedy. The result is a list, so the GPU has finished."""
    lengths = input_ids.new_zeros(len(input_ids), dtype=torch.int32)
    chosen = []
    for _ in range(count):
        logits, caches = step(input_ids, lengths, caches)
        lengths = lengths + input_ids.shape[1]
        input_ids = logits[:, -1:].argmax(-1)
        chosen.append(input_ids)
    return torch.cat(chosen, 1).tolist()


@torch.no_grad()
def race(model, input_ids, count, capacities, rounds=5):
    """Each contender's tokens and median seconds."""
    batch, prompt_length = input_ids.shape
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "repetition_penalty": 1.0}
    contenders = {"transformers": lambda: model.generate(input_ids, **options)[:, prompt_length:].tolist()}
    # The default engines come first, since after `register` torch's own attention op would become a plugin too.
    for name in "default", "foveal":
        if name == "foveal":
            foveal.tensorrt.register()
        for capacity in capacities:
            decoder = foveal.tensorrt.rewrite(model, capacity=capacity)
            program = export(decoder, batch)
            if name == "default":
                program = program.run_decompositions({torch.ops.foveal.engine_cached_attention.default: in_plain_torch})
            run = partial(generate, build(program), decoder.new_caches(batch), input_ids, count)
            contenders[f"{name}, capacity {capacity}"] = run

    tokens = {name: run() for name, run in contenders.items()}  # also warms up
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: (tokens[name], statistics.median(seconds[name])) for name in contenders}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The human eye focuses by")
    parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct", help="a Hugging Face name, or a folder")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--capacity", type=int, default=8192, help="of the large caches")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float16).cuda()
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.cuda()
    tight = prompt.shape[1] + args.new_tokens
    capacities = sorted({tight, max(tight, args.capacity)})
    for name, (tokens, seconds) in race(model, prompt, args.new_tokens, capacities).items():
        print(
            f"\n{name}: {args.new_tokens / seconds:.1f} tokens per second\n{args.prompt}{tokenizer.decode(tokens[0])}"
        )
