"""Standard nodes whose gradient ONNX Runtime training gets wrong or cannot build as they are."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.graph.nodes import Inserter, computed_from, made_by, name_outputs, node_name
from l2norm.training.workarounds.activations import FORMULAS


def mend_gradients(model: ir.Model, trained: Collection[str]) -> None:
    """Rewrite in place, where a gradient will pass. The parameters are the graph's inputs."""
    graph = model.graph
    reached = computed_from(graph, (value for value in graph.inputs if value.name in trained))
    for node in list(graph):
        if not node.domain and node.op_type in _MENDS and node.outputs[0] in reached:
            _MENDS[node.op_type](Inserter(node))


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


def _add_second_output(op: Inserter) -> None:
    """The gradient reads the optional mask or log-probabilities."""
    name_outputs(op.node, "saved")


def _vector_as_column(op: Inserter) -> None:
    """MatMul's gradient cannot run with a vector as its second operand."""
    left, right = op.node.inputs
    if right and right.shape is not None and len(right.shape) == 1:
        op.become("Squeeze", op("MatMul", left, op("Unsqueeze", right, [-1])), [-1])


def _supply_bias(op: Inserter) -> None:
    """LayerNormalization's gradient cannot be built without the optional bias."""
    x, scale, *bias = op.node.inputs
    if not any(bias):
        zeros = op("Expand", 0.0, op("Shape", scale))
        op.become("LayerNormalization", x, scale, zeros, **op.node.attributes)


def _join_log_softmax(op: Inserter) -> None:
    """NegativeLogLikelihoodLoss has no gradient, but after LogSoftmax it is a cross-entropy."""
    scores, *others = op.node.inputs
    source = made_by(scores, "LogSoftmax") if scores else None
    if (
        source
        and scores
        and scores.shape
        and source.attributes.get_int("axis", -1) % scores.shape.rank() == 1
    ):
        op.become("SoftmaxCrossEntropyLoss", *source.inputs, *others, **op.node.attributes)
        _add_second_output(op)


def _spell_out_activation(op: Inserter) -> None:
    op.become("Identity", FORMULAS[op.node.op_type](op, *op.node.inputs))


def _pool_by_convolution(op: Inserter) -> None:
    """AveragePool's gradient takes its shape from the file, and is garbage if a size is named."""
    (x,), attributes = op.node.inputs, op.node.attributes
    channels = x.shape[1] if x and x.shape else None
    pads = attributes.get_string("auto_pad", "").startswith("SAME") or any(
        attributes.get_ints("pads", ())
    )
    is_uniform = not attributes.get_int("ceil_mode", 0) and (
        not pads or attributes.get_int("count_include_pad") == 1
    )
    if not (is_uniform and isinstance(channels, int) and x and x.dtype):
        raise L2NormError(
            f"ONNX Runtime training has no right gradient for AveragePool "
            f"{node_name(op.node)!r}, "
            "which has ceil_mode, uncounted padding or a variable number of channels. "
            "l2norm.training.export_step uses PyTorch's gradients instead"
        )
    window = attributes.get_ints("kernel_shape", ())
    weight = np.full((channels, 1, *window), 1 / math.prod(window), x.dtype.numpy())
    geometry = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
    kept = {name: attribute for name, attribute in attributes.items() if name in geometry}
    op.become("Conv", x, weight, **kept, group=channels)


def _name_the_tanh_gelu(op: Inserter) -> None:
    """Gelu's gradient is the exact one, whatever `approximate` says."""
    node = op.node
    if node.attributes.get_string("approximate", "none") == "tanh":
        op.become("FastGelu", *node.inputs)
        node.domain = "com.microsoft"
        assert node.graph is not None
        node.graph.opset_imports[node.domain] = 1


_MENDS = {
    **dict.fromkeys(FORMULAS, _spell_out_activation),
    "AveragePool": _pool_by_convolution,
    "Dropout": _add_second_output,
    "Gelu": _name_the_tanh_gelu,
    "LayerNormalization": _supply_bias,
    "MatMul": _vector_as_column,
    "NegativeLogLikelihoodLoss": _join_log_softmax,
    "SoftmaxCrossEntropyLoss": _add_second_output,
}
