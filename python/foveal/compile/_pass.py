"""The pass: it visits each softmax and each of torch's attention ops, and replaces those that match."""

import operator
import re
from dataclasses import dataclass

from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram

from foveal.compile import _fused, _handwritten
from foveal.compile._emit import replace
from foveal.compile._forms import FORMS
from foveal.compile._nodes import LITERAL, Mismatch, is_tensor, kind, value

_ROOT = re.compile(r"^[LG](\[[^]]*\])+\.?")  # Dynamo's name for the model, such as L['self']
_WHOLE_LAYERS = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


@dataclass(frozen=True)
class Finding:
    """What the pass did with one softmax, or with one of torch's attention ops."""

    where: str
    """The path of its module in the model or, outside any, the name of its node."""
    replaced: bool
    detail: str
    """The call that replaced it, or why it was left alone. The wording may change."""

    def __str__(self) -> str:
        return f"{self.where}: {'replaced by' if self.replaced else 'left alone:'} {self.detail}"


def rewrite(program: ExportedProgram) -> list[Finding]:
    """Replaces the attention in an exported program, in place."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program is a {type(program).__name__}; pass the result of torch.export.export")
    lifted = program.graph_signature.inputs_to_lifted_tensor_constants
    return replace_attention(program.graph_module, {name: program.constants[path] for name, path in lifted.items()})


def replace_attention(root: fx.GraphModule, constants: dict[str, Tensor]) -> list[Finding]:
    """`constants` are the inputs, by name, that stand for literal tensors."""
    for node in root.graph.nodes:
        if node.name in constants:
            node.meta[LITERAL] = constants[node.name]
    findings = []
    for module in root.modules():  # branches, and regions of autocast or no_grad, are graphs of their own
        if isinstance(module, fx.GraphModule):
            _remove_unused(module.graph)
            findings += [_visit(node) for node in list(module.graph.nodes) if _is_candidate(node)]
            _remove_unused(module.graph)
            module.recompile()
    for node in root.graph.nodes:
        node.meta.pop(LITERAL, None)
    return findings


def _is_candidate(node: fx.Node) -> bool:
    return kind(node) in _handwritten.SOFTMAXES | _WHOLE_LAYERS or node.target in FORMS


def _visit(node: fx.Node) -> Finding:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    where = _ROOT.sub("", paths[-1]) if paths else ""
    try:
        if kind(node) in _WHOLE_LAYERS:
            raise Mismatch("torch runs the whole layer as one op; call torch.backends.mha.set_fastpath_enabled(False)")
        if not all(isinstance(value(x), FakeTensor) for x in node.all_input_nodes if is_tensor(x)):
            raise Mismatch("it takes a tensor subclass")
        attention = (_fused if node.target in FORMS else _handwritten).match(node)
        return Finding(where or node.name, True, replace(attention))
    except Mismatch as reason:
        return Finding(where or node.name, False, str(reason))


def _remove_unused(graph: fx.Graph) -> None:
    def must_stay(node: fx.Node) -> bool:
        return node.is_impure() or not (isinstance(node.target, OpOverload) or node.target is operator.getitem)

    graph.eliminate_dead_code(must_stay)
