"""foveal check --tensorrt: builds an engine of each plugin, runs a prompt and one token, and asks the reference."""

import os
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import foveal
from foveal.tensorrt import _plugins, cached_attention, xqa_attn

_HEADS, _KV_HEADS, _DIM, _PROMPT = 4, 2, 64, 40
_TYPES = {
    torch.float16: "HALF",
    torch.float32: "FLOAT",
    torch.float8_e4m3fn: "FP8",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bool: "BOOL",
}


@dataclass
class Case:
    """One enqueue, with its tensors on the CPU."""

    fields: dict[str, float]
    inputs: list[Tensor]
    expected: tuple[Tensor, ...]
    cache: int | None = None  # the input whose memory is bound to the second output too
    on_host: set[int] = field(default_factory=set)


def _halves(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16)


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _qkv(tokens: int) -> list[Tensor]:
    return [_halves(2, tokens, heads, _DIM) for heads in (_HEADS, _KV_HEADS, _KV_HEADS)]


def _sdpa(tokens: int) -> Case:
    q, (_, k, v), mask = _qkv(tokens)[0], _qkv(90), torch.rand(2, 1, 1, 90) < 0.8
    out = foveal.attention(q, k, v, causal=True, mask=mask)
    q, k, v, out = (x.transpose(1, 2).contiguous() for x in (q, k, v, out))
    return Case({"causal": 1, "has_mask": 1}, [q, k, v, mask], (out,))


