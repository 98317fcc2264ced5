"""What ONNX Runtime training needs of a forward graph in order to differentiate it.

A trainable export gets these, and so does any other model that `generate_artifacts` is given.
"""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from l2norm.graph.differentiable.editing import Editor
from l2norm.graph.differentiable.spelled_out import spell_out
from l2norm.graph.nodes import CASTS, origins

# The key in `meta` of a BatchNormalization that is to use the batch's statistics.
TRAINING_MOMENTUM = "l2norm.training_momentum"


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
    if TRAINING_MOMENTUM in node.meta:
        node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
        node.attributes["momentum"] = ir.AttrFloat32("momentum", node.meta[TRAINING_MOMENTUM])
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
    op, (result, *bounds) = Editor(node), node.inputs
    uncast = (origins(bound, "Identity", *CASTS)[-1] for bound in bounds if bound)
    if all(ir.convenience.get_const_tensor(bound) is not None for bound in uncast):
        return
    for op_type, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound is not None:
            result = op(op_type, result, bound)
    op.become("Identity", result)


_MENDS = {
    "LayerNormalization": _save_statistics,
    "BatchNormalization": _use_batch_statistics,
    "CastLike": _name_the_type,
    "Clip": _learn_bounds,
}
