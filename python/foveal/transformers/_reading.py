"""Reads a plan from what a decoder does in a probe, and checks each part of the plan against the layer itself.

A layer is fused if its keys and values go from the cache to the attention function and nowhere else, and that function
computes what Foveal does. Its norms and RoPE are deferred to the kernel if they are the last steps of q, k and v, are
recognised by their results, and have nothing attached. So is a sigmoid gate, if it is the first step of the result.
Every other step stays in the layer's own code.
"""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from foveal._runtime._backend import use_backend
from foveal.transformers import _gates, _interface, _latent, _norms, _rotations, _scales, _stock
from foveal.transformers._causal_mask import CausalMask
from foveal.transformers._norms import Norm
from foveal.transformers._plan import Deferral, LayerPlan, Plan, Slot, UnfusableError
from foveal.transformers._probe import BATCH, Call, Probe, probe
from foveal.transformers._rotations import Rotation
from foveal.transformers._step import skip_norm, skip_rotation
from foveal.transformers._trace import Event, Trace, is_same_view, memory_of, tensors_of
from foveal.transformers._twins import Originals, forward_with, functions_of, twin

# transformers 5.17 calls it `past_key_values`, and 5.27 `cache`.
CACHE_KEYWORD = dataclasses.fields(BaseModelOutputWithPast)[1].name


@dataclass(frozen=True)
class _Skips:
    """The steps that a layer can leave out, and their stand-ins by name."""

    norms: tuple[Norm, ...] | None
    rotation: Rotation | None
    children: dict[str, Any] = dataclasses.field(compare=False)
    functions: dict[str, Any] = dataclasses.field(compare=False)
    is_gated: bool = False


class _Reading(NamedTuple):
    slot: Slot | None = None  # None if the layer attends to an earlier layer's keys
    skips: _Skips | None = None
    expansion: torch.nn.Linear | None = None
    bounds: _scales.Bounds | str = f"{_scales.UNBOUNDED} its cache holds latents"
    rotary: Any = None  # the module that makes the angles
    position_axes: int | None = None


def read(decoder: Any, finds_bounds: bool) -> Plan:
    """Raises UnfusableError."""
    exposed = _exposed_modules(decoder)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(decoder.device.type, enabled=False):
        try:
            prompt, step, static = probe(decoder, CACHE_KEYWORD, partial(_read_call, exposed, finds_bounds))
        except (UnfusableError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model can raise anything at a cache or an input that it does not take
            raise UnfusableError(f"it does not run on tokens with a fused cache ({_summary(error)})") from error
        if not prompt.calls:
            raise UnfusableError("it has no layer that calls an attention backend")
        layers, slots = _layers_of(prompt, step)
        reason = "some of its layers keep states of their own" if static is None else _host_reason(step, static)

    if any(slots[layer.slot].is_latent and layer.expansion is None for layer in layers):
        reason = "its latents are expanded by a module that is wrapped, quantised or hooked"
    bounds = [reading.bounds for reading in prompt.readings if reading.slot]
    axes = min((reading.position_axes for reading in prompt.readings if reading.position_axes), default=3)
    values = prompt.calls[0].attended[0][0][2]
    unbounded = next((x for x in bounds if isinstance(x, str)), None)
    return Plan(layers, slots, unbounded or bounds, values.dtype, values.device, axes, reason)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).partition("\n")[0][:200]


def _exposed_modules(module: Any, is_hooked: bool = False, sees_keywords: bool = False) -> dict[Any, bool]:
    """The modules whose inputs a user's code can change, and whether that code gets the keywords too.

    The decoder's own hooks do not count, since they run before any RoPE.
    """
    sees_keywords = sees_keywords or not _stock.is_stock(type(module).forward)
    found = {module: sees_keywords} if is_hooked or sees_keywords else {}
    for child in module.children():
        if child._modules:
            sees_all = bool(sees_keywords or child._forward_pre_hooks_with_kwargs or _stock.has_own_forward(child))
            found |= _exposed_modules(child, is_hooked or _stock.has_pre_hooks(child), sees_all)
    return found


def _layers_of(prompt: Probe, step: Probe) -> tuple[list[LayerPlan], list[Slot]]:
    outlines = [[(call.module, x.slot) for call, x in zip(p.calls, p.readings, strict=True)] for p in (prompt, step)]
    if outlines[0] != outlines[1] or _slot_numbers(prompt) != _slot_numbers(step):
        raise UnfusableError("its layers do not attend alike in a prompt and in a step of one token")
    layers, slots = [], [reading.slot for reading in prompt.readings if reading.slot]
    for call, number, first, second in zip(
        prompt.calls, _slot_numbers(prompt), prompt.readings, step.readings, strict=True
    ):
        if first.slot is None:
            slots[number] = slots[number]._replace(is_shared=True)
        deferral, skips = None, first.skips
        if skips is not None and skips == second.skips:
            forward = forward_with(call.module, skips.children, skips.functions)
            originals = Originals(call.module, [norm.module for norm in skips.norms or ()], first.rotary)
            deferral = Deferral(forward, skips.norms, skips.rotation, skips.is_gated, originals)
        expansion = first.expansion if first.expansion is second.expansion else None
        layers.append(LayerPlan(call.module, number, first.slot is not None, deferral, expansion))
    return layers, slots


