"""What a builder does before vLLM captures its graphs or serves: it refuses, or compiles all that it can need."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from vllm.distributed import is_global_first_rank
from vllm.logger import init_logger

from foveal import _core
from foveal._api._sweep import Call, Gpu, blank, kernels_of
from foveal._runtime._compilers import Job, compile_each
from foveal._runtime._launch import status
from foveal.vllm._faults import watch_faults

_logger = init_logger("vllm.foveal")
_TABLE_STEP = 128  # vLLM rounds a page table up to this many keys
_ready: set[Job] = set()


class Limits(NamedTuple):
    """The largest step that the engine can schedule."""

    dtype: torch.dtype
    sequences: int
    tokens: int
    keys: int
    page_size: int

    @property
    def table_width(self) -> int:
        return -(-(self.keys + _TABLE_STEP) // self.page_size)


class StartUp(ABC):
    """A base of each builder."""

    layers: list[Any]
    vllm_config: Any
    kv_cache_spec: Any

    @abstractmethod
    def obstacle(self) -> str | None:
        """What Foveal does not support, if the engine asks for it."""

    @abstractmethod
    def kind_of(self, layer: Any) -> tuple[Any, ...]:
        """Layers of one kind need the same kernels."""

    @abstractmethod
    def largest_calls(self, layer: Any, limits: Limits) -> Iterator[Call]:
        """With no memory. A test holds them to the calls that the layer makes."""

    @abstractmethod
    def run_single_kernels(self, layer: Any, limits: Limits, device: torch.device) -> None:
        """The write and the merge have one kernel each, whatever the sizes. A call that changes nothing compiles it."""

    def start(self, device: torch.device) -> None:
        _logger.info_once("Using Foveal %s as the attention backend.", _core.VERSION)
        if obstacle := self.obstacle():
            raise NotImplementedError(f"Foveal does not support {obstacle}")
        if device.type == "cuda":  # a CPU compiles nothing, and raises at a bad value
            self.warm_up(device)
            watch_faults(self.vllm_config.compilation_config.static_forward_context.values(), status(device))

    def warm_up(self, device: torch.device) -> None:
        kinds, limits = {self.kind_of(layer): layer for layer in self.layers}.values(), self.limits()
        gpu = Gpu.of(device)
        calls = (call for layer in kinds for call in self.largest_calls(layer, limits))
        _compile({(*kernel, gpu.arch) for kernel in kernels_of(calls, gpu, with_smaller=True)} - _ready)
        for layer in kinds:
            self.run_single_kernels(layer, limits, device)

    def limits(self) -> Limits:
        model, scheduler = self.vllm_config.model_config, self.vllm_config.scheduler_config
        longest = max(model.max_model_len, scheduler.max_num_encoder_input_tokens if model.is_encoder_decoder else 0)
        page_size = self.kv_cache_spec.block_size
        return Limits(model.dtype, scheduler.max_num_seqs, scheduler.max_num_batched_tokens, longest, page_size)

    def splits_prompts(self) -> bool:
        config = self.vllm_config
        return bool(config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching)


def blanked(options: dict[str, Any]) -> dict[str, Any]:
    """A layer's options without its tensors, since the planner wants all of a call's on one device."""
    options = dict(options)
    if (sinks := options.get("sinks")) is not None:
        options["sinks"] = blank(torch.float32, *sinks.shape)
    if alibi := options.get("alibi"):
        options["alibi"] = replace(alibi, slopes=blank(torch.float32, *alibi.slopes.shape))
    return options


def _compile(jobs: set[Job]) -> None:
    if not jobs:
        return
    order = random.Random().sample(list(jobs), len(jobs))  # so that a rank finds on disk what others have compiled
    results = tqdm(compile_each(order), "Compiling Foveal's kernels", len(jobs), disable=not is_global_first_rank())
    _logger.info("Foveal compiled %d of %d kernels, into %s", sum(results), len(jobs), _core.describe_kernel_cache())
    _ready.update(jobs)
