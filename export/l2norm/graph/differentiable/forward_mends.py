"""What ONNX Runtime training needs of a forward graph in order to differentiate it.

A trainable export gets these, and so does any other model that `generate_artifacts` is given.
"""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from l2norm.graph.nodes import CASTS, Inserter, name_outputs, origins

# The key in `meta` of a BatchNormalization that is to use the batch's statistics.
TRAINING_MOMENTUM = "l2norm.training_momentum"
# The shapes of a tensor as batch x channels x positions, and of one value for each channel.
_ROWS, _COLUMN = [0, 0, -1], [-1, 1]


def make_differentiable(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if not node.domain and node.op_type in _MENDS:
            _MENDS[node.op_type](Inserter(node))
    NameFixPass()(model)


def _save_statistics(op: Inserter) -> None:
    """The gradient reads the mean and the inverse deviation from the optional outputs."""
    name_outputs(op.node, "mean", "inverse_deviation")


def _batch_normalization(op: Inserter) -> None:
    """The runtime would silently switch a frozen one to the batch's statistics."""
    node = op.node
    if TRAINING_MOMENTUM in node.meta:
        node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
        node.attributes["momentum"] = ir.AttrFloat32("momentum", node.meta[TRAINING_MOMENTUM])
        name_outputs(node, "running_mean", "running_variance")
    elif not any(output.name for output in node.outputs[1:]):
        node.resize_outputs(1)
        mean, variance = (op("Reshape", stored, _COLUMN) for stored in node.inputs[3:])
        _spell_out(op, op("Sub", op("Reshape", node.inputs[0], _ROWS), mean), variance)


def _instance_normalization(op: Inserter) -> None:
    """It has no gradient, and GroupNorm exports to it."""
    rows = op("Reshape", op.node.inputs[0], _ROWS)
    count = op("Cast", op("Gather", op("Shape", rows), [2]), to=op.float_type)
    centred = op("Sub", rows, op("Div", op("ReduceSum", rows, [2]), count))
    _spell_out(op, centred, op("Div", op("ReduceSum", op("Mul", centred, centred), [2]), count))


def _spell_out(op: Inserter, centred: ir.Value, variance: ir.Value) -> None:
    """The rest of a normalisation by channel, in simpler operators."""
    x, scale, bias, *_ = op.node.inputs
    deviation = op("Sqrt", op("Add", variance, op.node.attributes.get_float("epsilon", 1e-5)))
    scaled = op("Mul", centred, op("Div", op("Reshape", scale, _COLUMN), deviation))
    op.become("Reshape", op("Add", scaled, op("Reshape", bias, _COLUMN)), op("Shape", x))


def _name_the_type(op: Inserter) -> None:
    """CastLike has no gradient."""
    x, like = op.node.inputs
    if known := [value.dtype for value in (op.node.outputs[0], like) if value and value.dtype]:
        op.become("Cast", x, **op.node.attributes, to=known[0])


def _learn_bounds(op: Inserter) -> None:
    """Clip passes no gradient to its bounds, so a learned bound would never move."""
    result, *bounds = op.node.inputs
    uncast = (origins(bound, "Identity", *CASTS)[-1] for bound in bounds if bound)
    if all(ir.convenience.get_const_tensor(bound) is not None for bound in uncast):
        return
    for op_type, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound is not None:
            result = op(op_type, result, bound)
    op.become("Identity", result)


_MENDS = {
    "LayerNormalization": _save_statistics,
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "CastLike": _name_the_type,
    "Clip": _learn_bounds,
}
