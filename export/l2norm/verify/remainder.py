"""The rest of the graph, once our nodes stand in the original in place of the parts they match."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import (
    CommonSubexpressionEliminationPass,
    NameFixPass,
    RemoveUnusedNodesPass,
)

from l2norm import spec
from l2norm.graph.nodes import Builder, all_graphs
from l2norm.graph.tensors import read_array
from l2norm.verify.backends import RUN_ERRORS
from l2norm.verify.counterparts import FORWARD
from l2norm.verify.excerpts import cut, mark_depths
from l2norm.verify.measure import WORST, relative_error
from l2norm.verify.pairing import Pair
from l2norm.verify.results import Check
from l2norm.verify.runnable import numeric_arrays
from l2norm.verify.sampling import Sampler
from l2norm.verify.weights import Weights
from l2norm.verify.widening import rounding_error, types_in

REST = "the rest of the graph"
_FOLDING_ERROR = 1e-5
_LONGEST_SHAPE = 64


def graft(model: ir.Model, original: ir.Model, pairs: Sequence[Pair]) -> None:
    """Put our parts into the original. Some of its own stay on, to feed further outputs.

    ONNX Runtime optimises a tensor by its readers. With the original's still there, a result
    that only their removal changes is seen as a difference.
    """
    kept: list[ir.Value] = []
    for pair in reversed(pairs):
        twins = {value: twin for value, twin in pair.shared.items() if twin}
        old, last = pair.theirs.end, pair.theirs.end.producer()
        if last is None or len(twins) < len(pair.shared):
            continue
        part = cut(model, [pair.ours.end], list(twins)).graph
        for value, twin in zip(part.inputs, twins.values(), strict=True):
            value.replace_all_uses_with(twin)
        nodes, new, op = list(part), part.outputs.pop(), Builder()
        for weight in part.initializers.values():
            weight.replace_all_uses_with(op("Constant", value=weight.const_value))
        part.remove(nodes)
        last.append([*op.nodes, *nodes])
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, old.name = old.name, f"{old.name}_original"
        new.type, new.shape = old.type or new.type, old.shape or new.shape
        is_float32 = new.dtype == ir.DataType.FLOAT
        if last.graph is original.graph and last.domain != spec.DOMAIN and is_float32:
            kept.append(op("ReduceMax", old))  # so that `old` can be freed
            last.append(op.nodes[-1])
    for ours, theirs in zip(model.graph.outputs, original.graph.outputs, strict=False):
        # The stock TorchScript export gives a float16 cosine as float32.
        if pairs and (ours.dtype, theirs.dtype) == (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            theirs.type = theirs.shape = None
    original.graph.outputs.extend(kept)
    original.opset_imports.update({**model.opset_imports, **original.opset_imports})
    original.functions.update({k: f for k, f in model.functions.items() if f.name in FORWARD})
    original.ir_version = max(original.ir_version, model.ir_version)
    RemoveUnusedNodesPass()(original)
    NameFixPass()(original)
    CommonSubexpressionEliminationPass()(original)
    mark_depths(original)


def compare_bodies(ours: Sampler, theirs: Sampler, limit: float) -> Iterator[Check]:
    """The inputs may not reach a body, so each is run on its own."""
    bodies, others = (all_graphs(side.model)[1:] for side in (ours, theirs))
    for body, other in zip(bodies, others, strict=True) if len(bodies) == len(others) else ():
        with suppress(*RUN_ERRORS):  # The inputs may not suit it.
            actual = numeric_arrays(ours.compute(body.outputs))
            expected = numeric_arrays(theirs.compute(other.outputs))
            if len(actual) == len(expected) > 0:
                error = max(map(relative_error, actual, expected))
                yield Check(REST, f"body {body.name}", error, limit)


def compare_by_contents(model: ir.Model, original: ir.Model) -> tuple[list[Check], list[str]]:
    """A check for each weight that the other model has too, and the names of our other ones."""
    limit = max(rounding_error(types_in(model) | types_in(original)), _FOLDING_ERROR)
    ours, theirs = Weights(model, limit), Weights(original, limit)
    checks, unpaired, seen = [], [], set()
    for side, other in ((ours, theirs), (theirs, ours)):
        for value in (value for value in side.sizes if value not in seen):
            if found := side.nearest(value, other):
                seen.add(found[0])
                checks.append(Check(REST, f"weight {value.name}", found[1], limit))
            elif side is ours:
                unpaired.append(str(value.name))
    return checks, unpaired


def compare_in_place(model: ir.Model, original: ir.Model) -> list[Check] | None:
    """One check, or one for each weight that differs. None if the graphs have other operators."""
    count = len(model.graph.outputs)
    ours, theirs = (_Outline(side.graph.outputs[:count]) for side in (model, original))
    if ours.wiring != theirs.wiring:
        return None
    differing = []
    for (name, a), (_, b) in zip(ours.weights, theirs.weights, strict=True):
        if not np.array_equal(actual := read_array(a), expected := read_array(b)):
            is_float = a.dtype.is_floating_point()
            limit = max(float(ml_dtypes.finfo(actual.dtype).eps), _FOLDING_ERROR) if is_float else 0
            error = WORST if a.dtype.is_string() else relative_error(actual, expected)
            differing.append(Check(REST, f"weight {name}", error, limit))
    return differing or [Check(REST, "the same operators and weights", 0, 0)]


def _is_no_bound(node: ir.Node, position: int) -> bool:
    """A Clip with an infinite bound is one without it."""
    bound = node.inputs[position] if node.op_type == "Clip" and position else None
    tensor = ir.convenience.get_const_tensor(bound) if bound else None
    return tensor is not None and bool(
        np.all(read_array(tensor) == (-np.inf, np.inf)[position - 1])
    )


class _Outline:
    """The operators and their wiring, in an order that no name affects, and the weights."""

    def __init__(self, outputs: Sequence[ir.Value]) -> None:
        self.weights: list[tuple[str, ir.TensorProtocol]] = []
        self._numbers: dict[ir.Value, int] = {}
        self._values: list[ir.Value] = []
        self.wiring: list[Any] = list(map(self._refer_to, outputs))
        for value in self._values:  # It grows as the walk goes on.
            if node := value.producer():
                given = sorted(node.attributes.items())
                attributes = {name: self._attribute(value, a) for name, a in given}
                inputs = {
                    n: self._refer_to(x)
                    for n, x in enumerate(node.inputs)
                    if x and not _is_no_bound(node, n)
                }
                self.wiring.append((node.op_identifier(), value.index(), attributes, inputs))
            else:
                self.wiring.append(value.graph and value.graph.inputs.index(value))

    def _refer_to(self, value: ir.Value | None) -> Any:
        while value and (node := value.producer()) and node.op_type == "Identity":
            value = node.inputs[0]
        if value is None:
            return None
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return self._constant(str(value.name), tensor)
        if value not in self._numbers:
            self._numbers[value] = len(self._values)
            self._values.append(value)
        return self._numbers[value]

    def _attribute(self, output: ir.Value, attribute: ir.Attr) -> Any:
        kinds, name, value = ir.AttributeType, f"{output.name}.{attribute.name}", attribute.value
        if attribute.type in (kinds.FLOAT, kinds.FLOATS):
            return self._constant(name, ir.tensor(np.array(value, np.float32)))
        if attribute.type == kinds.GRAPH:
            return list(map(self._refer_to, value.outputs))
        return self._constant(name, value) if attribute.type == kinds.TENSOR else value

    def _constant(self, name: str, tensor: ir.TensorProtocol) -> Any:
        """Shapes and axes can be spelled in several ways, so they count as wiring."""
        if tensor.dtype == ir.DataType.INT64 and tensor.size <= _LONGEST_SHAPE:
            return ("indices", read_array(tensor).tolist())
        self.weights.append((name, tensor))
        return tensor.dtype, tuple(tensor.shape)
