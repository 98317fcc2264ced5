"""A traced graph as an ONNX model."""

import functools
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import fx

from l2norm.errors import L2NormError
from l2norm.torch.onnx_translations import TRANSLATIONS
from l2norm.training.step import batch_checks, faster, lowering

aten = torch.ops.aten
_COPIES = {op.default for op in (aten.alias, aten.clone, aten.detach, aten._to_copy)}


class UntranslatableError(L2NormError):
    """An operator has no ONNX form."""


def translate(graph: fx.GraphModule) -> ir.Model:
    """Node for node, with one input and output for each of the graph's. Uses the graph up."""
    _drop_copies(graph.graph)
    constants = _constants_to_inputs(graph)
    try:
        model = lowering.lower(
            graph, TRANSLATIONS | faster.TRANSLATIONS | batch_checks.TRANSLATIONS
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n\n")[0]
        used = graph.meta["places"].items()
        place = next((place for name, place in used if f"{name}]" in str(error)), "")
        raise UntranslatableError(f"PyTorch cannot export the model{place}: {cause}") from error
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


def _simplify_cast(node: ir.Node) -> None:
    source, like = node.inputs[0], node.inputs[-1]
    assert source is not None
    assert like is not None
    dtype = node.attributes.get_int("to") if node.op_type == "Cast" else like.dtype
    if dtype is None:
        return
    node.resize_inputs(1)
    node.attributes.clear()
    node.op_type = "Identity" if source.dtype == dtype else "Cast"
    if node.op_type == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))
