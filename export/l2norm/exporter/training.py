"""What ONNX Runtime training 1.19.2 needs of a graph in order to differentiate it."""

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass

from l2norm.errors import L2NormError
from l2norm.exporter.epsilons import true_scalar
from l2norm.exporter.spelled_out import spell_out

# The oldest that the default exporter writes. From 20 on GELU is one node, whose gradient
# ignores the `approximate` attribute.
_DEFAULT_OPSET = 18
_NEWEST_OPSET = 21
_OLDEST_OPSET = 14  # The first in which BatchNormalization has a training mode.

_TRAINING_MOMENTUM = "l2norm.training_momentum"


def choose_opset(requested: int | None, *, dynamo: bool) -> int:
    if requested and requested > _NEWEST_OPSET:
        raise L2NormError(
            f"trainable=True needs opset_version <= {_NEWEST_OPSET}, the newest that "
            f"ONNX Runtime training loads; got {requested}"
        )
    return max(requested or _DEFAULT_OPSET, _DEFAULT_OPSET if dynamo else _OLDEST_OPSET)


def note_batch_statistics(model: ir.Model) -> None:
    """Remember which BatchNorms train: the default exporter and the optimiser both drop that."""
    for node in model.graph.all_nodes():
        if node.op_type != "BatchNormalization":
            continue
        source = node.meta.get("node")
        if source and source.target == torch.ops.aten._native_batch_norm_legit_functional.default:
            *_, is_training, momentum, _ = source.args
            if is_training:
                node.meta[_TRAINING_MOMENTUM] = 1 - momentum
        elif node.attributes.get_int("training_mode"):
            node.meta[_TRAINING_MOMENTUM] = node.attributes.get_float("momentum", 0.9)


def make_differentiable(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if not node.domain and node.op_type in _MENDS:
            _MENDS[node.op_type](node)
    spell_out(model)
    NameFixPass()(model)


def _save_statistics(node: ir.Node) -> None:
    """The gradient reads the mean and the inverse deviation from the optional outputs."""
    _name_outputs(node, "mean", "inverse_deviation")


def _use_batch_statistics(node: ir.Node) -> None:
    if _TRAINING_MOMENTUM in node.meta:
        node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
        node.attributes["momentum"] = ir.AttrFloat32("momentum", node.meta[_TRAINING_MOMENTUM])
        _name_outputs(node, "running_mean", "running_variance")


def _name_outputs(node: ir.Node, *optional: str) -> None:
    node.resize_outputs(1 + len(optional))
    for output, name in zip(node.outputs[1:], optional, strict=True):
        output.name = output.name or f"{node.outputs[0].name}_{name}"


def _name_the_type(node: ir.Node) -> None:
    """CastLike has no gradient."""
    known = [value.dtype for value in (node.outputs[0], node.inputs[1]) if value and value.dtype]
    if known:
        node.op_type = "Cast"
        node.resize_inputs(1)
        node.attributes["to"] = ir.AttrInt64("to", known[0].value)


def _learn_bounds(node: ir.Node) -> None:
    """Clip passes no gradient to its bounds, so a learned bound would never move."""
    result, *bounds = node.inputs
    if all(
        bound is None or bound.const_value or true_scalar(bound) is not None for bound in bounds
    ):
        return
    for op_type, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound is not None:
            node.prepend(step := ir.node(op_type, [result, bound]))
            result = step.outputs[0]
    node.op_type = "Identity"
    node.resize_inputs(1)
    node.replace_input_with(0, result)


_MENDS = {
    "LayerNormalization": _save_statistics,
    "BatchNormalization": _use_batch_statistics,
    "CastLike": _name_the_type,
    "Clip": _learn_bounds,
}
