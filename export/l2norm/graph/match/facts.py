"""What is known about each value before the model runs: its type, shape and contents.

Inference goes node by node, so that it sees folded constants, reads no weights, writes nothing
into the model and loses only one node to an operator that it does not know.

The file's `value_info` goes stale when the file is edited, so it only fills the gaps, and a size
that comes from it is never used as a number.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.match import constants
from l2norm.graph.nodes import attributes_from, naming
from l2norm.graph.tensors import read_array

# Equal names are equal sizes. A size with no name gets one that starts with "#", and a size that
# only value_info gives, such as 5, is named "~5".
Dim = int | str
Shape = tuple[Dim, ...]
Attributes = Mapping[str, Any]

_PLACEHOLDER_DIMS = frozenset({"", "?", "-1", "None", "unk", "unknown", "dynamic"})
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
_MAX_INDEX_ELEMENTS = 64
_MOST_FOLDED_BYTES = 2**30  # from ONNX Runtime 1.27
_OPEN_END = 10**9  # the least that an exporter (tf2onnx) writes for a slice with no end
_READABLE = frozenset(
    map(ir.DataType, (*spec.TYPES.values(), ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL))
)
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# Operator -> which of its inputs gives the shape of its output.
_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1}
_FIX_THE_RANK = frozenset({"Conv", "Flatten", "Gemm", "Reshape", "Transpose"})


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    """Values that are computed in the same way from the same inputs share one Fact."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    data: np.ndarray | None = None
    fill: float | None = None  # the value of every element, if they are all alike
    is_constant: bool = False
    shape_of: "Fact | None" = None  # set on the whole result of a Shape node
    is_rank_doubtful: bool = False  # the rank comes from value_info, which may be stale
    is_folded: bool = False  # ONNX Runtime has the contents once it has loaded the model
    tensor: ir.TensorProtocol | None = None  # set on a stored constant that can be read

    @property
    def is_normalised_at_load(self) -> bool:
        """ONNX Runtime folds no 16-bit arithmetic, for lack of CPU kernels, and no huge result."""
        if not self.is_folded or self.dtype in _HALVES:
            return False
        elements = math.prod(dim for dim in self.shape or () if isinstance(dim, int))
        return elements * (8 if self.dtype == ir.DataType.DOUBLE else 4) <= _MOST_FOLDED_BYTES

    @property
    def ints(self) -> list[int] | None:
        """The contents as a list of indices."""
        if self.data is None or self.data.dtype.kind not in "iu":
            return None
        return self.data.ravel().tolist()


_ABSENT = Fact(is_constant=True, is_folded=True)
_Inferred = tuple[ir.DataType | None, tuple[Dim | None, ...] | None]


@cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None
    # Some operators, such as LessOrEqual, got their inference only in a later version.
    return schema if schema.has_type_and_shape_inference_function else onnx.defs.get_schema(op_type)


def _tensor_type(value: ir.Value) -> _Inferred:
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return None, None
    dtype = value.dtype or None
    if value.shape is None:
        return dtype, None
    return dtype, tuple(_dim(dim if isinstance(dim, int) else dim.value) for dim in value.shape)


def is_unnamed(dim: Dim | None) -> bool:
    """Whether a size has only a name that we made up."""
    return dim is None or (isinstance(dim, str) and dim.startswith("#"))


def likely(dim: Dim | None) -> Dim | None:
    """The size, if value_info is taken at its word."""
    is_declared = isinstance(dim, str) and dim.startswith("~") and dim[1:].isdecimal()
    return int(str(dim)[1:]) if is_declared else dim


def _dim(dim: Dim | None) -> Dim | None:
    return None if dim in _PLACEHOLDER_DIMS or (isinstance(dim, int) and dim < 0) else dim