def _cached(tokens: int) -> Case:
    q, k, v = _qkv(tokens)
    cache, lengths, rope = _halves(2, 2, _KV_HEADS, 96, _DIM), _ints(7, 29), torch.rand(96, _DIM // 2, 2)
    return Case(
        {"has_rope": 1}, [q, k, v, cache, lengths, rope], cached_attention(q, k, v, cache, lengths, rope=rope), cache=3
    )


def _paged_fp8(tokens: int) -> Case:
    q, k, v = _qkv(tokens)
    cache, lengths = _halves(6, 2, _KV_HEADS, 32, _DIM).to(torch.float8_e4m3fn), _ints(7, 29)
    table, scale = _ints([4, 0, 3], [1, 5, 2]), torch.tensor([0.5])
    expected = cached_attention(q, k, v, cache, lengths, page_table=table, k_scale=scale, v_scale=scale)
    return Case({"paged": 1, "fp8_cache": 1}, [q, k, v, cache, lengths, table, scale, scale], expected, cache=3)


def _edge_llm(tokens: int) -> Case:
    qkv, cache, rope = (
        torch.cat(_qkv(tokens), 2).flatten(2),
        _halves(2, 2, _KV_HEADS, 96, _DIM),
        torch.rand(1, 96, _DIM),
    )
    lengths, starts = _ints(tokens, 5) if tokens > 1 else _ints(8, 30), _ints(7, 29)
    return Case(
        {"num_q_heads": _HEADS, "num_kv_heads": _KV_HEADS, "head_size": _DIM, "enable_tree_attention": 0},
        [qkv, cache, lengths, rope, starts],
        xqa_attn(qkv, cache, lengths, rope, starts, _HEADS, _KV_HEADS, _DIM),
        cache=1,
    )


def _gpt(tokens: int) -> Case:
    """Causal prefill without a cache. The fields that are not named are 0."""
    real = import_module("tensorrt").PluginFieldType.FLOAT32
    fields: dict[str, float] = {
        each.name: 0.0 if each.type == real else 0 for each in _plugins.creator_of("GPTAttention").field_names
    }
    fields |= {"num_heads": _HEADS, "num_kv_heads": _KV_HEADS, "head_size": _DIM, "type_id": 1, "q_scaling": 1.0}
    fields |= {"unidirectional": 1, "mask_type": 1, "context_fmha_type": 1, "tp_size": 1, "cp_size": 1}
    fields |= {"vision_start": -1, "vision_length": -1}
    q, k, v = _qkv(tokens)
    window, sinks, lengths, request_types = _ints(96), _ints(0), _ints(tokens, tokens), _ints(0, 0)
    knobs, progress = torch.zeros(16, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    inputs = [torch.cat([q, k, v], 2).flatten(2), window, sinks, lengths, request_types, knobs, progress]
    return Case(fields, inputs, (foveal.attention(q, k, v, causal=True).flatten(2),), on_host={1, 2, 4, 5, 6})


CASES: dict[tuple[str, str], Callable[[int], Case]] = {
    (_plugins.SDPA, "GQA and a mask"): _sdpa,
    (_plugins.CACHED, "linear, in place"): _cached,
    (_plugins.CACHED, "paged FP8, in place"): _paged_fp8,
    ("AttentionPlugin", "in place"): _edge_llm,
    ("GPTAttention", "inputs on the host"): _gpt,
}


def _build(trt: Any, logger: Any, plugin_name: str, least: Case, most: Case) -> Any:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config, profile, inputs = builder.create_builder_config(), builder.create_optimization_profile(), []
    for index, (small, large) in enumerate(zip(least.inputs, most.inputs, strict=True)):
        shape = [a if a == b else -1 for a, b in zip(small.shape, large.shape, strict=True)]
        inputs.append(network.add_input(f"in{index}", getattr(trt.DataType, _TYPES[small.dtype]), shape))
        profile.set_shape(f"in{index}", tuple(small.shape), tuple(large.shape), tuple(large.shape))
    config.add_optimization_profile(profile)
    layer = _plugins.add_layer(network, plugin_name, "check", most.fields, inputs)
    for index in range(len(most.expected)):
        layer.get_output(index).name = f"out{index}"
        network.mark_output(layer.get_output(index))
    with mock.patch.dict(os.environ, IS_BUILDING="1"):  # as TensorRT-LLM's builder does, for GPTAttention
        return _unless_failed(builder.build_serialized_network(network, config), "build the engine")


def _run(context: Any, case: Case, device: str) -> None:
    inputs = [x if index in case.on_host else x.to(device, copy=True) for index, x in enumerate(case.inputs)]
    outputs = [torch.empty_like(x, device=device) for x in case.expected]
    if case.cache is not None:
        outputs[1] = inputs[case.cache]
    for index, x in enumerate(inputs):
        _unless_failed(context.set_input_shape(f"in{index}", tuple(x.shape)), "take an input's shape")
    for side, tensors in ("in", inputs), ("out", outputs):
        for index, x in enumerate(tensors):
            _unless_failed(context.set_tensor_address(f"{side}{index}", x.data_ptr()), "bind a tensor")
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    _unless_failed(context.execute_async_v3(stream), "run the engine")
    for got, expected in zip(outputs, case.expected, strict=True):
        torch.testing.assert_close(got.cpu().float(), expected.float(), rtol=0.01, atol=0.01)


def _unless_failed(result: Any, action: str) -> Any:
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {action}; its log, above, says why")
    return result


def _first_fault(trt: Any, logger: Any, plugin_name: str, make: Callable[[int], Case], device: str) -> tuple[int, str]:
    """How many of `_STAGES` passed, and why the next did not."""
    passed = 0
    try:
        with foveal.use_backend("reference"):
            prompt, token = make(_PROMPT), make(1)
        stored = _build(trt, logger, plugin_name, token, prompt)
        passed += 1
        runtime = trt.Runtime(logger)
        engine = _unless_failed(runtime.deserialize_cuda_engine(stored), "load the engine")
        context = _unless_failed(engine.create_execution_context(), "make an execution context")
        passed += 1
        for case in prompt, token:
            _run(context, case, device)
            passed += 1
    except (AssertionError, RuntimeError) as error:
        return passed, str(error)
    return passed, ""


_STAGES = "build", "load", "prompt", "one token"


def run(device: str = "cuda") -> int:
    trt = import_module("tensorrt")
    if device == "cuda" and not torch.cuda.is_available():
        raise OSError("--tensorrt needs a GPU, and torch finds none")
    try:
        with mock.patch.dict(os.environ, FOVEAL_TENSORRT_REPLACE="AttentionPlugin,GPTAttention"):
            _plugins.load()
    except RuntimeError as error:
        raise OSError(str(error)) from error
    if any(_plugins.creator_of(plugin_name) is None for plugin_name, _ in CASES):
        raise OSError("the plugin library was opened before this check, without NVIDIA's names; unset LD_PRELOAD")

    torch.manual_seed(0)
    logger, failures = trt.Logger(), []
    names = {key: ", ".join(key) for key in CASES}
    width = max(map(len, names.values()))
    print(f"TensorRT {trt.__version__}\n")
    print("plugin".ljust(width), *(f"{stage:>10}" for stage in _STAGES))
    for key, make in CASES.items():
        passed, fault = _first_fault(trt, logger, key[0], make, device)
        cells = (["ok"] * passed + ["FAILED"] + ["-"] * len(_STAGES))[: len(_STAGES)]
        print(names[key].ljust(width), *(f"{cell:>10}" for cell in cells), flush=True)
        if fault:
            failures.append(f"{names[key]}:\n{textwrap.indent(fault, '  ')}")
    print("", *failures, f"{len(CASES) - len(failures)} of {len(CASES)} passed", sep="\n")
    return 1 if failures else 0
