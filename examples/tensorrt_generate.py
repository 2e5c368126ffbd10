"""Compiles a Llama or Qwen model with Torch-TensorRT, with Foveal's plugin and without, and times their generation.

Both engines come from one exported program, and keep the same caches. They differ only in the attention layers.
"""

import argparse
import statistics
import time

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


def in_plain_torch(qkv, kv, ctx_len, rope, starts, heads, kv_heads, dim):
    """What the model's calls to xqa_attn compute, in ops that Torch-TensorRT lowers by itself."""
    q, k, v = qkv.unflatten(2, (-1, dim)).transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
    positions = starts[:, None] + torch.arange(qkv.shape[1], device=qkv.device)
    cos, sin = F.embedding(positions, rope[0])[:, None].to(qkv.dtype).chunk(2, -1)

    def rotate(x):
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    new = torch.stack([rotate(k), v], 1)
    kv = kv.scatter(3, positions[:, None, None, :, None].expand_as(new), new)
    visible = torch.arange(kv.shape[3], device=qkv.device) <= positions[:, None, :, None]
    out = F.scaled_dot_product_attention(rotate(q), kv[:, 0], kv[:, 1], visible, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), kv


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
def race(model, input_ids, count, rounds=5):
    """Each engine's tokens and median seconds."""
    batch, prompt_length = input_ids.shape
    decoder = foveal.tensorrt.rewrite(model, capacity=prompt_length + count)
    program = export(decoder, batch)
    # First, since after `register` torch's own attention op would become a plugin too.
    engines = {"default": build(program.run_decompositions({foveal.tensorrt.xqa_attn.default: in_plain_torch}))}
    foveal.tensorrt.register()
    engines["foveal"] = build(program)

    caches = decoder.new_caches(batch)
    tokens = {name: generate(engine, caches, input_ids, count) for name, engine in engines.items()}  # also warms up
    seconds = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            start = time.perf_counter()
            generate(engine, caches, input_ids, count)
            seconds[name].append(time.perf_counter() - start)
    return {name: (tokens[name], statistics.median(seconds[name])) for name in engines}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The human eye focuses by")
    parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct", help="a Hugging Face name, or a folder")
    parser.add_argument("--new-tokens", type=int, default=128)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float16).cuda()
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.cuda()
    for name, (tokens, seconds) in race(model, prompt, args.new_tokens).items():
        print(
            f"\n{name}: {args.new_tokens / seconds:.1f} tokens per second\n{args.prompt}{tokenizer.decode(tokens[0])}"
        )
