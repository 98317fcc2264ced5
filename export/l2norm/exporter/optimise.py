"""PyTorch's ONNX optimiser, kept away from our nodes and from small epsilons."""

import onnx_ir as ir
from torch.onnx import ONNXProgram

from l2norm import spec
from l2norm.exporter.epsilons import true_scalar
from l2norm.graph import add_functions

# The optimiser takes x + c for x when |c| <= 1e-8.
_TAKEN_FOR_ZERO = 1.1e-8
_HIDDEN_DOMAIN = "ai.l2norm.hidden"


def optimise(model: ir.Model) -> None:
    for identifier in [key for key in model.functions if key[0] == spec.DOMAIN]:
        del model.functions[identifier]  # It would be inlined.
    hidden = [node for node in model.graph.all_nodes() if _adds_small_epsilon(node)]
    for node in hidden:
        node.domain = _HIDDEN_DOMAIN
    model.opset_imports[_HIDDEN_DOMAIN] = 1

    ONNXProgram(model, None).optimize()

    for node in hidden:
        node.domain = ""
    model.opset_imports.pop(_HIDDEN_DOMAIN, None)
    add_functions(model)


def _adds_small_epsilon(node: ir.Node) -> bool:
    return (
        not node.domain
        and node.op_type in {"Add", "Sub"}
        and any(0 < abs(true_scalar(value) or 0) <= _TAKEN_FOR_ZERO for value in node.inputs)
    )