def _proto_type(proto: onnx.TypeProto | None) -> _Inferred:
    if proto is None or not proto.tensor_type.elem_type:
        return None, None
    tensor = proto.tensor_type
    dims = (d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim)
    shape = tuple(map(_dim, dims)) if tensor.HasField("shape") else None
    return ir.DataType(tensor.elem_type), shape


def _hashable(attribute: Any) -> Hashable:
    if isinstance(attribute, int | float | str | bytes):
        return attribute
    if isinstance(attribute, list | tuple):
        return tuple(map(_hashable, attribute))
    if isinstance(attribute, ir.Tensor | ir.serde.TensorProtoTensor) and attribute.size == 1:
        return attribute.dtype, tuple(attribute.numpy().flat)
    return object()  # equal to nothing else


def _indices(fact: Fact) -> np.ndarray | None:
    """Contents that may decide an output's shape."""
    if constants.is_symbolic(fact.data) or fact.data is None:
        return None
    return fact.data if fact.data.size <= _MAX_INDEX_ELEMENTS else None


def _static(shape: Shape | None) -> tuple[int, ...] | None:
    """The shape, if it is fixed and small enough to fold."""
    sizes = tuple(dim for dim in shape or () if isinstance(dim, int))
    return sizes if sizes == shape and math.prod(sizes) <= constants.MAX_ELEMENTS else None


def _fill(data: np.ndarray | None) -> float | None:
    if data is None or constants.is_symbolic(data) or not data.size:
        return None
    first = data.flat[0]
    return float(first) if data.size == 1 or (data == first).all() else None


def broadcast_dims(a: Sequence[Any], b: Sequence[Any]) -> tuple[Dim | None, ...]:
    """The sizes of a broadcast result, with None where they are not known."""
    return spec.broadcast_shape(a, b, key=likely)


def _reshaped(source: Shape | None, target: Sequence[Any], keep_zero: bool) -> tuple[Any, ...]:
    dims = list(target)
    for axis, dim in enumerate(dims):
        if dim == 0 and not keep_zero:
            dims[axis] = source[axis] if source and axis < len(source) else None
    if -1 in dims and source is not None and None not in dims:
        others = Counter(dim for dim in dims if dim != -1)
        rest: list[Any] = [*(Counter(source) - others).elements()]
        divisors: list[Any] = [*(others - Counter(source)).elements()]
        names = [dim for dim in rest if isinstance(dim, str)]
        size = math.prod(dim for dim in rest if isinstance(dim, int))
        if all(isinstance(dim, int) and dim > 0 for dim in divisors):
            if not names:
                dims[dims.index(-1)] = size // math.prod(divisors)
            elif len(names) == 1 and size == math.prod(divisors):
                dims[dims.index(-1)] = names[0]
    return tuple(map(_dim, dims))