def _slot_numbers(run: Probe) -> list[int]:
    """Of each call, which earlier write gave its keys. A step returns only new tokens, so nothing else may use them."""
    writers = [(call, reading.slot) for call, reading in zip(run.calls, run.readings, strict=True) if reading.slot]
    numbers = []
    for call in run.calls:
        _, key, value, _ = call.attended[0][0]
        for number, (writer, slot) in enumerate(writers):
            if (writer.cached[0] is key and writer.cached[1] is value) or (slot.is_latent and writer is call):
                numbers.append(number)
                break
        else:
            raise _unfusable(call, "changes its keys or values between the cache and attention")
    for number, (writer, slot) in enumerate(writers):
        for x in () if slot.is_latent else writer.cached:
            if run.trace.is_touched(x) or not run.trace.maker_of(x) or run.trace.reads_of(x) != numbers.count(number):
                raise _unfusable(writer, "uses its cached keys or values outside its attention call")
    return numbers


def _unfusable(call: Call, what: str) -> UnfusableError:
    return UnfusableError(f"its {type(call.module).__name__} {what}")


def _read_call(exposed: dict[Any, bool], finds_bounds: bool, run: Probe, call: Call) -> _Reading:
    if len(call.attended) != 1 or len(call.writes) > 1:
        raise _unfusable(call, f"makes {len(call.attended)} attention calls for {len(call.writes)} cache writes")
    (q, key, value, mask, *rest), keywords = call.attended[0]
    if not call.writes and not any(each.cached and each.cached[0] is key for each in run.calls):
        raise _unfusable(call, "does not keep its keys and values in a plain layer of the cache")
    if mask is None or (type(mask) is Tensor and mask.dtype == torch.bool and mask.triu(run.length + 1).any()):
        raise _unfusable(call, "is not causal")
    is_intact = isinstance(mask, CausalMask) and mask.band is not None
    if not (is_intact or (type(mask) is Tensor and any(mask is each for each in run.masks))):
        raise _unfusable(call, "gets a mask that the model has built or edited itself")
    if rest or (call.writes and (q.shape[0], q.shape[2]) != (BATCH, run.tokens)):
        raise _unfusable(call, "does not attend with one query for each token")
    if run.length == 0:
        _check_function(call, q, key, value, keywords)
    if not call.writes:
        return _Reading()

    index, k, v = call.writes[0]
    if key is not call.cached[0] and _latent.is_latent(k, v, key):
        slot = Slot(index, 1, k.shape[-1] + v.shape[-1], k.shape[-1], is_latent=True)
        return _Reading(slot, expansion=_expansion(run, call))
    if k.ndim != 4 or k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[2]) != (BATCH, run.tokens):
        raise _unfusable(call, "does not cache one key and one value for each token")
    reading = _Reading(Slot(index, k.shape[1], k.shape[3], v.shape[3]))

    rotation, angles, rotations, plain = _last_rotation(run.trace, q, k)
    if finds_bounds and exposed.get(call.module):
        reading = reading._replace(bounds=f"{_scales.UNBOUNDED} a hook or a patch may change what its attention gets")
    elif finds_bounds:
        reading = reading._replace(bounds=_scales.bounds_of(run.trace, call.module, plain[1], v, angles))
    if not _stock.is_stock(type(call.module).forward) or (rotation and call.module in exposed):
        return reading
    positions = (
        [x.ndim for x in tensors_of(angles.args, angles.keywords) if not x.is_floating_point()] if angles else []
    )
    skips = _deferred(run, call, rotation, rotations, plain)
    skips = _with_gate(run, call, skips or _Skips(None, None, {}, {})) or skips
    return reading._replace(skips=skips, rotary=angles and angles.callee, position_axes=max(positions, default=None))


