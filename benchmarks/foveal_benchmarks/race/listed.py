"""The listed steps. Each names vLLM's FlashAttention-3 if that kernel can take the step, and any faster peer.

A peer that was never the fastest on an H100 is left to --peers, since FlashInfer compiles for a minute per module.
"""

import random
from collections.abc import Iterable
from dataclasses import replace

from foveal_benchmarks.race.peers import CASCADE, FLASHINFER_FA2, FLASHINFER_FA3, FLASHMLA, VLLM, XQA
from foveal_benchmarks.race.step import Layer, Request, Step, log_uniform

LLAMA = Layer(32, 8, 128)
FP8 = LLAMA._replace(fp8=True)
GROUP_8, GROUP_16 = Layer(64, 8, 128), Layer(64, 4, 128)
HEAD_256, HEAD_512 = Layer(16, 2, 256), Layer(32, 4, 512)
WINDOW = Layer(64, 8, 64, window=128)


def _lengths(count: int, low: int, high: int) -> list[int]:
    """The same in every run, and for every row that asks for the same range."""
    rng = random.Random(f"{count} {low} {high}")
    return [log_uniform(rng, low, high) for _ in range(count)]


def _decodes(count: int, low: int, high: int, tokens: int = 1) -> list[Request]:
    return [Request(tokens, keys) for keys in _lengths(count, low, high)]


def _prompts(count: int, low: int, high: int) -> list[Request]:
    return [Request(tokens, tokens) for tokens in _lengths(count, low, high)]


def _turns(count: int) -> list[Request]:
    return list(map(Request, _lengths(count, 20, 300), _lengths(count, 2000, 30_000)))


def _listed(name: str, layer: Layer, requests: Iterable[Request], *peers: str) -> Step:
    return Step("listed", name, layer, tuple(requests), peers)


def _mla(name: str, heads: int, count: int, tokens: int = 1) -> Step:
    layer = Layer(heads, 1, 576, latent=512, page_size=64)
    return Step("mla", name, layer, (Request(tokens, 5000),) * count, (FLASHMLA, FLASHINFER_FA3))


def _sparse(name: str, heads: int, count: int, keys: int, tokens: int = 1) -> Step:
    """As DeepSeek V3.2 is served: decode reads records, and prefill 16-bit latents."""
    layer = Layer(heads, 1, 576, latent=512, page_size=64, selected=2048, records=tokens == 1)
    return Step("sparse", name, layer, (Request(tokens, keys),) * count, (FLASHMLA,))


def _prefix(name: str, shared: int, count: int) -> Step:
    requests = tuple(Request(1, shared + own) for own in _lengths(count, 20, 500))
    return Step("prefix", name, LLAMA, requests, (CASCADE,), shared, with_prefixes=True)


_AGAINST_PEERS = (
    _listed("decode-b1-3k", LLAMA, [Request(1, 3001)], VLLM, XQA),
    _listed("decode-b8-chat", LLAMA, _decodes(8, 200, 6000), VLLM, FLASHINFER_FA2),
    _listed("decode-b96-chat", LLAMA, _decodes(96, 200, 6000), VLLM),
    _listed("decode-fp8-b96-chat", FP8, _decodes(96, 200, 6000), VLLM, XQA),
    _listed("decode-b512-short", LLAMA, _decodes(512, 30, 600), VLLM, FLASHINFER_FA2),
    _listed("decode-group16", GROUP_16, _decodes(48, 1000, 20_000), VLLM, FLASHINFER_FA2),
    _listed("decode-head256", HEAD_256, _decodes(48, 1000, 20_000), VLLM, FLASHINFER_FA2),
    _listed("decode-head512", HEAD_512, _decodes(48, 1000, 20_000), FLASHINFER_FA2),
    _listed("decode-window128-b128", WINDOW, _decodes(128, 200, 6000), VLLM, FLASHINFER_FA2),
    _listed("draft-5-group8", GROUP_8, _decodes(32, 1000, 20_000, tokens=5), VLLM),
    _listed("draft-8-group16", GROUP_16, _decodes(32, 1000, 20_000, tokens=8), VLLM),
    _listed("prompts-chat", LLAMA, _prompts(8, 200, 4000), VLLM),
    _listed("prompts-fp8-cache", FP8, _prompts(8, 200, 4000), VLLM),
    _listed("prompts-softcap", Layer(32, 16, 128, softcap=50.0), _prompts(8, 200, 4000), VLLM),
    _listed("prompts-head256", HEAD_256, _prompts(8, 200, 4000), VLLM),
    _listed("prompts-head512", HEAD_512, _prompts(8, 200, 4000), FLASHINFER_FA2),
    _listed("prompts-window128", WINDOW, _prompts(8, 200, 4000), VLLM),
    _listed("prompts-short", LLAMA, _prompts(64, 20, 400), VLLM),
    _listed("prompts-tiny", Layer(14, 2, 64), _prompts(200, 8, 80), VLLM),
    _listed("prompts-pages1", Layer(28, 4, 128, page_size=1), _prompts(10, 200, 3000), VLLM),
    _listed("turns-on-history", LLAMA, _turns(16), VLLM),
    _listed("turns-fp8", FP8, _turns(24), VLLM),
    _listed("mixed-step", LLAMA, [Request(1500, 5500), Request(400, 400), *_decodes(96, 200, 6000)], VLLM),
    _listed("mixed-fp8", FP8, [Request(2000, 9000), *_decodes(60, 500, 9000)], VLLM),
    _listed("mixed-drafts", GROUP_8, [Request(700, 700), *_decodes(60, 500, 9000, tokens=4)], VLLM),
    _mla("mla-16-heads", 16, 96),
    _mla("mla-64-heads", 64, 64),
    _mla("mla-128-heads", 128, 64),
    _mla("mla-128-heads-draft2", 128, 64, tokens=2),
    _sparse("sparse-decode-b8", 64, 8, 32_768),
    _sparse("sparse-decode-b8-320k", 64, 8, 327_680),
    _sparse("sparse-decode-b64", 128, 64, 16_384),
    _sparse("sparse-decode-b64-h16", 16, 64, 16_384),
    _sparse("sparse-decode-b64-h8", 8, 64, 16_384),
    _sparse("sparse-prefill", 128, 1, 32_768, tokens=1024),
    _sparse("sparse-prefill-h16", 16, 1, 32_768, tokens=1024),
    _sparse("sparse-prefill-h8", 8, 1, 32_768, tokens=1024),
    _prefix("prefix-8k-b64", 8192, 64),
    _prefix("prefix-32k-b128", 32_768, 128),
)


def _unshared(step: Step) -> Step:
    return replace(step, suite="cost", name=f"unshared-{step.name}", peers=(), with_prefixes=True, plain=step)


def _could_share(step: Step) -> bool:
    return step.suite == "listed" and len(step.requests) > 1 and step.keys > step.tokens and not step.layer.window


_NAMED = {step.name: step for step in _AGAINST_PEERS}
STEPS = (
    *_AGAINST_PEERS,
    *map(_unshared, filter(_could_share, _AGAINST_PEERS)),
    replace(
        _NAMED["sparse-decode-b8-320k"],
        suite="cost",
        name="keys-32k-to-320k",
        peers=(),
        plain=_NAMED["sparse-decode-b8"],
    ),
)
