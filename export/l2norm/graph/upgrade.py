"""Writes the standard operators of older opsets as opset 15 has them.

ONNX's version converter is not used: in the releases that we allow it changes what Resize and
Hardmax compute, and drops weights, functions and metadata. Operators that are not listed here only
gained types and optional attributes.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.graph.match.facts import Facts
from l2norm.graph.nodes import Inserter, Names, Operand, node_name

# Before these opsets, they meant something else with the same attributes.
_REDEFINED = {"Concat": 4, "GRU": 3, "PRelu": 7, "Split": 2, "Tile": 6}
_FLOAT = ir.DataType.FLOAT


class Upgrader:
    """Give it the nodes in topological order."""

    def __init__(self, model: ir.Model, opset: int) -> None:
        self._opset = opset
        self._names = Names(model)
        self._facts = Facts(opset, model.graph.inputs)
        # Operator -> the opset from which it needs no change, and the change.
        self._rules: dict[str, tuple[int, Callable[[Inserter], None]]] = {
            "BatchNormalization": (14, self._batch_normalization),
            "Clip": (11, self._clip),
            "Dropout": (12, self._dropout),
            "Pad": (11, self._pad),
            "Resize": (13, self._resize),
            "Scan": (9, lambda op: self._refuse(op.node, "has a batch axis")),
            "Scatter": (11, lambda op: setattr(op.node, "op_type", "ScatterElements")),
            "Slice": (10, lambda op: _to_inputs(op, "starts", "ends", "axes")),
            "Split": (13, lambda op: _to_inputs(op, "split")),
            "TopK": (10, lambda op: _to_inputs(op, "k")),
            "Upsample": (10, _upsample),
            **dict.fromkeys(
                ("ReduceSum", "Squeeze", "Unsqueeze"), (13, lambda op: _to_inputs(op, "axes"))
            ),
            **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (13, self._softmax)),
        }

    def upgrade(self, node: ir.Node) -> None:
        """Change the node in place. Its outputs keep their names."""
        if node.domain:
            return
        if self._opset < 7:
            self._from_first_releases(node)
        if self._opset < 13:  # Later changes need no types or shapes.
            self._learn(node)
        since, rule = self._rules.get(node.op_type, (0, None))
        if rule and self._opset < since:
            rule(Inserter(node, self._names))

    def _from_first_releases(self, node: ir.Node) -> None:
        """Hints that opset 7 dropped. skl2onnx still writes opset 1 where its nodes allow that."""
        for hint in "broadcast", "consumed_inputs", "is_test", "output_sequence":
            node.attributes.pop(hint, None)
        is_known = onnx.defs.has(node.op_type, 7) and self._opset >= _REDEFINED.get(node.op_type, 0)
        formal = onnx.defs.get_schema(node.op_type, 7).attributes if is_known else {}
        kinds = {(name, int(cast(int, attribute.type))) for name, attribute in formal.items()}
        if not is_known or any((a.name, a.type) not in kinds for a in node.attributes.values()):
            self._refuse(node, f"had another definition in opset {self._opset}")

    def _learn(self, node: ir.Node) -> None:
        # Opset 10 dropped those operators. ONNX Runtime's optimisers write its norms in any opset.
        is_known = onnx.defs.has(node.op_type, self._opset) or "LayerNormalization" in node.op_type
        if self._opset < 10 and not is_known:
            self._refuse(node, "is experimental")
        for value in node.inputs:
            if value and value.const_value is not None and not value.is_graph_input():
                self._facts.add_tensor(value, value.const_value)
        if not any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
            self._facts.add_node(node, {name: a.value for name, a in node.attributes.items()})

    def _refuse(self, node: ir.Node, cause: str, remedy: str = "in opset 15 or later") -> None:
        raise L2NormError(
            f"the operator needs opset 15, which cannot express the {node.op_type} "
            f"{node_name(node)!r}: it {cause}. Export the model {remedy}"
        )

    def _like_input(self, op: Inserter, number: float) -> Operand:
        x = op.node.inputs[0]
        if (dtype := self._facts[x].dtype) in (_FLOAT, ir.DataType.DOUBLE):
            return np.array(number, dtype.numpy())
        return op("CastLike", np.array(number, np.float32), x)

    def _clip(self, op: Inserter) -> None:
        x, bounds = op.node.inputs[0], map(op.node.attributes.get_float, ("min", "max"))
        if self._facts[x].dtype != ir.DataType.FLOAT16:
            given = (None if bound is None else self._like_input(op, bound) for bound in bounds)
            return op.become("Clip", x, *given)
        # The attributes are float32, and an epsilon among them may be 0 in float16.
        given = (None if bound is None else np.array(bound, np.float32) for bound in bounds)
        wide = op("Clip", op("Cast", x, to=_FLOAT), *given)
        return op.become("Cast", wide, to=ir.DataType.FLOAT16)

    def _pad(self, op: Inserter) -> None:
        _to_inputs(op, "pads")
        if (fill := op.node.attributes.pop("value", None)) and fill.value:
            _add_inputs(op, self._like_input(op, fill.value))

    def _dropout(self, op: Inserter) -> None:
        """Before opset 12 it has no training mode, so its ratio does nothing."""
        op.node.attributes.pop("ratio", None)
        if self._opset < 10:
            self._keep_outputs(op.node, 1, "gives its mask as numbers", "in opset 15 or later")

    def _batch_normalization(self, op: Inserter) -> None:
        """Before opset 14, it is in training mode if it has further outputs."""
        node = op.node
        if (spatial := node.attributes.pop("spatial", None)) and not spatial.value:
            self._refuse(node, "has statistics for each position")
        if is_training := any(output.name for output in node.outputs[1:]):
            node.attributes.add(ir.AttrInt64("training_mode", 1))
        count = 3 if is_training else 1
        self._keep_outputs(node, count, "gives its batch's statistics", "in evaluation mode")

    def _keep_outputs(self, node: ir.Node, count: int, cause: str, remedy: str) -> None:
        if any(output.uses() or output.is_graph_output() for output in node.outputs[count:]):
            self._refuse(node, cause, remedy)
        node.resize_outputs(count)

    def _softmax(self, op: Inserter) -> None:
        """Before opset 13, it spans every axis from `axis` on."""
        x, axis = op.node.inputs[0], op.node.attributes.get_int("axis", 1)
        fact = self._facts[x]
        if axis == -1 or (fact.shape and not fact.is_rank_doubtful and axis == len(fact.shape) - 1):
            return op.become(op.node.op_type, x, axis=axis)
        rows = op(op.node.op_type, op("Flatten", x, axis=axis))
        return op.become("Reshape", rows, op("Shape", x), allowzero=1)

    def _resize(self, op: Inserter) -> None:
        node, get = op.node, op.node.attributes.get_string
        if self._opset == 10:
            _asymmetric(op, self._rounding(node))
            return
        # Opset 11 has an empty tensor where later ones leave the scales or the sizes out.
        for position, value in enumerate(node.inputs):
            if position >= 2 and self._facts[value].shape == (0,):
                node.replace_input_with(position, None)
        if get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            if (get("mode", "nearest"), get("nearest_mode")) != ("nearest", "floor"):
                self._refuse(node, "uses tf_half_pixel_for_nn")
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "half_pixel"))
            node.attributes.add(ir.AttrString("nearest_mode", "round_prefer_ceil"))

    def _rounding(self, node: ir.Node) -> str:
        """Opset 10's nearest Resize rounds up where it shrinks, and down where it grows."""
        if node.attributes.get_string("mode", "nearest") != "nearest":
            return "floor"
        scales = self._facts[node.inputs[1]].data
        if scales is None or scales.min() < 1 < scales.max():
            self._refuse(node, "may round both up and down", "in opset 11 or later")
        return "ceil" if scales is not None and scales.min() < 1 else "floor"


def _add_inputs(op: Inserter, *operands: Operand) -> None:
    op.become(op.node.op_type, *op.node.inputs, *operands, **op.node.attributes)


def _to_inputs(op: Inserter, *names: str) -> None:
    given = [op.node.attributes.pop(name).value for name in names if name in op.node.attributes]
    _add_inputs(op, *(np.array(ints, np.int64, ndmin=1) for ints in given))


def _upsample(op: Inserter) -> None:
    if scales := op.node.attributes.get("scales"):
        _add_inputs(op, np.array(scales.value, np.float32))
    _asymmetric(op, "floor")


def _asymmetric(op: Inserter, rounding: str) -> None:
    x, scales = op.node.inputs
    mode = op.node.attributes.get_string("mode", "nearest")
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    op.become("Resize", x, None, scales, mode=mode, **settings)
