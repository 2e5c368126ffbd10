"""Times whole jobs in vLLM, on Foveal and on vLLM's own backend: python -m foveal_benchmarks.vllm_jobs

The model has Llama 3.1 8B's shape and random weights. Both engines stay on the GPU, in 75 GiB, and take turns.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

BACKENDS = "FLASH_ATTN", "CUSTOM"
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "dtype": "bfloat16",
}
CACHE_TOKENS, LAYER_BYTES = 152_000, 2 * 8 * 128 * 2  # all of `chat` fits; a token's K and V in one layer
SEQUENCES = 128
# vLLM would otherwise report its use, open a socket towards a public address, and compile kernels that no job needs.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


class Job(NamedTuple):
    shared: int  # tokens that begin every prompt
    own: list[int]  # and those of each prompt alone
    new: int


JOBS = {
    "long": Job(0, [64_000], 64),
    "one-user": Job(0, [2000], 128),
    "chat": Job(0, [round(200 * 15 ** (37 * n % SEQUENCES / (SEQUENCES - 1))) for n in range(SEQUENCES)], 128),
    "agents": Job(16_000, [100] * SEQUENCES, 128),
}
WARM_UP = Job(0, [9000, 2000, *[100] * (SEQUENCES - 2)], 8)


def prompts_of(job: Job, seed: int) -> list[dict[str, list[int]]]:
    """Each seed gives other tokens, so that no round finds an earlier one in the prefix cache."""
    draw, tokens = random.Random(seed), range(1000)
    shared = draw.choices(tokens, k=job.shared)
    return [{"prompt_token_ids": shared + draw.choices(tokens, k=own)} for own in job.own]


def serve(pipe: Connection, folder: str, backend: str, layers: int) -> None:
    os.dup2(2, 1)  # vLLM logs to stdout, where the results go
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend=backend,
        max_model_len=65536,
        max_num_seqs=SEQUENCES,
        gpu_memory_utilization=0.3,  # only a check of the free memory, since the next line sizes the cache
        kv_cache_memory_bytes=CACHE_TOKENS * LAYER_BYTES * layers,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    while True:
        job, seed = pipe.recv()
        prompts = prompts_of(job, seed)
        sampling = SamplingParams(temperature=0, max_tokens=job.new, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        pipe.send(time.perf_counter() - start)


def race(pipes: dict[str, Any], rounds: int) -> None:
    for pipe in pipes.values():
        pipe.send((WARM_UP, 0))
    for pipe in pipes.values():
        pipe.recv()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["job", "round", "flash_attn_seconds", "foveal_seconds", "speedup"])
    for turn, (name, job) in enumerate(list(JOBS.items()) * rounds):
        number, seconds = turn // len(JOBS), {}
        for backend in BACKENDS[:: (-1) ** (turn + number)]:
            pipes[backend].send((job, turn + 1))
            seconds[backend] = pipes[backend].recv()
        theirs, ours = map(seconds.__getitem__, BACKENDS)
        writer.writerow([name, number, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.3f}"])
        sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="each takes about 40 seconds on an H100")
    parser.add_argument("--layers", type=int, default=32, help="fewer need less memory and time")
    args = parser.parse_args()
    os.environ.update(VARIABLES)
    context, pipes, engines = multiprocessing.get_context("spawn"), {}, []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": args.layers}))
        try:
            for backend in BACKENDS:
                pipes[backend], far_end = context.Pipe()
                engine = context.Process(target=serve, args=(far_end, folder, backend, args.layers))
                engine.start()
                engines.append(engine)
                far_end.close()  # so that an engine's death is an EOFError here
            race(pipes, args.rounds)
        finally:
            for engine in engines:
                engine.kill()


if __name__ == "__main__":
    main()
