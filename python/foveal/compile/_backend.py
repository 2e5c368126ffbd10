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
from torch.utils._pytree import tree_leaves

from foveal._runtime._ops import _WithoutGradient
from foveal.compile._pass import Finding, replace_attention

_reports: ContextVar[tuple[list[Finding], ...]] = ContextVar("reports", default=())

_OWN_BACKWARD = "a custom autograd.Function in its graph would lose its backward; run the model under torch.no_grad()"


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
    lowered, loses_a_backward = _lower(module, inputs)
    findings = replace_attention(lowered, {})
    if loses_a_backward:
        findings = [Finding(each.where, False, _OWN_BACKWARD) if each.replaced else each for each in findings]
    if any(finding.replaced for finding in findings):
        _replace_graph(lowered, module)
    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    compiled = torch._inductor.compile(module, inputs, settings)
    for collected in _reports.get():  # only now, as Inductor may ask Dynamo to start again
        collected += findings
    return compiled


class _Inliner(fx.Interpreter):
    """Runs Dynamo's graph under a second trace. It inlines the regions that such a trace would get wrong."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # which matters only to training
            return _Inliner(args[0]).run(*args[1:])
        # torch 2.11 would record these two without running them, and so give the region's tensors wrong dtypes.
        if target is _enter_autocast:
            return torch.autocast(*args).__enter__()
        if target is _exit_autocast:
            return args[0].__exit__(None, None, None)
        return super().call_function(target, args, kwargs)


def _lower(module: fx.GraphModule, inputs: list[Any]) -> tuple[fx.GraphModule, bool]:
    """Also says whether the graph has a custom autograd.Function, whose backward the trace drops."""
    fake_mode = TracingContext.get().fake_mode
    assert fake_mode is not None
    fakes = [fake_mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    loses_a_backward = False

    def run(*operands: Any) -> Any:
        nonlocal loses_a_backward
        earlier = _autograd_nodes(operands)
        results = _Inliner(module).run(*operands)
        nodes = _autograd_nodes((operands, results)) - earlier  # the graph may write to its operands
        loses_a_backward = any(map(_is_custom_function, nodes))
        return results

    # Tracing runs the graph's own changes of the gradient mode, which must not outlast it.
    with torch.set_grad_enabled(torch.is_grad_enabled()), preserve_node_meta(), fake_mode:
        lowered: fx.GraphModule = make_fx(run, pre_dispatch=True)(*fakes)
    return lowered, loses_a_backward


def _autograd_nodes(tensors: Any) -> set[Any]:
    """The nodes of autograd's graph that lead to these tensors."""
    nodes, waiting = set(), [x.grad_fn for x in tree_leaves(tensors) if isinstance(x, torch.Tensor)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [before for before, _ in node.next_functions]
    return nodes


def _is_custom_function(node: Any) -> bool:
    """The function behind a registered op does not count, since the trace keeps that op."""
    function = getattr(node, "_forward_cls", None)
    return function not in (None, _WithoutGradient) and not function.__name__.startswith("GeneratedBackwardFor_")


def _replace_graph(lowered: fx.GraphModule, module: fx.GraphModule) -> None:
    """Keeps only the module's placeholders, whose metadata tells Inductor which inputs a CUDA graph need not copy."""
    graph = module.graph
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    for node in lowered.graph.find_nodes(op="get_attr"):
        setattr(module, node.target, getattr(lowered, node.target))
    inputs = dict(zip(lowered.graph.find_nodes(op="placeholder"), graph.nodes, strict=True))
    graph.output(graph.graph_copy(lowered.graph, inputs))
    module.recompile()
