"""The backend of torch.compile. It lowers Dynamo's graph to the ATen ops of torch.export, so one pass serves both."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch._inductor
from torch import fx
from torch._guards import TracingContext
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from foveal.compile._pass import Finding, replace_attention

_reports: ContextVar[tuple[list[Finding], ...]] = ContextVar("reports", default=())


@contextmanager
def report() -> Iterator[list[Finding]]:
    """Gives a list that collects the findings in every graph that this thread compiles inside the block."""
    findings: list[Finding] = []
    token = _reports.set((*_reports.get(), findings))
    try:
        yield findings
    finally:
        _reports.reset(token)


def backend(
    module: fx.GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    lowered = _lower(module, inputs)
    findings = replace_attention(lowered, {})
    if any(finding.replaced for finding in findings):
        _transplant(lowered, module)
    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    compiled = torch._inductor.compile(module, inputs, settings)
    for collected in _reports.get():  # only now, as Inductor may ask Dynamo to start again
        collected += findings
    return compiled


class _Inliner(fx.Interpreter):
    """Runs Dynamo's graph for a second trace, with the regions that would not survive one as plain code."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # which matters only to training
            return _Inliner(args[0]).run(*args[1:])
        # torch 2.11 would record these two without running them, and so give the region's tensors wrong dtypes.
        if target is _enter_autocast:
            return torch.autocast(*args).__enter__()
        if target is _exit_autocast:
            return args[0].__exit__(None, None, None)
        return super().call_function(target, args, kwargs)


def _lower(module: fx.GraphModule, inputs: list[Any]) -> fx.GraphModule:
    fake_mode = TracingContext.get().fake_mode
    assert fake_mode is not None
    fakes = [fake_mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    # Tracing runs the graph's own changes of the gradient mode, which must not outlast it.
    with torch.set_grad_enabled(torch.is_grad_enabled()), preserve_node_meta(), fake_mode:
        lowered: fx.GraphModule = make_fx(lambda *x: _Inliner(module).run(*x), pre_dispatch=True)(*fakes)
    return lowered


def _transplant(donor: fx.GraphModule, module: fx.GraphModule) -> None:
    """Replaces all but the inputs, whose notes tell Inductor which are weights that a CUDA graph need not copy."""
    graph = module.graph
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    for node in donor.graph.find_nodes(op="get_attr"):
        setattr(module, node.target, getattr(donor, node.target))
    inputs = dict(zip(donor.graph.find_nodes(op="placeholder"), graph.nodes, strict=True))
    graph.output(graph.graph_copy(donor.graph, inputs))
    module.recompile()
