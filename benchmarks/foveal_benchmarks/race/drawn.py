"""Steps drawn at random, which find the slow cases that lie between the listed steps."""

import random

from foveal._tools.bench.workloads import DRAWN
from foveal_benchmarks.race.peers import VLLM
from foveal_benchmarks.race.step import Layer, Request, Step, log_uniform

STEPS = 200  # that the goal needs
MODELS = {
    "Llama 3.2 1B": Layer(32, 8, 64),
    "Llama 3.1 8B": Layer(32, 8, 128),
    "Llama 3.1 70B": Layer(64, 8, 128),
    "Qwen 2.5 7B": Layer(28, 4, 128),
    "Qwen 3 14B": Layer(40, 8, 128),
    "Qwen 3 235B": Layer(64, 4, 128),
    "Qwen 3 Next": Layer(16, 2, 256),
    "gpt-oss, a local layer": Layer(64, 8, 64, window=128),
    "Gemma 3 12B, a local layer": Layer(16, 8, 256, window=1024),
    "Gemma 3 27B, a global layer": Layer(32, 16, 128),
}


def draw(seed: int, number: int) -> Step:
    """Depends on no other step, so a step can be raced alone. A change here changes what every seed means."""
    rng = random.Random(f"{seed} {number}")
    model, ranks = rng.choice(list(MODELS.values())), rng.choice((1, 2, 4))
    kv_heads = max(model.kv_heads // ranks, 1)  # ranks repeat a KV head when there are too few
    layer = model._replace(q_heads=model.q_heads // ranks, kv_heads=kv_heads, fp8=rng.random() < 1 / 3)
    longest, draft = log_uniform(rng, 1000, 30_000), 4 if rng.random() < 1 / 4 else 1

    def request(tokens: int, has_history: bool) -> Request:
        return Request(tokens, tokens + has_history * log_uniform(rng, 100, longest))

    requests: list[Request] = []
    while not requests:
        decodes, chunks = log_uniform(rng, 1, 161) - 1, rng.choice((0, 1, 2, 6))
        requests += [request(draft, has_history=True) for _ in range(decodes)]
        requests += [request(log_uniform(rng, 16, 2000), has_history=rng.random() < 1 / 2) for _ in range(chunks)]
    return Step(DRAWN, f"seed{seed}-{number:03}", layer, tuple(requests), (VLLM,))
