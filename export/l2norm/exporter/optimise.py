"""PyTorch's ONNX optimiser, kept away from our nodes and from small epsilons."""

import onnx_ir as ir
from torch.onnx import ONNXProgram

from l2norm.exporter.epsilons import true_scalar
from l2norm.graph.functions import add_functions, our_functions

# Operator -> the constant that makes it do nothing, and the optimiser's tolerance around that.
_TAKEN_FOR_NEUTRAL = {
    "Add": (0, 1.1e-8),
    "Sub": (0, 1.1e-8),
    "Mul": (1, 1.1e-5),
    "Div": (1, 1.1e-5),
}
_HIDDEN_DOMAIN = "ai.l2norm.hidden"


def optimise(model: ir.Model) -> None:
    for function in our_functions(model):
        del model.functions[function.identifier()]  # It would be inlined.
    hidden = [node for node in model.graph.all_nodes() if _is_nearly_neutral(node)]
    for node in hidden:
        node.domain = _HIDDEN_DOMAIN
    model.opset_imports[_HIDDEN_DOMAIN] = 1

    ONNXProgram(model, None).optimize()

    for node in hidden:
        node.domain = ""
    model.opset_imports.pop(_HIDDEN_DOMAIN, None)
    add_functions(model)


def _is_nearly_neutral(node: ir.Node) -> bool:
    """Such as x + 1e-9, or x * (1 - 1e-5) before an acos."""
    if node.domain or node.op_type not in _TAKEN_FOR_NEUTRAL:
        return False
    neutral, margin = _TAKEN_FOR_NEUTRAL[node.op_type]
    scalars = map(true_scalar, node.inputs)
    return any(scalar is not None and 0 < abs(scalar - neutral) <= margin for scalar in scalars)
