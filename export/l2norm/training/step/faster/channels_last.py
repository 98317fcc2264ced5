"""Keeps feature maps as [*positions, batch, channels] from one convolution to the next.

Each rewritten value gets a twin in that layout, and a Transpose back for the nodes that need
PyTorch's. A node that can work on twins does so, and the Transposes that nothing reads go.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from l2norm.training.step.faster import placeholders, pooling
from l2norm.training.step.faster.builder import Builder, numbers_in
from l2norm.training.step.faster.convolutions import (
    Convolution,
    fastest_form,
    windows_are_affordable,
)
from l2norm.training.step.faster.poles import values_with_poles
from l2norm.training.step.faster.windows import Axis, Windows, input_windows

_ELEMENT_WISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Pow", "Sqrt", "Reciprocal", "Sign"),
    *("Exp", "Log", "Erf", "Tanh", "Sigmoid", "Softplus", "Gelu", "Elu", "Selu", "Mish", "PRelu"),
    *("Relu", "LeakyRelu", "Clip", "HardSigmoid", "HardSwish", "Cast", "Identity", "Where"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "And", "Or", "Not"),
    "MaskedGradient",
}
# ONNX Runtime broadcasts run by run, at a fixed cost for each.
_SHORT_RUN, _LONG_RUN = 64, 256
_LONGEST_SUM = 1024


def speed_up(model: ir.Model) -> None:
    """Write out the placeholders, and replace the nodes that have a faster form."""
    graph = model.graph
    rewriter = _Rewriter(graph)
    replaced: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if (result := rewriter.rewrite(node)) is not None:
            replaced[node.outputs[0]] = result
        if node.outputs[0].dtype == ir.DataType.DOUBLE:
            _avoid_matmul(rewriter.op.nodes)
        graph.insert_before(node, rewriter.op.nodes)
        rewriter.op.nodes.clear()
    for old, new in replaced.items():
        if old.is_graph_output():
            if new.is_graph_output():  # Two outputs share one result, and each needs its name.
                graph.append(copy := ir.node("Identity", [new]))
                new = copy.outputs[0]
            old.name, new.name = f"replaced/{old.name}", old.name
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(placeholders.DOMAIN, None)


def _avoid_matmul(nodes: list[ir.Node]) -> None:
    """ONNX Runtime 1.19 folds a Transpose and a MatMul into a node that has no float64 kernel."""
    for node in nodes:
        if node.op_type == "MatMul":
            node.op_type = "Einsum"
            node.attributes["equation"] = ir.AttrString("equation", "...ij,...jk->...ik")


def _dims(value: ir.Value | None) -> list[Any]:
    return [] if value is None or value.shape is None else list(value.shape)


def _are_fixed(dims: Sequence[Any]) -> bool:
    return bool(dims) and all(isinstance(dim, int) and dim > 0 for dim in dims)


def _is_map(value: ir.Value | None) -> bool:
    """Whether only its batch size may vary."""
    return len(_dims(value)) > 2 and _are_fixed(_dims(value)[1:])


def _dtype(node: ir.Node) -> ir.DataType:
    assert node.outputs[0].dtype is not None
    return node.outputs[0].dtype


def _axes(node: ir.Node, x: ir.Value, y: ir.Value, taps: Sequence[int]) -> list[Axis]:
    moves = (
        node.attributes.get_ints(name, [default] * len(taps))
        for name, default in (("strides", 1), ("pads", 0), ("dilations", 1))
    )
    return [Axis(*row) for row in zip(_dims(x)[2:], _dims(y)[2:], taps, *moves, strict=False)]


class _Rewriter:
    def __init__(self, graph: ir.Graph) -> None:
        self.op = Builder(graph, "lowered")
        self._twins: dict[ir.Value, ir.Value] = {}
        self._poles = values_with_poles(graph)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        """What replaces the node's first output, if anything does."""
        if node.op_type in _ELEMENT_WISE:
            return self._element_wise(node)
        rules: dict[str, Callable[..., ir.Value | None]] = {
            "Conv": self._convolve,
            "ConvTranspose": self._convolve,
            "WeightGradient": self._weight_gradient,
            "MaxPool": self._max_pool,
            "MaxPoolGradient": self._max_pool_gradient,
            "ReduceSum": self._reduce,
            "ReduceMean": self._reduce,
            "Shape": self._shape,
        }
        return rules[node.op_type](node, *node.inputs) if node.op_type in rules else None

    def _twin(self, x: ir.Value, rank: int = 0) -> ir.Value:
        """With `rank`, of x as it is broadcast to that rank."""
        rank = rank or len(_dims(x))
        if missing := rank - len(_dims(x)):
            x = self.op.Unsqueeze(x, list(range(missing)))
        return self._twins.get(x) or self.op.Transpose(x, perm=[*range(2, rank), 0, 1])

    def _from_twin(self, node: ir.Node, twin: ir.Value) -> ir.Value:
        self._twins[node.outputs[0]] = twin
        rank = len(_dims(node.outputs[0]))
        return self.op.Transpose(twin, perm=[rank - 2, rank - 1, *range(rank - 2)])

    def _as_map(self, node: ir.Node, flat: ir.Value) -> ir.Value:
        _, channels, *sizes = _dims(node.outputs[0])
        return self.op.view(flat, *sizes, -1, channels)

    def _form(self, node: ir.Node, x: ir.Value, y: ir.Value, weight: ir.Value) -> Convolution:
        axes, groups = _axes(node, x, y, _dims(weight)[2:]), node.attributes.get_int("group", 1)
        return fastest_form(self.op, axes, _dims(weight), groups, _dtype(node).numpy())

    def _convolve(
        self, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
    ) -> ir.Value | None:
        y = node.outputs[0]
        has_pads = node.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        if not (has_pads and _is_map(x) and _is_map(y) and _are_fixed(_dims(weight))):
            return None
        ends = (x, y) if node.op_type == "Conv" else (y, x)
        shapes = _dims(ends[0]), _dims(ends[1]), _dims(weight)
        if not windows_are_affordable(*shapes, int(_dtype(node).itemsize)):
            return None
        form = self._form(node, *ends, weight)
        apply = form.forward if node.op_type == "Conv" else form.input_gradient
        twin = self._as_map(node, apply(self._twin(x), weight))
        if bias is not None and not _is_zero(bias):
            twin = self.op.Add(twin, self._widened(bias, twin, y))
        return self._from_twin(node, twin)

    def _weight_gradient(self, node: ir.Node, dy: ir.Value, x: ir.Value) -> ir.Value:
        form = self._form(node, x, dy, node.outputs[0])
        return form.weight_gradient(self._twin(dy), self._twin(x))

    def _windows(self, node: ir.Node, x: ir.Value, y: ir.Value) -> Windows:
        axes = _axes(node, x, y, node.attributes["kernel_shape"].as_ints())
        return input_windows(self.op, axes, _dtype(node).numpy())

    def _max_pool(self, node: ir.Node, x: ir.Value) -> ir.Value | None:
        y = node.outputs[0]
        taps = math.prod(node.attributes["kernel_shape"].as_ints())
        if not (_is_map(x) and _is_map(y) and taps <= placeholders.LARGEST_POOL):
            return None
        flat = pooling.max_pool(self.op, self._windows(node, x, y), self._twin(x))
        return self._from_twin(node, self._as_map(node, flat))

    def _max_pool_gradient(self, node: ir.Node, dy: ir.Value, x: ir.Value) -> ir.Value:
        twins = self._twin(dy), self._twin(x)
        flat = pooling.max_pool_gradient(self.op, self._windows(node, x, dy), *twins, _dtype(node))
        return self._from_twin(node, self._as_map(node, flat))

    def _widened(self, operand: ir.Value, twin: ir.Value, original: ir.Value) -> ir.Value:
        """A value for each channel, repeated along the twin's last axes to make runs long."""
        _, channels, *sizes = _dims(original)
        if channels >= _LONG_RUN:
            return operand
        axes = 3 if channels < _SHORT_RUN and len(sizes) > 1 else 2
        return self.op.Expand(operand, self.op.Shape(twin, start=-axes))

    def _operand(self, x: ir.Value, twin: ir.Value, y: ir.Value) -> ir.Value:
        """x, to be broadcast against the twin of a map with y's shape."""
        rank = len(_dims(y))
        batch, _, *sizes = [1] * (rank - len(_dims(x))) + _dims(x)
        if set(sizes) != {1} or set(_dims(y)[2:]) == {1}:
            return self._twin(x, rank)
        return self._widened(self.op.view(x, -1) if batch == 1 else self._twin(x, rank), twin, y)

    def _element_wise(self, node: ir.Node) -> ir.Value | None:
        y, inputs = node.outputs[0], list(node.inputs)
        full = [x for x in inputs if x in self._twins and _dims(x)[1:] == _dims(y)[1:]]
        if not full or any(x is not None and x.shape is None for x in inputs):
            self._match_ranks(node)
            return self._masked(node, *inputs) if node.op_type == "MaskedGradient" else None
        for index, x in enumerate(inputs):
            if x is not None and _dims(x):
                inputs[index] = self._operand(x, self._twins[full[0]], y)
        if node.op_type == "MaskedGradient":
            return self._from_twin(node, self._masked(node, *inputs))
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return self._from_twin(node, self.op.node(node.op_type, *inputs, **attributes))

    def _match_ranks(self, node: ir.Node) -> None:
        """ONNX Runtime would apply a scalar to a shape such as [K, C, 1, 1] element by element."""
        dims = _dims(node.outputs[0])
        if node.op_type in {"Add", "Sub", "Mul", "Div"} and len(dims) > 1 and dims[-1] == 1:
            for index, x in enumerate(node.inputs):
                if x is not None and x.shape is not None and x.shape.rank() == 0:
                    node.replace_input_with(index, self.op.view(x, *[1] * len(dims)))

    def _masked(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        dy, passes = inputs
        if node.inputs[0] in self._poles:
            return self.op.Where(passes, dy, np.zeros((), _dtype(node).numpy()))
        return self.op.Mul(dy, self.op.Cast(passes, to=_dtype(node)))

    def _reduce(self, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> ir.Value | None:
        """Over all positions, and perhaps the batch. Two stages also keep the rounding small."""
        constant = None if axes is None else numbers_in(axes)
        if x not in self._twins or constant is None or not _dtype(node).is_floating_point():
            return None
        _, channels, *sizes = _dims(x)
        reduced = {axis % len(_dims(x)) for axis in constant.tolist()}
        if reduced - {0} != set(range(2, len(_dims(x)))):
            return None
        op, dtype, total = self.op, _dtype(node).numpy(), self._twins[x]
        # In a large map the first stage is split again, so that no row of ones is long.
        for count in sizes if math.prod(sizes) > _LONGEST_SUM else [math.prod(sizes)]:
            total = op.mix(np.ones((1, count), dtype), total)
        if node.op_type == "ReduceMean":
            total = op.Div(total, np.array(math.prod(sizes), dtype))
        keepdims = node.attributes.get_int("keepdims", 1)
        total = op.view(total, -1, channels, *[1] * (len(sizes) * keepdims))
        return op.node(node.op_type, total, [0], keepdims=keepdims) if 0 in reduced else total

    def _shape(self, node: ir.Node, x: ir.Value) -> ir.Value | None:
        if x not in self._twins:
            return None
        part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        order = np.roll(np.arange(len(_dims(x))), 2)[part]
        return self.op.Gather(self.op.Shape(self._twins[x]), order)


def _is_zero(bias: ir.Value) -> bool:
    """The exporter gives a convolution with no bias one of zeros."""
    return (constant := numbers_in(bias)) is not None and not constant.any()