class Facts:
    """Filled in topological order: `add_input` and `add_tensor` first, then `add_node`."""

    def __init__(self, opset: int, inputs: Sequence[ir.Value]) -> None:
        self._opset = opset
        self._known: dict[ir.Value | None, Fact] = {None: _ABSENT}
        self._computed: dict[Hashable, list[Fact]] = {}
        self._literals: dict[Hashable, Fact] = {}
        self._inferred: dict[Hashable, list[_Inferred]] = {}
        self._numbers = count()
        self._broadcasts: dict[Dim | None, frozenset[Dim | None]] = {1: frozenset()}
        self.stored: list[Fact] = []
        for value in inputs:
            self.add_input(value, *_tensor_type(value))  # runtimes enforce these

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value not in self._known:  # only the file can tell us about it
            assert value is not None
            self.add_input(value)
        return self._known[value]

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact

    def forget(self, value: ir.Value) -> None:
        """A function's values are new ones in each call."""
        self._known.pop(value, None)

    def add_input(
        self,
        value: ir.Value,
        dtype: ir.DataType | None = None,
        shape: tuple[Dim | None, ...] | None = None,
        sources: Sequence[Fact] = (),
    ) -> None:
        """Record a value whose contents come only at run time."""
        self[value] = self._describe((dtype, shape), value, sources)

    def add_tensor(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """Record a constant, and read it if it is small."""
        shape = tuple(tensor.shape.numpy())
        is_external = isinstance(tensor, ir.ExternalTensor)
        fact = Fact(tensor.dtype, shape, is_constant=True, is_folded=True)
        if tensor.dtype not in _READABLE or not getattr(tensor, "base_dir", True):
            self[value] = fact
            return
        if tensor.size > (_MAX_INDEX_ELEMENTS if is_external else constants.MAX_ELEMENTS):
            self[value] = replace(fact, tensor=tensor)
            self.stored.append(self[value])
            return
        try:
            array = read_array(tensor)
        except ValueError as error:
            raise L2NormError(f"the tensor {value.name!r} is malformed: {error}") from error
        key = (tensor.dtype, shape, array.tobytes())
        if key not in self._literals:
            data = constants.working_array(array, tensor.dtype)
            self._literals[key] = replace(fact, data=data, fill=_fill(data), tensor=tensor)
            self.stored.append(self._literals[key])
        self[value] = self._literals[key]

    def add_node(self, node: ir.Node, attributes: Attributes) -> None:
        """Record the outputs of a node that has no body."""
        inputs = [self[value] for value in node.inputs]
        if node.domain == spec.DOMAIN:
            with naming(node):
                shape_rule, ours = (
                    spec.OPERATORS[node.op_type].output_shapes,
                    attributes_from(node.op_type, attributes),
                )
                shapes = shape_rule([fact.shape for fact in inputs], ours)
                dtype, other = inputs[0].dtype, inputs[-1].dtype
                if node.op_type in spec.COSINES and dtype and other:
                    dtype = ir.DataType(spec.cosine_type(dtype, other))
            for output, shape in zip(node.outputs, shapes, strict=True):
                self.add_input(output, dtype, shape, inputs)
        elif node.domain:
            return
        elif node.op_type == "Constant":
            self._add_constant(node.outputs[0], attributes)
        elif self.is_copy(node) and inputs[0].shape is not None:
            self[node.outputs[0]] = inputs[0]
        else:
            settings = tuple((name, _hashable(value)) for name, value in attributes.items())
            operation = (node.op_type, settings, len(node.outputs))
            key = object() if node.op_type.startswith(_RANDOM_PREFIXES) else (operation, *inputs)
            if key not in self._computed:
                types = self._infer(operation, node, attributes, inputs)
                sources = () if node.op_type in _FIX_THE_RANK else inputs
                self._computed[key] = [
                    _fold(
                        node.op_type, attributes, inputs, self._describe(inferred, output, sources)
                    )
                    for inferred, output in zip(types, node.outputs, strict=True)
                ]
                if node.op_type == "Expand":
                    self._note_broadcast(inputs[0], inputs[1], self._computed[key][0])
            self._known.update(zip(node.outputs, self._computed[key], strict=True))

    def broadcast_from(self, dim: Dim | None) -> frozenset[Dim | None]:
        """The sizes other than 1 that were broadcast together to make this one."""
        return self._broadcasts.get(likely(dim), frozenset({likely(dim)}))

    def _note_broadcast(self, source: Fact, target: Fact, result: Fact) -> None:
        """Of two variable sizes either may be 1, so an Expand's result gets a name of its own."""
        if source.shape is None or target.data is None or result.shape is None:
            return
        shapes = source.shape, target.data.ravel().tolist(), result.shape
        for a, b, dim in zip(*map(reversed, shapes), strict=False):
            if isinstance(likely(dim), str) and dim not in (a, b) and b is not None:
                self._broadcasts[dim] = self.broadcast_from(a) | self.broadcast_from(b)

    def is_copy(self, node: ir.Node) -> bool:
        """Whether a standard node is an Identity, or the Slice that exporters write for `x[:]`."""
        if node.op_type != "Slice" or len(node.inputs) < 3:
            return node.op_type == "Identity"
        starts, ends, *rest = (self[value].ints for value in node.inputs[1:])
        steps = rest[1] if len(rest) == 2 and node.inputs[4] is not None else [1]
        if not (starts and ends and steps) or any(starts) or set(steps) != {1}:
            return False
        sizes = (dim for dim in self[node.inputs[0]].shape or () if isinstance(dim, int))
        return min(ends) >= max((_OPEN_END, *sizes))

    def _add_constant(self, value: ir.Value, attributes: Attributes) -> None:
        name = next(iter(attributes), "")
        if name.startswith(("value_float", "value_int")):
            dtype = np.float32 if name.startswith("value_float") else np.int64
            self.add_tensor(value, ir.Tensor(np.array(attributes[name], dtype)))
        elif name == "value":
            self.add_tensor(value, attributes[name])
        else:
            self.add_input(value)

    def _describe(self, inferred: _Inferred, value: ir.Value, sources: Sequence[Fact]) -> Fact:
        """What was inferred from `sources`, with its gaps filled from the file."""
        dtype, shape = inferred
        declared_dtype, declared = _tensor_type(value)
        is_doubtful = shape is None or any(source.is_rank_doubtful for source in sources)
        if shape is None:
            if declared is None:
                return Fact(dtype or declared_dtype)
            shape = (None,) * len(declared)
        if declared is None or len(declared) != len(shape):
            declared = (None,) * len(shape)
        named = tuple(map(self._name_dim, shape, declared))
        return Fact(dtype or declared_dtype, named, is_rank_doubtful=is_doubtful)

    def _name_dim(self, inferred: Dim | None, declared: Dim | None) -> Dim:
        if is_unnamed(inferred) and declared is not None:
            return f"~{declared}" if isinstance(declared, int) else declared
        return f"#{next(self._numbers)}" if inferred is None else inferred

    def _infer(
        self, operation: Hashable, node: ir.Node, attributes: Attributes, inputs: Sequence[Fact]
    ) -> list[_Inferred]:
        signature = [
            (fact is _ABSENT, fact.dtype, fact.shape, None if data is None else data.tobytes())
            for fact, data in zip(inputs, map(_indices, inputs), strict=True)
        ]
        key = (operation, *signature)
        if key not in self._inferred:
            self._inferred[key] = self._ask_onnx(node, attributes, inputs)
        types = self._inferred[key]
        position = _SHAPE_INPUT.get(node.op_type, len(inputs))
        if position >= len(inputs) or (target := _elements(inputs[position])) is None:
            return types
        # ONNX does not follow named sizes through Shape, Gather and Concat; we do.
        source, dims = inputs[0].shape, target.ravel().tolist()
        if node.op_type == "Reshape":
            return [(inputs[0].dtype, _reshaped(source, dims, attributes.get("allowzero", False)))]
        if node.op_type == "Expand":
            return [(inputs[0].dtype, None if source is None else broadcast_dims(source, dims))]
        if node.op_type == "Tile":
            if source is None or len(source) != len(dims) or str not in map(type, dims):
                return types
            sizes = (
                n if size == 1 else size if n == 1 else None
                for size, n in zip(source, dims, strict=True)
            )
            return [(inputs[0].dtype, tuple(sizes))]
        return [(types[0][0], tuple(dims))]

    def _ask_onnx(
        self, node: ir.Node, attributes: Attributes, inputs: Sequence[Fact]
    ) -> list[_Inferred]:
        unknown: list[_Inferred] = [(None, None)] * len(node.outputs)
        schema = _schema(node.op_type, self._opset)
        present = {f"in{index}": fact for index, fact in enumerate(inputs) if fact is not _ABSENT}
        if schema is None:
            return unknown
        if not all(fact.dtype for fact in present.values()):
            return [(_output_dtype(schema, attributes, inputs), None), *unknown[1:]]
        proto = onnx.NodeProto(
            op_type=node.op_type,
            input=["" if fact is _ABSENT else f"in{index}" for index, fact in enumerate(inputs)],
            output=[f"out{index}" if out.name else "" for index, out in enumerate(node.outputs)],
        )
        for name, value in attributes.items():
            attribute = ir.Attr(name, node.attributes[name].type, value)
            ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
        types, data = {}, {}
        for name, fact in present.items():
            assert fact.dtype is not None
            types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, fact.shape)
            if (array := _indices(fact)) is not None:
                with np.errstate(all="ignore"):
                    data[name] = onnx.numpy_helper.from_array(array.astype(fact.dtype.numpy()))
        imports = [onnx.OperatorSetIdProto(version=self._opset)]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return unknown
        return [_proto_type(found.get(name)) for name in proto.output]


