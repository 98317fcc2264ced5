"""The operators in standard ONNX ops, for runtimes that do not have our library.

One description serves the local functions, whose attributes are references, and `unfuse`, whose
attributes are known and which leaves out the steps that do nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from functools import cache, reduce
from operator import and_
from typing import Any

import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.nodes import (
    node_attributes,
    node_dtype,
    node_name,
    opset_imports,
    our_nodes,
    user_functions,
)

MIN_OPSET = 13
_CAST_LIKE_OPSET = 15
_AXES_INPUT_OPSET = 18
_FUNCTIONS_IR_VERSION = 8
# Before CastLike, a function can learn the type to cast back to only from an attribute.
_OUTPUT_TYPE = "output_type"

# log2 of a floor under every norm that the stash type can compute, other than 0. Clamping to it
# turns a zero row into zeros without a test for zero, and changes no other row.
ZERO_GUARD_LOG2 = {ir.DataType.FLOAT: -75, ir.DataType.DOUBLE: -538}
# An epsilon below this does not keep scale / d finite, so it does not stand in for that floor.
_NEGLIGIBLE_EPSILON = 2.0**-100
_UNCACHED_ELEMENTS, _SHORT_ROW = 2**22, 512


class Style(Flag):
    """Equally right ways to write the function."""

    PLAIN = 0
    # ONNX Runtime vectorises ReduceSum but not ReduceSumSquare, so squaring first is faster and
    # more accurate. Over inner axes, though, it gains no accuracy and uses fewer threads.
    SUM_IN_ONE_PASS = auto()
    # Faster than dividing, and half a rounding less accurate.
    MULTIPLY_BY_INVERSE = auto()
    # S came from a Mul, so it needs no reshaping, which takes a dozen nodes if sizes are dynamic.
    SCALE_BROADCASTS = auto()


STYLE = "l2norm.style"  # the key in a node's `meta`
DEFAULT_STYLE = Style.SUM_IN_ONE_PASS  # that of F.normalize, for a node that replaced no chain


def _as_attribute(name: str, source: ir.Attr) -> ir.Attr:
    return ir.Attr(name, source.type, source.value, source.ref_attr_name)


class Expansion:
    """Writes one of our operators as a list of standard nodes."""

    def __init__(self, attributes: Mapping[str, ir.Attr], opset: int, style: Style) -> None:
        self._style = style
        self.nodes: list[ir.Node] = []
        self._attributes = attributes
        self._opset = opset
        self._stash = attributes["stash_type"]

    def build(
        self, op_type: str, inputs: Sequence[ir.Value], dtype: ir.DataType | None = None
    ) -> list[ir.Value]:
        """Append the operator's nodes and return its outputs."""
        is_forward = op_type in (spec.FORWARD, spec.SCALED_FORWARD)
        body: Callable[..., list[ir.Value]] = self._forward if is_forward else self._gradient
        if dtype is not None and dtype == self._stash.value:
            return body(*inputs)
        outputs = body(*map(self._widen, inputs))
        if dtype is not None:
            return [self._op("Cast", output, to=int(dtype)) for output in outputs]
        return [self._narrow(output, inputs[0]) for output in outputs]

    def _forward(self, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        op, norm = self._op, self._norm(x)
        if scale is None and Style.MULTIPLY_BY_INVERSE not in self._style:
            return [op("Div", x, self._denominator(norm, self._floor(0.0)))]
        denominator = self._denominator(norm, self._floor(_NEGLIGIBLE_EPSILON))
        if scale is None:
            return [op("Mul", x, op("Reciprocal", denominator))]
        # In this order a single scale costs no pass over the tensor.
        return [op("Mul", x, op("Div", self._align(scale, x, norm), denominator))]

    def _gradient(self, dy: ir.Value, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        op, zero = self._op, self._real(0.0)
        norm, min_norm = self._norm(x), self._epsilon("min_norm")
        denominator = self._denominator(norm, min_norm)
        denominator = op("Where", self._is_zero(denominator), self._real(math.inf), denominator)
        upstream = dy if scale is None else op("Mul", dy, self._align(scale, x, norm))
        projection = op("Div", op("Div", self._sum(op("Mul", upstream, x)), norm), denominator)
        clamped = op("Or", op("Less", norm, min_norm), self._is_zero(norm))
        along = op("Mul", x, op("Where", clamped, zero, projection))
        dx = op("Div", op("Sub", upstream, along), denominator)
        if scale is None:
            return [dx]
        return [dx, self._sum_like(op("Mul", dy, op("Div", x, denominator)), scale)]

    def _norm(self, x: ir.Value) -> ir.Value:
        if Style.SUM_IN_ONE_PASS not in self._style:
            total = self._sum(self._op("Mul", x, x))
        elif self._opset < _AXES_INPUT_OPSET:
            total = self._op("ReduceSumSquare", x, axes=self._attributes["axes"], keepdims=1)
        else:
            total = self._op("ReduceSumSquare", x, self._axes(), keepdims=1)
        return self._op("Sqrt", self._plus(total, "sum_epsilon"))

    def _denominator(self, norm: ir.Value, floor: ir.Value) -> ir.Value:
        # Clip is several times faster than Max, and by default it would clamp infinity too.
        return self._plus(self._op("Clip", norm, floor, self._real(math.inf)), "norm_epsilon")

    def _floor(self, negligible: float) -> ir.Value:
        """min_norm, or the zero guard if nothing else keeps d above 0. Runtimes fold all this."""
        op, guards = self._op, [self._attributes[name] for name in ("min_norm", "norm_epsilon")]
        if not any(attribute.is_ref() for attribute in (self._stash, *guards)):
            if sum(guard.value for guard in guards) > negligible:
                return self._epsilon("min_norm")
            stash = ir.DataType(self._stash.value)
            floor = max(2.0 ** ZERO_GUARD_LOG2[stash], guards[0].value)
            return op("Constant", value=ir.tensor(floor, stash))
        stash_number = op("Constant", value_int=self._stash)
        is_double = op("Equal", stash_number, op("Constant", value_int=int(ir.DataType.DOUBLE)))
        single, double = (self._real(float(log2)) for log2 in ZERO_GUARD_LOG2.values())
        guard = op("Pow", self._real(2.0), op("Where", is_double, double, single))
        min_norm = self._epsilon("min_norm")
        is_bare = op("LessOrEqual", self._plus(min_norm, "norm_epsilon"), self._real(negligible))
        return op("Where", is_bare, op("Max", guard, min_norm), min_norm)

    def _align(self, scale: ir.Value, x: ir.Value, norm: ir.Value) -> ir.Value:
        """S in a shape that broadcasts over X, whatever the two ranks."""
        if Style.SCALE_BROADCASTS in self._style:
            return scale
        op, shape, one = self._op, self._op("Shape", x), self._ints(1)
        is_kept = op("Equal", shape, op("Shape", norm))
        is_unit = op("Or", is_kept, op("Equal", op("Size", scale), one))
        target = op("Where", is_unit, one, shape)
        # ONNX Runtime 1.19 does not reduce negative axes of an empty tensor. Any S serves then.
        parts = (op("Reshape", part, self._ints(-1)) for part in (scale, self._real(0.0)))
        flat = op("Concat", *parts, axis=0)
        return self._reshape(op("Slice", flat, self._ints(0), op("ReduceProd", target)), target)

    def _sum_like(self, terms: ir.Value, scale: ir.Value) -> ir.Value:
        """Sum to S's shape through a view as (any, S's size, inner), which has fixed axes."""
        op, shape, one = self._op, self._op("Shape", terms), self._ints(1)
        rank = op("Shape", shape)
        after_axes = op("Add", op("ReduceMax", op("Mod", self._axes(), rank)), one)
        trailing = op("Slice", op("Concat", shape, one, axis=0), after_axes, op("Add", rank, one))
        size = op("Mul", op("Size", scale), one)
        known = op("Max", op("Concat", size, op("ReduceProd", trailing), axis=0), one)
        view = op("Reshape", terms, op("Concat", self._ints(-1), known, axis=0))
        sums = op("ReduceSum", view, self._ints(0, 2), keepdims=0)
        return self._reshape(op("Slice", sums, self._ints(0), size), op("Shape", scale))

    def _reshape(self, value: ir.Value, shape: ir.Value) -> ir.Value:
        return self._op("Reshape", value, shape, **({"allowzero": 1} if self._opset > 13 else {}))

    def _sum(self, value: ir.Value) -> ir.Value:
        return self._op("ReduceSum", value, self._axes(), keepdims=1)

    def _plus(self, value: ir.Value, epsilon: str) -> ir.Value:
        if self._attributes[epsilon].value == 0:
            return value
        return self._op("Add", value, self._epsilon(epsilon))

    def _is_zero(self, value: ir.Value) -> ir.Value:
        # Nothing here is negative, and ONNX Runtime 1.19 has no Equal for doubles.
        return self._op("LessOrEqual", value, self._real(0.0))

    def _axes(self) -> ir.Value:
        return self._op("Constant", value_ints=self._attributes["axes"])

    def _ints(self, *values: int) -> ir.Value:
        return self._op("Constant", value_ints=list(values))

    def _epsilon(self, name: str) -> ir.Value:
        return self._real(self._attributes[name])

    def _real(self, value: float | ir.Attr) -> ir.Value:
        constant = self._op("Constant", value_float=value)
        return constant if self._stash.value == ir.DataType.FLOAT else self._widen(constant)

    def _widen(self, value: ir.Value) -> ir.Value:
        return self._op("Cast", value, to=self._stash)

    def _narrow(self, value: ir.Value, like: ir.Value) -> ir.Value:
        if self._opset >= _CAST_LIKE_OPSET:
            value = self._op("CastLike", value, like)
        else:
            value = self._op("Cast", value, to=self._attributes.get(_OUTPUT_TYPE, self._stash))
        # ONNX Runtime keeps a needless Cast, and its copy, if it gives a graph output.
        return self._op("Identity", value)

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        for name, value in attributes.items():
            if isinstance(value, ir.Attr):
                attributes[name] = _as_attribute(name, value)
        self.nodes.append(ir.node(op_type, inputs, attributes))
        return self.nodes[-1].outputs[0]


def _function(op_type: str, attributes: Sequence[ir.Attr], opset: int, style: Style) -> ir.Function:
    input_names, output_names = spec.SIGNATURES[op_type]
    inputs = [ir.Value(name=name) for name in input_names]
    references = {a.name: ir.RefAttr(a.name, a.name, a.type) for a in attributes}
    expansion = Expansion(references, opset, style)
    outputs = expansion.build(op_type, inputs)
    for output, name in zip(outputs, output_names, strict=True):
        output.name = name
    graph = ir.Graph(inputs, outputs, nodes=expansion.nodes, opset_imports={"": opset})
    declared = [ir.Attr(a.name, a.type, None) for a in attributes]
    return ir.Function(spec.DOMAIN, op_type, graph=graph, attributes=declared)


def common_style(nodes: Sequence[ir.Node]) -> Style:
    """The fastest style that is as accurate as each chain that these nodes replaced."""
    style = reduce(and_, (node.meta.get(STYLE, DEFAULT_STYLE) for node in nodes))
    return style if any(map(_suits_one_pass, nodes)) else style & ~Style.SUM_IN_ONE_PASS


def _suits_one_pass(node: ir.Node) -> bool:
    """Over inner axes, or over so many short rows that their squares would not stay in cache."""
    axes, shape = node.attributes["axes"].value or [-1], node.outputs[0].shape or ()
    if -1 not in axes and len(shape) - 1 not in axes:
        return True
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    return math.prod(sizes) >= _UNCACHED_ELEMENTS and math.prod(sizes[-len(axes) :]) <= _SHORT_ROW


@cache
def _defaults(dtype: ir.DataType | None) -> tuple[ir.Attr, ...]:
    return tuple(ir.convenience.convert_attributes(node_attributes(spec.Attributes(), dtype)))


def complete_attributes(node: ir.Node) -> None:
    """Write out the attributes that a node omits: a function has no defaults before IR 9."""
    for attribute in _defaults(node_dtype(node)):
        node.attributes.setdefault(attribute.name, attribute)


def standard_opset(model: ir.Model) -> int:
    """The model's version of the standard ops."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", MIN_OPSET))


def import_standard_ops(model: ir.Model) -> None:
    """Give the model and its functions one version of the standard ops, for the nodes that we add.

    A function may have imported another, but only if its own operators are the same in both.
    """
    opset = standard_opset(model)
    for imports in opset_imports(model):
        imports["ai.onnx" if "ai.onnx" in imports else ""] = opset


def remove_functions(model: ir.Model) -> None:
    """Take our functions and our domain's imports out of the model."""
    for identifier in [key for key in model.functions if key[0] == spec.DOMAIN]:
        del model.functions[identifier]
    for imports in opset_imports(model):
        imports.pop(spec.DOMAIN, None)


def add_functions(model: ir.Model) -> None:
    """Give the model the fallback function and the opset import for each of our ops it uses."""
    nodes, opset = our_nodes(model), standard_opset(model)
    remove_functions(model)
    if not nodes:
        return
    if opset < MIN_OPSET:
        raise L2NormError(
            f"node {node_name(nodes[0])!r} needs opset {MIN_OPSET} or later, not {opset}"
        )
    for node in nodes:
        complete_attributes(node)
    attributes = list(_defaults(None))
    if opset < _CAST_LIKE_OPSET and _write_output_types(nodes):
        attributes.append(ir.AttrInt64(_OUTPUT_TYPE, 0))
    for op_type in sorted({node.op_type for node in nodes}):
        style = common_style([node for node in nodes if node.op_type == op_type])
        function = _function(op_type, attributes, opset, style)
        model.functions[function.identifier()] = function
    model.opset_imports[spec.DOMAIN] = spec.VERSION
    import_standard_ops(model)
    for function in user_functions(model):
        if any(node.domain == spec.DOMAIN for node in function.all_nodes()):
            function.opset_imports[spec.DOMAIN] = spec.VERSION
        # onnx.reference needs a function to come after those that it calls.
        model.functions[function.identifier()] = model.functions.pop(function.identifier())
    _allow_functions(model)


def _write_output_types(nodes: Sequence[ir.Node]) -> bool:
    """Mark every node with its type, if any has a type other than its stash type."""
    stashes = [node.attributes["stash_type"] for node in nodes]
    types = [
        ir.AttrInt64(_OUTPUT_TYPE, int(dtype))
        if (dtype := node_dtype(node))
        else node.attributes.get(_OUTPUT_TYPE, _as_attribute(_OUTPUT_TYPE, stash))
        for node, stash in zip(nodes, stashes, strict=True)
    ]
    needed = any(own.value != stash.value for own, stash in zip(types, stashes, strict=True))
    for node, output_type in zip(nodes, types, strict=True):
        node.attributes.pop(_OUTPUT_TYPE, None)
        if needed:
            node.attributes.add(output_type)
    return needed


def _allow_functions(model: ir.Model) -> None:
    if model.ir_version < 4:
        # IR 3 had to list weights as inputs. From IR 4 on, that would make them overridable.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, _FUNCTIONS_IR_VERSION)
