"""foveal bench models: one decode step of a whole model, fused, against transformers' SDPA with a static cache."""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._tools.bench import report, timing

SUITE = "models"
MOST_DIFFERENCE = 0.1  # in relative L2, between the logits of the two sides, which both round to 16 bits at every layer

# From each model's config.json.
CONFIGS: dict[str, dict[str, Any]] = {
    "llama3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": True,
    },
    "qwen2.5-0.5b": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": True,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": True,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "layer_types": ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in range(26)],
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        "tie_word_embeddings": True,
    },
}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    context: int  # the new token included

    @property
    def name(self) -> str:
        return f"model-{self.model}-b{self.batch}-{self.context // 1024}k"


# A step cannot be taken back from the static cache of a window layer.
_WITHOUT_WINDOWS = [model for model, config in CONFIGS.items() if "sliding_window" not in config]
CASES = [Case(model, *size) for model in _WITHOUT_WINDOWS for size in ((1, 2048), (8, 2048), (1, 16384))]


class Row(NamedTuple):
    name: str
    compiled: bool
    sdpa_ms: float
    fused_ms: float
    difference: float
    speedup: float
    agrees: bool


class _Step:
    """A model that has read all but the last token. A call decodes that token, then removes it with one kernel."""

    def __init__(self, model: Any, tokens: Tensor, is_fused: bool) -> None:
        import transformers

        from foveal.transformers._reading import CACHE_KEYWORD

        batch, context = tokens.shape
        cache = transformers.StaticCache(model.config, context)
        model(tokens[:, :-1], logits_to_keep=1, **{CACHE_KEYWORD: cache})
        self.model = model
        self._inputs: dict[str, Any] = {
            "input_ids": tokens[:, -1:].clone(),
            "position_ids": tokens.new_full((batch, 1), context - 1),
            CACHE_KEYWORD: cache,
        }
        self._take_back: Callable[[], object]
        if is_fused:
            self._take_back = partial(cache.crop, -1)
        else:
            # As in `generate` with a static cache, the mask is built outside the step.
            self._inputs["attention_mask"] = tokens.new_ones((batch, 1, 1, context), dtype=torch.bool)
            layers: list[Any] = cache.layers
            self._take_back = partial(torch._foreach_sub_, [layer.cumulative_length for layer in layers], 1)
        self()

    @torch.no_grad()
    def __call__(self) -> Tensor:
        logits: Tensor = self.model(**self._inputs).logits
        self._take_back()
        return logits


def plain_model(name: str, device: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name]))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    return model.eval().requires_grad_(False)


def plain_and_fused(name: str, device: str) -> tuple[Any, Any]:
    from foveal.transformers import fuse

    model = plain_model(name, device)
    return model, fuse(copy.deepcopy(model))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", help="patterns of rows' names, such as 'model-qwen3*' (default: all)")
    parser.add_argument("--compile", action="store_true", help="torch.compile both sides, which takes minutes")
    timing.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if the two sides disagree in any case."""
    for pattern in args.rows:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            raise ValueError(f"no row matches {pattern!r}; use a row such as {CASES[0].name}")
    cases = [case for case in CASES if any(fnmatchcase(case.name, pattern) for pattern in args.rows or ["*"])]
    device, timer = timing.require_gpu(), timing.Timer(args.rounds, args.round_ms)
    rows = report.save_and_print(measure(cases, device, args.compile, timer), Row._fields, args.csv)
    print(f"geometric mean of the speedups: {statistics.geometric_mean(row.speedup for row in rows):.2f}x")
    return 0 if all(row.agrees for row in rows) else 1


def measure(cases: Sequence[Case], device: str, compiled: bool, timer: timing.Timer) -> Iterator[Row]:
    torch.manual_seed(0)
    pairs = {name: plain_and_fused(name, device) for name in dict.fromkeys(case.model for case in cases)}
    prompts = {c: torch.randint(CONFIGS[c.model]["vocab_size"], (c.batch, c.context), device=device) for c in cases}
    with ThreadPoolExecutor(len(cases)) as pool:  # so that kernels compile side by side
        fused = list(pool.map(lambda case: _Step(pairs[case.model][1], prompts[case], is_fused=True), cases))

    for case, ours in zip(cases, fused, strict=True):
        sides = {"sdpa": _Step(pairs[case.model][0], prompts[case], is_fused=False), "fused": ours}
        if compiled:
            torch.compiler.reset()
            for side in sides.values():
                side.model = torch.compile(side.model, fullgraph=True, dynamic=False)
        times = timer.time_calls(sides, device)
        expected, found = (side().float() for side in sides.values())
        difference = float((found - expected).norm() / expected.norm())
        sdpa_ms, fused_ms = times["sdpa"] / 1e3, times["fused"] / 1e3
        yield Row(case.name, compiled, sdpa_ms, fused_ms, difference, sdpa_ms / fused_ms, difference <= MOST_DIFFERENCE)