def _output_dtype(
    schema: onnx.defs.OpSchema, attributes: Attributes, inputs: Sequence[Fact]
) -> ir.DataType | None:
    """After an unknown operator, a type is known again from any input that must share it."""
    if schema.name == "Cast":
        return ir.DataType(attributes["to"])
    formal = [parameter.type_str for parameter in schema.inputs]
    for index, fact in enumerate(inputs):
        if fact.dtype and formal[min(index, len(formal) - 1)] == schema.outputs[0].type_str:
            return fact.dtype
    return None


def _elements(fact: Fact) -> np.ndarray | None:
    """The contents, or placeholders for them if this may be part of a shape."""
    if fact.data is None and fact.dtype in (ir.DataType.INT32, ir.DataType.INT64):
        shape = _static(fact.shape)
        if shape is not None and math.prod(shape) <= _MAX_INDEX_ELEMENTS:
            return np.full(shape, None)
    return fact.data


def _operand(fact: Fact, result: ir.DataType) -> np.ndarray | None:
    """The contents, rounded to 16 bits if a node widens them. Tiny epsilons are not rounded."""
    if fact.data is None or fact.dtype not in _HALVES or result in _HALVES:
        return _elements(fact)
    held = constants.rounded(fact.data, fact.dtype)
    return np.where(np.abs(held) < np.finfo(np.float16).smallest_normal, fact.data, held)