def _check_function(call: Call, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> None:
    """The model's eager attention must give Foveal's results, for large random scores and with the same keywords."""
    eager = functions_of(call.module).get("eager_attention_forward")
    eager = eager or inspect.getmodule(_stock_base(call.module)).__dict__.get("eager_attention_forward")
    if eager is None:
        raise _unfusable(call, "has no eager_attention_forward to be checked against")
    if not _is_all_stock(eager):
        raise _unfusable(call, "has an eager attention function that is not transformers' own")
    if keywords.get("position_bias") is not None:
        raise _unfusable(call, "adds a position bias to its scores")
    if keywords.get("sinks") is not None:
        raise _unfusable(call, "has a sink for each token")

    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=random, device="cpu")

    weights = {x: 8 * draw(*x.shape) for x in call.copy.parameters(recurse=False) if x.ndim == 1}
    module = twin(call.copy, **{name: weights.get(x, x) for name, x in call.copy.named_parameters(recurse=False)})
    keywords = {name: weights.get(x, x).cpu() if isinstance(x, Tensor) else x for name, x in keywords.items()}
    q, k, v = (draw(1, x.shape[1], 6, x.shape[3]) for x in (q, k, v))
    q *= torch.logspace(0, 1.5, 6, device="cpu")[:, None] / (keywords.get("scaling") or 1) / q.shape[3] ** 0.5
    mask = draw(1, 1, 6, 6)
    try:
        with use_backend("reference"):
            ours, _ = _interface._attend(module, q, k, v, mask, **keywords)
    except ValueError as error:
        raise _unfusable(call, f"makes a call that Foveal refuses ({str(error).partition(';')[0]})") from error
    expected, _ = eager(module, q, k, v, mask, **keywords)
    if ours.shape != expected.shape or not torch.allclose(ours, expected, rtol=1e-3, atol=1e-3):
        raise _unfusable(call, "has an eager attention function that computes something other than Foveal")


def _stock_base(module: Any) -> type:
    """A user's subclass or patch may wrap the forward pass of a class that transformers has."""
    return next(x for x in type(module).__mro__ if x.__module__.startswith(("transformers.", "torch.")))


def _is_all_stock(function: Any) -> bool:
    """Whether the function, and the functions that it names, are unpatched."""
    plain = inspect.unwrap(function.forward if isinstance(function, torch.nn.Module) else function)
    named = map(plain.__globals__.get, plain.__code__.co_names) if inspect.isfunction(plain) else ()
    return _stock.is_stock(function) and all(_stock.is_stock(x) for x in named if inspect.isfunction(x))


def _expansion(run: Probe, call: Call) -> torch.nn.Linear | None:
    """None unless the cached tokens reach the result only through the keys and values. NaNs show any other way."""
    q, key, value, _ = call.attended[0][0]
    linear = _latent.expansion_of(run.trace, call.cached[0], call.cached[1], key, value)
    poisoned = tuple(torch.full_like(x, torch.nan) for x in call.cached)
    again = run.repeat(call, forward_with(call.copy, {}, {}), poisoned)
    is_alike = _are_equal([again.attended[0][0][0], again.output], [q, call.output])
    return linear if is_alike and _stock.is_stock(type(call.module).forward) else None


class _Operand(NamedTuple):
    event: Event
    value: Tensor  # the event's input, as [B, heads, S, dim]
    token_axis: int  # in the event's own layout


def _step_before(trace: Trace, x: Tensor) -> _Operand | None:
    """The event that made q or k from an operand of the same shape, if its output has no other use."""
    event = trace.maker_of(x)
    if event is None or trace.reads_of(x) != 1:
        return None
    for given, out in zip(event.args, event.outputs, strict=False):
        if memory_of(out) == memory_of(x) and isinstance(given, Tensor) and given.shape == out.shape and out.ndim == 4:
            if is_same_view(out, x):
                return _Operand(event, given, 2)
            if is_same_view(out.transpose(1, 2), x):
                return _Operand(event, given.transpose(1, 2), 1)
    return None


def _last_rotation(
    trace: Trace, q: Tensor, k: Tensor
) -> tuple[Rotation | None, Event | None, set[Event], list[Tensor]]:
    """The RoPE that q and k end with, the event that made its angles, its own events, and q and k before it."""
    steps = [step for x in (q, k) if (step := _step_before(trace, x))]
    if len(steps) == 2 and steps[0].event.callee is steps[1].event.callee and _is_all_stock(steps[0].event.callee):
        found: set[tuple[Rotation | None, Event | None]] = set()
        for event, _, token_axis in steps:
            rest = tensors_of(event.args[len(event.outputs) :])
            angles = trace.maker_of(rest[0]) if rest else None
            if angles and isinstance(angles.callee, torch.nn.Module) and _stock.is_untouched(angles.callee):
                found.add((_recognise_either_way(event, angles, token_axis), angles))
            else:
                found.add((None, None))
        rotation, angles = found.pop()
        if rotation and not found:
            return rotation, angles, {step.event for step in steps}, [step.value for step in steps]
    return None, None, set(), [q, k]


