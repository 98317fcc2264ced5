"""From `onnx.ModelProto` to onnx-ir's model and back, with nothing lost on the way."""

from collections.abc import Iterator
from contextlib import ExitStack

import onnx
import onnx_ir as ir

from l2norm.errors import L2NormError, first_cause
from l2norm.graph.checks import check_model, check_size
from l2norm.graph.renamed import set_aside

# onnx-ir cannot hold a map type, so it is given an opaque type whose name spells the real one.
_DISGUISE = "ai.l2norm.type"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """A checked model that shares the proto's weights."""
    if not isinstance(proto, onnx.ModelProto):
        raise L2NormError(f"expected an onnx.ModelProto, got {type(proto).__name__}")
    if not proto.HasField("graph") or not proto.opset_import:
        raise L2NormError("it has no graph or no opset, so it is truncated or not an ONNX model")
    check_size(len(proto.graph.node), 0)
    has_sparse = any(getattr(scope, "sparse_initializer", ()) for scope in _scopes(proto))
    if proto.training_info or has_sparse:
        raise L2NormError("it has sparse initializers or training_info, which would be lost")
    with ExitStack() as undo:
        for kind in filter(_holds_map, _types(proto)):
            kind.opaque_type.name, kind.opaque_type.domain = (
                kind.SerializeToString().hex(),
                _DISGUISE,
            )
            undo.callback(_unmask, kind)
        try:
            model = ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            cause = str(first_cause(error))[:200]
            raise L2NormError(f"it is not a valid ONNX model: {cause!r}") from error
    set_aside(model)
    check_model(model)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Use this for a model that came from `from_proto` or `load_model`: it restores map types."""
    proto = ir.serde.serialize_model(model)
    for kind in _types(proto):
        if kind.opaque_type.domain == _DISGUISE:
            _unmask(kind)
    return proto


def _unmask(kind: onnx.TypeProto) -> None:
    kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _holds_map(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, field).elem_type)
    return field == "map_type"


def _scopes(proto: onnx.ModelProto) -> list[onnx.GraphProto | onnx.FunctionProto]:
    """The main graph, the functions and every body in them."""
    scopes: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    for scope in scopes:
        scopes.extend(a.g for node in scope.node for a in node.attribute if a.type == a.GRAPH)
    return scopes


def _types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for scope in _scopes(proto):
        ends = (*scope.input, *scope.output) if isinstance(scope, onnx.GraphProto) else ()
        yield from (value.type for value in (*ends, *scope.value_info))
        yield from (a.tp for node in scope.node for a in node.attribute if a.type == a.TYPE_PROTO)