def _fold(op_type: str, attributes: Attributes, inputs: Sequence[Fact], result: Fact) -> Fact:
    """Add a node's contents to its result's type and shape."""
    if not inputs or op_type.startswith(_RANDOM_PREFIXES):
        return result
    if op_type == "Shape":
        part = slice(attributes.get("start") or None, attributes.get("end"))
        source = inputs[0].shape
        data = None if source is None else constants.shape_array(source[part])
        whole = inputs[0] if part == slice(None) else None
        is_known = not constants.is_symbolic(data)
        result = replace(result, is_constant=is_known, is_folded=is_known)
        return replace(result, data=data, fill=_fill(data), shape_of=whole)
    operands = inputs[: 1 if op_type == "CastLike" else None]
    is_constant = all(fact.is_constant for fact in operands)
    is_folded = op_type != "DequantizeLinear" and all(
        fact.is_folded if op_type in constants.REARRANGING else fact.is_normalised_at_load
        for fact in operands
    )
    data = fill = None
    if op_type in constants.FOLDABLE and result.dtype in _READABLE:
        if (shape := _static(result.shape)) is not None:
            arrays = [_operand(fact, result.dtype) for fact in inputs]
            data = constants.evaluate(op_type, arrays, attributes, result.dtype, shape)
        elif op_type == "ConstantOfShape" or inputs[0].fill is not None:
            fills = [None if fact.fill is None else np.array(fact.fill) for fact in inputs]
            if result.dtype.is_floating_point():
                fill = _fill(constants.evaluate(op_type, fills, attributes, result.dtype, None))
    if data is not None:
        fill, is_constant = _fill(data), is_constant or not constants.is_symbolic(data)
    return replace(result, data=data, fill=fill, is_constant=is_constant, is_folded=is_folded)