def _recognise_either_way(event: Event, angles: Event, token_axis: int) -> Rotation | None:
    """With one token and one head, the layout does not tell which axis counts the tokens."""
    is_ambiguous = event.outputs[0].shape[1] == event.outputs[0].shape[2] == 1
    rotation = _rotations.recognise(event, angles, token_axis)
    return rotation or (_rotations.recognise(event, angles, 3 - token_axis) if is_ambiguous else None)


def _deferred(
    run: Probe, call: Call, rotation: Rotation | None, skipped: set[Event], plain: list[Tensor]
) -> _Skips | None:
    """Walks back from RoPE to the norms, and then runs the layer without these steps."""
    functions = {
        name: partial(skip_rotation, len(event.outputs))
        for event in skipped
        for name, function in functions_of(call.module).items()
        if function is event.callee
    }
    operands = [*plain, call.writes[0][2]]
    found = [_last_norm(run.trace, x) for x in operands]

    def skipping(count: int) -> _Skips | None:
        """The norms of the first operands. The kernel has one epsilon for them, and one kind."""
        steps = [step for step in found[:count] if step]
        norms = tuple(step.norm for step in steps)
        if len(steps) < count or len({(norm.epsilon, norm.heads is None) for norm in norms}) > 1:
            return None
        children = {name: skip_norm for name, x in call.module._modules.items() if any(x is n.module for n in norms)}
        events = skipped | {step.event for step in steps}
        callees = [event.callee for event in events]
        if not events or any(event.callee in callees and event not in events for event in call.events):
            return None
        try:
            again = run.repeat(call, forward_with(call.copy, children, functions), call.cached)
        except (RuntimeError, TypeError):  # such as a view that needs the strides of a skipped step's output
            return None
        seen = [again.attended[0][0][0], *again.writes[0][1:], again.output]
        is_alike = _are_equal(seen, [*(step.value for step in steps), *operands[count:], call.output])
        return _Skips(norms or None, rotation, children, functions) if is_alike else None

    return skipping(3) or skipping(2) or skipping(0)


def _with_gate(run: Probe, call: Call, skips: _Skips) -> _Skips | None:
    """None unless the result and the layer's only sigmoid each have one use, which is their product."""
    forward = inspect.unwrap(type(call.module).forward)
    if "sigmoid" not in forward.__code__.co_names or forward.__globals__.get("torch") is not torch:
        return None
    functions = skips.functions | _gates.STAND_INS
    try:
        again = run.repeat(call, forward_with(call.copy, skips.children, functions), call.cached, is_gated=True)
    except (AttributeError, RuntimeError, TypeError):
        return None
    is_alike = len(again.gates or ()) == 1 and _are_equal(again.output, call.output)
    return dataclasses.replace(skips, functions=functions, is_gated=True) if is_alike else None


class _Normed(NamedTuple):
    event: Event
    value: Tensor  # the event's input, as [B, heads, S, dim]
    norm: Norm


def _last_norm(trace: Trace, x: Tensor) -> _Normed | None:
    """The RMS norm that made q, k or v: of each head, or of a token's heads as one row."""
    heads = None
    if (step := _step_before(trace, x)) is None:
        step, heads = _step_before_heads(trace, x), x.shape[1]
    if step is None or len(step.event.args) != 1:
        return None
    norm = _norms.recognise(step.event.callee, step.event.args[0])
    return None if norm is None else _Normed(step.event, step.value, dataclasses.replace(norm, heads=heads))


def _step_before_heads(trace: Trace, x: Tensor) -> _Operand | None:
    """As `_step_before`, for an event on [B, S, heads * dim]."""
    event, (batch, heads, tokens, dim) = trace.maker_of(x), x.shape
    if event is None or trace.reads_of(x) != 1 or len(event.outputs) != 1 or not event.args:
        return None
    pair = event.args[0], event.outputs[0]
    if not all(isinstance(each, Tensor) and each.shape == (batch, tokens, heads * dim) for each in pair):
        return None
    given, out = (each.unflatten(2, (heads, dim)).transpose(1, 2) for each in pair)
    return _Operand(event, given, 1) if is_same_view(out, x) else None


def _are_equal(first: Any, second: Any) -> bool:
    ours, theirs = tensors_of(first), tensors_of(second)
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _host_reason(step: Probe, static: Callable[[], Probe]) -> str | None:
    """Why a static step does not give each layer the operands that a plain step does, if it does not."""
    reason = "its decoder needs the cache's length on the host"
    try:
        calls = static().calls
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{reason} ({_summary(error)})"
    ours, theirs = (tensors_of([(x.attended[0][0][:3], x.output) for x in each]) for each in (calls, step.calls))
    # Sums in a mixture of experts may round differently from run to run.
    pairs = zip(ours, theirs, strict=False)
    is_alike = all(a.shape == b.shape and (a - b).float().norm() <= 0.02 * b.float().norm() for a, b in pairs)
    return None if is_alike and len(ours) == len(theirs) else reason
