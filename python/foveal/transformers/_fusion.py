"""A fused decoder's options, and its plan, which is read again whenever the decoder changes."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from foveal.transformers import _graph, _reading, _stock
from foveal.transformers._plan import Plan, UnfusableError
from foveal.transformers._route import BACKEND
from foveal.transformers._snapshot import Snapshot


class State(NamedTuple):
    plan: Plan
    parameters: list[str]  # of the decoder's forward pass
    replays: bool
    whole: Snapshot
    # A plan depends on less than a graph does, and so outlasts most changes to the rest of the decoder.
    attention: Snapshot
    outline: list[Any]


class Fusion:
    def __init__(
        self, decoder: Any, cache_dtype: torch.dtype | None, cuda_graph: bool | None, backends: list[list[Any]]
    ) -> None:
        """`backends` has each config of the decoder, and the attn_implementation that `unfuse` gives back to it."""
        self.decoder, self.cache_dtype, self.cuda_graph, self.backends = decoder, cache_dtype, cuda_graph, backends
        self.state: State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.decoder, self.cache_dtype, self.cuda_graph, self.backends)  # a copy makes its own state

    def route(self) -> str | None:
        """Makes the model call the fused backend, even if it has been switched since `fuse`. Or says why it may not."""
        for entry in self.backends:
            if (name := entry[0]._attn_implementation_internal) != BACKEND:
                if name in ALL_ATTENTION_FUNCTIONS and not _stock.is_stock(ALL_ATTENTION_FUNCTIONS[name]):
                    return f"its attn_implementation is {name!r}, which is not transformers' own"
                entry[0]._attn_implementation_internal, entry[1] = BACKEND, name
        return None

    def unroute(self) -> None:
        for config, name in self.backends:
            if config._attn_implementation_internal == BACKEND:
                config._attn_implementation_internal = name

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def refusal(self) -> str | None:
        """torch.compile calls this whenever it traces the decoder, which it does again after a change.

        It is a method because torch 2.11 passes no other object to a function whose result is constant.
        """
        return state if isinstance(state := self.current(), str) else None

    def current(self) -> State | str:
        """Or why the decoder cannot run as it now is."""
        try:
            known, state = self.state, self._refresh()
        except UnfusableError as error:
            return f"{error}; undo that, or unfuse the model"
        for layer in () if state is known else state.plan.layers:
            own = vars(layer.module)
            if not any(_stock.is_fused(own.get(name), layer.module) for name in ("forward", "_old_forward")):
                self.state = None
                return "it has an attention module that is not fused; call fuse again"
        return state

    def _refresh(self) -> State:
        """Raises UnfusableError."""
        decoder, state = self.decoder, self.state
        if state is not None and state.whole.holds():
            return state
        self.state = None  # it keeps replaced weights alive
        # The bounds of an FP8 cache also depend on the norms outside the attention modules.
        if state and not self.cache_dtype and state.attention.holds() and state.outline == _outline_of(decoder):
            return self.adopt(state.plan)
        return self.adopt(self.read())

    def read(self) -> Plan:
        decoder, known = self.decoder, [config for config, _ in self.backends]
        self.backends += [[x, x._attn_implementation] for x in _configs_of(decoder) if not any(x is y for y in known)]
        self.unroute()  # the function behind a name may have been replaced
        if reason := self.route() or _stock.unsupported_devices(decoder):
            raise UnfusableError(reason)
        plan = _reading.read(decoder, finds_bounds=self.cache_dtype is not None)
        if self.cache_dtype is not None and isinstance(plan.bounds, str):
            raise UnfusableError(plan.bounds)
        for layer in plan.layers:
            if _stock.has_own_forward(layer.module):
                raise UnfusableError(f"its {type(layer.module).__name__} has a forward pass that has been replaced")
        return plan

    def adopt(self, plan: Plan) -> State:
        """Takes the plan as that of the decoder as it now is."""
        decoder, configs = self.decoder, [config for config, _ in self.backends]
        whole, outline = Snapshot([decoder], configs), _outline_of(decoder)
        wants_graphs = _graph.has_graphs(plan.device) if self.cuda_graph is None else self.cuda_graph
        reason = wants_graphs and (plan.host_reason or _graph.unsupported_reason(whole))
        if reason and self.cuda_graph:
            _graph.warn(reason)
        parameters = list(inspect.signature(type(decoder).forward).parameters)[1:]
        attention = Snapshot([layer.module for layer in plan.layers], [])
        self.state = State(plan, parameters, wants_graphs and not reason, whole, attention, outline)
        return self.state


def _configs_of(decoder: Any) -> list[Any]:
    """The decoder's config and its layers' copies of it, but not that of a vision or audio model inside it."""
    configs = (vars(module).get("config") for module in decoder.modules())
    return list(
        {id(x): x for x in configs if isinstance(x, PreTrainedConfig) and type(x) is type(decoder.config)}.values()
    )


def _outline_of(decoder: Any) -> list[Any]:
    """The configs, which modules there are, and what a user has attached to them.

    A config's dict leaves out the implementation of experts, which `generate` switches at each call.
    """
    return [config.to_dict() for config in _configs_of(decoder)] + [
        (x, type(x).forward, _stock.has_own_forward(x), _stock.has_pre_hooks(x), _stock.has_hooks(x))
        for _, x in decoder.named_modules(remove_duplicate=False)
    ]
