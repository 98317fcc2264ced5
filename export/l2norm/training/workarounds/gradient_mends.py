"""Standard nodes whose gradient ONNX Runtime training gets wrong or cannot build as they are."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from l2norm.errors import L2NormError
from l2norm.graph.nodes import node_name


def mend(model: ir.Model, trained: list[str]) -> None:
    """Rewrite in place, where a gradient will pass."""
    reached = {model.graph.initializers[name] for name in trained}
    for node in list(model.graph):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            if not node.domain and node.op_type in _MENDS:
                _MENDS[node.op_type](node)
    NameFixPass()(model)


def running_statistics(model: ir.Model) -> list[str]:
    """Unless these are in the checkpoint, evaluation and resumed runs see their first values."""
    nodes = (node for node in model.graph if node.op_type == "BatchNormalization")
    values = (value for node in nodes for value in node.inputs[3:])
    return [str(value.name) for value in values if value and value.is_initializer()]


def drop_training_outputs(model: ir.Model) -> None:
    """Upstream switches the eval model's batch normalisation off, but leaves its outputs."""
    for node in model.graph:
        if node.op_type == "BatchNormalization" and not node.attributes.get_int("training_mode"):
            node.resize_outputs(1)


def _become(node: ir.Node, op_type: str, *inputs: ir.Value | None, keep: tuple = ()) -> None:
    node.op_type = op_type
    for name in set(node.attributes) - set(keep):
        del node.attributes[name]
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)


def _add_second_output(node: ir.Node) -> None:
    """The gradient reads the optional mask or log-probabilities."""
    node.resize_outputs(2)
    node.outputs[1].name = node.outputs[1].name or f"{node.outputs[0].name}_saved"


def _constant_before(node: ir.Node, array: np.ndarray) -> ir.Value:
    node.prepend(constant := ir.node("Constant", [], {"value": ir.tensor(array)}))
    return constant.outputs[0]


def _vector_as_column(node: ir.Node) -> None:
    """MatMul's gradient cannot run with a vector as its second operand."""
    left, right = node.inputs
    if right and right.shape is not None and len(right.shape) == 1:
        last = _constant_before(node, np.array([-1], np.int64))
        column = ir.node("Unsqueeze", [right, last])
        product = ir.node("MatMul", [left, *column.outputs])
        node.prepend([column, product])
        _become(node, "Squeeze", *product.outputs, last)


def _pool_by_convolution(node: ir.Node) -> None:
    """AveragePool's gradient takes its shape from the file, and is garbage if a size is named."""
    (x,), attributes = node.inputs, node.attributes
    channels = x.shape[1] if x and x.shape else None
    pads = attributes.get_string("auto_pad", "").startswith("SAME") or any(
        attributes.get_ints("pads", ())
    )
    is_uniform = not attributes.get_int("ceil_mode", 0) and (
        not pads or attributes.get_int("count_include_pad") == 1
    )
    if not (is_uniform and isinstance(channels, int) and x and x.dtype):
        raise L2NormError(
            f"ONNX Runtime training has no right gradient for AveragePool {node_name(node)!r}, "
            "which has ceil_mode, uncounted padding or a variable number of channels. "
            "l2norm.training.export_step uses PyTorch's gradients instead"
        )
    window = attributes.get_ints("kernel_shape", ())
    weight = np.full((channels, 1, *window), 1 / math.prod(window), x.dtype.numpy())
    keep = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
    _become(node, "Conv", x, _constant_before(node, weight), keep=keep)
    attributes["group"] = ir.AttrInt64("group", channels)


def _name_the_tanh_gelu(node: ir.Node) -> None:
    """Gelu's gradient is the exact one, whatever `approximate` says."""
    if node.attributes.get_string("approximate", "none") == "tanh":
        _become(node, "FastGelu", *node.inputs)
        node.domain, node.version = "com.microsoft", None
        assert node.graph is not None
        node.graph.opset_imports[node.domain] = 1


_MENDS = {
    "AveragePool": _pool_by_convolution,
    "Dropout": _add_second_output,
    "Gelu": _name_the_tanh_gelu,
    "MatMul": _vector_as_column,
    "SoftmaxCrossEntropyLoss": _add_second_output,
}
