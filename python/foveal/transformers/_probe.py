"""Runs a copy of a decoder on a few tokens, and records what each attention module does around its attention call.

The copy shares the weights and has no hooks, so the model and the user's code see nothing of a probe. No attention
runs: each call gets a random result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from foveal.transformers import _cache, _gates
from foveal.transformers._coverage import keywords_of
from foveal.transformers._plan import UnfusableError
from foveal.transformers._route import running
from foveal.transformers._step import Pass
from foveal.transformers._trace import Event, Trace, tensors_of, version_of
from foveal.transformers._twins import forward_with, functions_of, twin

BATCH, PROMPT, CAPACITY = 2, 5, 9
_LARGEST_COPIED_BUFFER = 2**16  # a forward pass may write to a small one, such as RoPE's frequencies


@dataclass(eq=False)
class Call:
    """Of an attention module."""

    module: Any  # the model's, and not the copy
    copy: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    events: list[Event] = field(default_factory=list)
    writes: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)  # the cache layer's index, k and v
    cached: tuple[Tensor, ...] = ()  # what the cache returned
    attended: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)  # (q, k, v, mask), keywords
    result: Tensor | None = None  # of the attention function
    output: Any = None
    gates: list[Tensor] | None = None  # what the result was multiplied by, if the module has a gate's stand-ins


class Probe(Pass):
    def __init__(self, cache: Any, length: int, tokens: int, is_static: bool, read: Callable[..., Any] | None) -> None:
        """`read` gets this probe and each call as it ends, while the cache and the call's inputs are as they were."""
        super().__init__(_cache.store_of(cache), length, tokens, is_static)
        self.trace = Trace()
        self.calls: list[Call] = []
        self.readings: list[Any] = []
        self.angles: tuple[Tensor, ...] = ()
        self._read = read
        self._random = torch.Generator().manual_seed(0)
        self._device = torch.device("cpu")

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        self._device = inputs["input_ids"].device
        with self.trace:
            return super().run(forward, inputs)

    def make_mask(self, **arguments: Any) -> Tensor | None:
        with self.trace.paused():
            return super().make_mask(**arguments)

    def length_of(self, _: int) -> Any:
        return torch.full((), self.length, dtype=torch.int32, device=self._device) if self.is_static else self.length

    def call(self, module: Any, copy: Any, /, *args: Any, **keywords: Any) -> Any:
        call, first = Call(module, copy, args, keywords), len(self.trace.events)
        functions = {name: partial(self.trace.run, x, x) for name, x in functions_of(copy).items()}
        self._enter(call, forward_with(copy, {}, functions))
        if call.attended or call.writes:
            call.events = self.trace.events[first:]
            self.calls.append(call)
            with self.trace.paused():
                self.readings.append(self._read and self._read(self, call))
        return call.output

    def call_leaf(self, module: Any, forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if any(isinstance(x, _gates.Result | _gates.Sigmoid) for x in (*args, *keywords.values())):
            raise TypeError("a hook on this module would see a stand-in")
        return self.trace.run(module, forward, *args, **keywords)

    def repeat(
        self, call: Call, forward: Callable[..., Any], cached: tuple[Tensor, ...], is_gated: bool = False
    ) -> Call:
        """Gives a variant of the module the same inputs, and the same result of attention."""
        again = Call(call.module, call.copy, call.args, call.keywords, cached=cached, result=call.result)
        again.gates = [] if is_gated else None
        self._enter(again, forward)
        return again

    def _enter(self, call: Call, forward: Callable[..., Any]) -> None:
        outer, running.layer = running.layer, call
        try:
            call.output = forward(*call.args, **call.keywords)
        finally:
            running.layer = outer

    def update(self, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        if (call := running.layer) is None:
            raise UnfusableError("its layers compute their own attention, and call no attention backend")
        call.writes.append((index, k, v))
        call.cached = call.cached or self.trace.run("cache", _strided_copies, k, v)
        return tuple(call.cached)

    def attend(self, _: Any, *args: Any, **keywords: Any) -> tuple[Tensor | _gates.Result, None]:
        call, operands = running.layer, list(args)
        operands += [keywords.pop(name, None) for name in ("query", "key", "value", "attention_mask")[len(args) :]]
        call.attended.append((tuple(operands), keywords))
        if call.result is None:
            call.result = self.trace.run("attention", self._random_result, *operands[:3], keywords)
        if call.gates is not None:
            versions = [(x, version_of(x)) for x in tensors_of(operands, keywords)]
            return _gates.result_of(partial(_gated_result, call, versions), operands[0], operands[2]), None
        with self.trace.paused():
            return call.result.clone(), None

    def _random_result(self, q: Tensor, k: Tensor, v: Tensor, keywords: Any) -> Tensor:
        batch, heads, tokens, _ = q.shape
        return torch.randn(batch, tokens, heads, v.shape[-1], generator=self._random, device="cpu").to(v)


def _gated_result(call: Call, versions: list[tuple[Tensor, int]], gate: Tensor) -> Tensor:
    """The kernel reads its operands and the gate later than the layer's own code would."""
    assert call.gates is not None
    assert call.result is not None
    if version_of(gate) != 0 or any(version_of(x) != version for x, version in versions):
        raise RuntimeError("the layer writes to its gate, or to an operand of a call that is waiting for it")
    call.gates.append(gate)
    return call.result * gate.sigmoid()


def _strided_copies(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Not contiguous, as in a real step, so that `contiguous()` shows as a read."""
    return tuple(torch.cat([x, x], -1)[..., : x.shape[-1]] for x in tensors)


def copy_of(module: Any, copies: dict[Any, Any]) -> Any:
    """The tree of modules. Its leaves report to the running probe as events, and its attention modules as calls."""
    module = module._modules.get("_orig_mod", module)  # torch.compile's wrapper
    if module not in copies:
        copy = copies[module] = twin(module, training=False)
        copy._modules.update({name: copy_of(x, copies) for name, x in module._modules.items() if x is not None})
        small = {name: x for name, x in module._buffers.items() if x is not None and x.numel() < _LARGEST_COPIED_BUFFER}
        copy._buffers.update({name: x.clone() for name, x in small.items()})
        kind: type = type(module)
        if keywords_of(kind) is not None and len(copies) > 1:
            copy.forward = lambda *args, **keywords: running.now.call(module, copy, *args, **keywords)
        elif not module._modules:
            forward = copy.forward
            copy.forward = lambda *args, **keywords: running.now.call_leaf(module, forward, *args, **keywords)
        copy._compiled_call_impl = copy.forward  # a call then skips the global hooks too
    return copies[module]


def probe(
    decoder: Any, cache_keyword: str, read: Callable[..., Any]
) -> tuple[Probe, Probe, Callable[[], Probe] | None]:
    """A prompt, a padded step of one token and, unless some layers have states of their own, that step made static."""
    copy, cache = copy_of(decoder, {}), DynamicCache(config=decoder.config)
    _cache.take_over(cache, decoder.config).capacity = CAPACITY
    vocabulary = getattr(decoder.get_input_embeddings(), "num_embeddings", 2**15)
    tokens = torch.arange(3, 3 + BATCH * (PROMPT + 1), device=decoder.device).view(BATCH, -1) % vocabulary
    real = (torch.arange(CAPACITY, device=decoder.device) >= torch.arange(BATCH, device=decoder.device)[:, None]).long()

    def run(length: int, count: int, mask: Tensor | None, is_static: bool) -> Probe:
        each = Probe(cache, length, count, is_static, None if is_static else read)
        inputs = {"input_ids": tokens[:, length : length + count].clone(), "attention_mask": mask, "use_cache": True}
        each.run(copy.forward, inputs | {cache_keyword: cache})
        return each

    prompt, step = run(0, PROMPT, None, False), run(PROMPT, 1, real[:, : PROMPT + 1], False)
    return prompt, step, None if _cache.has_other_states(cache) else partial(run, PROMPT, 1, real, True)
