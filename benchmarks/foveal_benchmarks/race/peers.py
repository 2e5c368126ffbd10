"""Each peer's module, what the peer can take, and its call."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from foveal._tools.bench.contenders import Runner
from foveal_benchmarks.race import flash_calls, flashinfer_calls, torch_call
from foveal_benchmarks.race.inputs import Inputs
from foveal_benchmarks.race.step import Step

VLLM, FA4, FLASHMLA, TORCH = "vllm-fa3", "fa4", "flashmla", "torch"
FLASHINFER_FA2, FLASHINFER_FA3, CASCADE, XQA = "flashinfer-fa2", "flashinfer-fa3", "flashinfer-cascade", "xqa"

Trait: TypeAlias = Literal[
    "a window",
    "a softcap",
    "an FP8 cache",
    "a latent cache",
    "separate K and V",
    "heads above 256",
    "several queries in a request",
    "unequal queries",
    "no shared prefix",
    "selected keys",
]


def traits_of(step: Step) -> set[Trait]:
    layer = step.layer
    holds: dict[Trait, object] = {
        "a window": layer.window,
        "a softcap": layer.softcap,
        "an FP8 cache": layer.fp8,
        "a latent cache": layer.latent,
        "separate K and V": not layer.latent,
        "heads above 256": layer.head_dim > 256 and not layer.latent,
        "several queries in a request": step.q_len > 1,
        "unequal queries": step.tokens != step.q_len * len(step.requests),
        "no shared prefix": not step.shared,
        "selected keys": layer.selected,
    }
    return {trait for trait in holds if holds[trait]}


@dataclass(frozen=True)
class Peer:
    module: str
    call: Callable[[Any, Inputs], Runner]  # takes the module; all planning precedes the runner
    refuses: tuple[Trait, ...]
    rounds_q: bool = False  # whether the products on an FP8 cache are in FP8 too
    runs_nvcc: bool = False  # at its first call

    def load(self) -> Any:
        return importlib.import_module(self.module)

    def refusal(self, step: Step) -> str:
        gaps = sorted(traits_of(step).intersection(self.refuses))
        return f"takes no step with {' or '.join(gaps)}" if gaps else ""

    def prepare(self, inputs: Inputs) -> Runner:
        return self.call(self.load(), inputs)


_flashinfer = partial(Peer, "flashinfer", runs_nvcc=True)
PEERS = {
    VLLM: Peer(
        "vllm.vllm_flash_attn.flash_attn_interface",
        flash_calls.vllm_fa3,
        ("a latent cache", "heads above 256"),
        rounds_q=True,
    ),
    FLASHINFER_FA2: _flashinfer(partial(flashinfer_calls.paged, "fa2"), ("selected keys",)),
    FLASHINFER_FA3: _flashinfer(
        partial(flashinfer_calls.paged, "fa3"), ("an FP8 cache", "heads above 256", "selected keys")
    ),
    CASCADE: _flashinfer(flashinfer_calls.cascade, ("no shared prefix", "a latent cache", "a window")),
    XQA: _flashinfer(
        flashinfer_calls.xqa, ("several queries in a request", "a latent cache", "a softcap"), rounds_q=True
    ),
    FLASHMLA: Peer(
        "vllm.third_party.flashmla.flash_mla_interface", flash_calls.flashmla, ("separate K and V", "unequal queries")
    ),
    FA4: Peer("flash_attn.cute.interface", flash_calls.fa4, ("an FP8 cache", "a latent cache", "heads above 256")),
    TORCH: Peer("torch.nn.functional", torch_call.sdpa, ("a softcap", "selected keys")),
}
