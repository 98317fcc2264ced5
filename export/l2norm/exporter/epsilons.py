"""Keep the epsilons that stay outside our nodes: at refused sites, and in shared norms."""

import numpy as np
import onnx_ir as ir

from l2norm.graph import Report

_CASTS = {"Cast", "CastLike", "Identity"}
_GUARDS = {"Add", "Clip", "Max"}
_CARRIERS = _CASTS | _GUARDS | {"Expand", "Pow", "Reciprocal", "Reshape", "Sqrt", "Unsqueeze"}


def true_scalar(value: ir.Value | None) -> float | None:
    """A floating-point constant of one element, as it was before any cast."""
    while value and (producer := value.producer()) and producer.op_type in _CASTS:
        value = producer.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(tensor.numpy().item())


def widen_vanishing_guards(model: ir.Model, report: Report) -> None:
    """Where float16 would round a divisor's guard to zero, compute that divisor in float32."""
    twins: dict[ir.Value, ir.Value] = {}
    inverted: set[ir.Value] = set()
    for node in list(model.graph.all_nodes()):
        if node.domain or not (_loses_guard(node) or any(value in twins for value in node.inputs)):
            continue
        is_inverse = not inverted.isdisjoint(node.inputs)
        is_division = node.op_type == "Div" and node.inputs[1] in twins
        output = node.outputs[0]
        if node.op_type in _CARRIERS or (is_division and true_scalar(node.inputs[0]) is not None):
            twins[output] = _float32_twin(node, twins)
            if is_inverse or node.op_type in {"Div", "Pow", "Reciprocal"}:
                inverted.add(output)
        elif is_division or (node.op_type == "Mul" and is_inverse):
            result = _cast(_float32_twin(node, twins), output.dtype or ir.DataType.FLOAT16, node)
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], [], [output], [result]
            )
            report.notes.append(f"{node.name} divides in float32: its epsilon is 0 in float16")
    if twins:
        ir.passes.common.RemoveUnusedNodesPass()(model)
        ir.passes.common.NameFixPass()(model)


def _loses_guard(node: ir.Node) -> bool:
    if node.op_type not in _GUARDS:
        return False
    operands = [value for value in node.inputs if value]
    if not any(value.dtype == ir.DataType.FLOAT16 for value in (*operands, *node.outputs)):
        return False
    smallest = float(np.finfo(np.float16).smallest_subnormal)
    return any(0 < (true_scalar(value) or 0) < smallest for value in operands)


def _float32_twin(node: ir.Node, twins: dict[ir.Value, ir.Value]) -> ir.Value:
    """The node's result, computed in float32 just before it."""

    def widen(value: ir.Value | None) -> ir.Value | None:
        if value is None or value in twins:
            return twins.get(value) if value else None
        if (scalar := true_scalar(value)) is not None:
            return _insert(node, "Constant", [], {"value_float": scalar})
        return _cast(value, ir.DataType.FLOAT, node)

    first, *rest = node.inputs
    if node.op_type in _CASTS:
        return _insert(node, "Identity", [widen(first)], {})
    if node.op_type not in {"Expand", "Reshape", "Unsqueeze"}:
        rest = [widen(value) for value in rest]
    return _insert(node, node.op_type, [widen(first), *rest], dict(node.attributes))


def _cast(value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
    return _insert(before, "Cast", [value], {"to": dtype.value})


def _insert(
    before: ir.Node, op_type: str, inputs: list[ir.Value | None], attributes: dict
) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, metadata_props=dict(before.metadata_props))
    before.prepend(node)
    return node.outputs[0]
