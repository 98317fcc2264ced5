"""A traced graph as an ONNX model."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import version_converter
from torch import fx

from l2norm.errors import L2NormError
from l2norm.exporter import places
from l2norm.ort.oldest import MAX_IR_VERSION
from l2norm.torch import internals
from l2norm.torch.onnx_translations import TRANSLATIONS
from l2norm.training.step import batch_checks

Table = Mapping[Any, Callable[..., Any]]
aten = torch.ops.aten
_OPSET = 20
_COPIES = {op.default for op in (aten.alias, aten.clone, aten.detach, aten._to_copy)}


class UntranslatableError(L2NormError):
    """An operator has no ONNX form."""


@functools.cache
def _registry() -> Any:
    registry = internals.onnx_registry(_OPSET)
    for table in TRANSLATIONS, batch_checks.TRANSLATIONS:
        for operator, function in table.items():
            registry.register_op(operator, function)
    return registry


@functools.cache
def decompositions() -> Table:
    """What a trace needs, so that it holds only operators that have a translation."""
    table = internals.onnx_decompositions(_registry())
    return {op: function for op, function in table.items() if not internals.schema(op).is_mutable}


def _mixes_types(node: fx.Node) -> bool:
    def type_of(operand: Any) -> torch.dtype | None:
        value = operand.meta["val"] if isinstance(operand, fx.Node) else operand
        return torch.float32 if isinstance(value, float) else getattr(value, "dtype", None)

    result, operands = type_of(node), (*node.args, *node.kwargs.values())
    return not (result and result.is_floating_point and set(map(type_of, operands)) == {result})


def translate(graph: fx.GraphModule) -> ir.Model:
    """Node for node, with one input and output for each of the graph's. Uses the graph up."""
    _drop_copies(graph.graph)
    constants = _constants_to_inputs(graph)
    model = ir.Model(ir.Graph([], [], nodes=[], name="main_graph"), ir_version=MAX_IR_VERSION)
    with places.blamed("PyTorch cannot export the model"):
        internals.promote_types(graph, _mixes_types)
    try:
        internals.translate_into(model, graph.graph, _registry())
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n\n")[0]
        if missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)", cause):
            cause = f"{missing[1]} has no ONNX form"
        used, failed = graph.meta["places"].items(), str(error).replace("_backward.", ".")
        place = next((place for name, place in used if f"{name}]" in failed), "")
        raise UntranslatableError(f"PyTorch cannot export the model{place}: {cause}") from error
    version_converter.convert_version(model, _OPSET)
    for value in [value for value in model.graph.inputs if value.name in constants]:
        model.graph.inputs.remove(value)
        tensor = constants[str(value.name)].detach()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        value.const_value = ir.tensor(tensor.contiguous(), name=value.name)
        model.graph.register_initializer(value)
    for node in model.graph:
        node.metadata_props.clear()
    batch_checks.name_for_causes(model)
    return model


def _drop_copies(graph: fx.Graph) -> None:
    """With nothing changed in place, a copy is as good as its original."""
    for node in graph.nodes:
        if node.target in _COPIES:
            source = node.all_input_nodes[0]
            if source.meta["val"].dtype == node.meta["val"].dtype:
                node.replace_all_uses_with(source)
                graph.erase_node(node)


def _constants_to_inputs(graph: fx.GraphModule) -> dict[str, torch.Tensor]:
    constants = {}
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, str(node.target))
        if not isinstance(constant, torch.Tensor):
            raise UntranslatableError(f"a step cannot hold a {type(constant).__name__}")
        with graph.graph.inserting_before(node):
            placeholder = graph.graph.placeholder(node.name)
        constants[placeholder.name] = constant
        placeholder.meta = node.meta
        node.replace_all_uses_with(placeholder)
        graph.graph.erase_node(node)
    return constants


def name(
    model: ir.Model, inputs: Sequence[str], outputs: Sequence[str], sizes: Mapping[str, str]
) -> None:
    """Name the inputs, the outputs and the variable sizes. `sizes` is by the tracer's symbol."""

    @functools.cache
    def spelled(expression: str) -> ir.SymbolicDim:
        return ir.SymbolicDim(re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), expression))

    passes.OutputFixPass()(model)  # Each output needs a value of its own.
    graph = model.graph
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape and not value.shape.is_static():
            value.shape = ir.Shape(
                [dim if isinstance(dim, int) else spelled(str(dim)) for dim in value.shape]
            )
    for value, given in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = given
    passes.NameFixPass()(model)  # A weight may be called what a value inside the graph is.


def tidy(model: ir.Model) -> None:
    """Drop what does nothing. ONNX Runtime folds the constants as it loads the file."""
    for node in model.graph:
        if node.op_type in ("Cast", "CastLike"):
            _simplify_cast(node)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)


def _element_type(value: ir.Value) -> int | None:
    """Values inside a translation have none, and ONNX Runtime warns of each constant CastLike."""
    node = value.producer()
    if value.dtype is not None or node is None or node.domain:
        return value.dtype
    if node.op_type == "Cast":
        return node.attributes.get_int("to")
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return constant.dtype
    schema = onnx.defs.get_schema(node.op_type, _OPSET)
    for formal, operand in zip(schema.inputs, node.inputs, strict=False):
        if operand and value.index() == 0 and formal.type_str == schema.outputs[0].type_str:
            return _element_type(operand)
    return None


def _simplify_cast(node: ir.Node) -> None:
    source, like = node.inputs[0], node.inputs[-1]
    assert source is not None
    assert like is not None
    dtype = node.attributes.get_int("to") if node.op_type == "Cast" else _element_type(like)
    if dtype is None:
        return
    node.resize_inputs(1)
    node.attributes.clear()
    node.op_type = "Identity" if source.dtype == dtype else "Cast"
    if node.op_type == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))
