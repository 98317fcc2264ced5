"""A trace as an ONNX model, through `torch.onnx.export`."""

import functools
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as kinds

from l2norm.errors import L2NormError, first_cause
from l2norm.graph.nodes import all_values
from l2norm.ort.oldest import MAX_IR_VERSION
from l2norm.torch import internals, onnx_translations
from l2norm.training.step import batch_checks, casts, data_sizes, linear
from l2norm.training.step.progress import muted

PLACE = "place"  # the key in a node's `meta` of the model's line
_OPSET = 20
_TRANSLATIONS = {
    **onnx_translations.TRANSLATIONS,
    **batch_checks.TRANSLATIONS,
    **data_sizes.TRANSLATIONS,
    **linear.TRANSLATIONS,
}


class UntranslatableError(L2NormError):
    """An operator has no ONNX form."""


def translate(graph: fx.GraphModule) -> ir.Model:
    """With one input and output for each of the graph's. Uses the graph up."""
    constants = _constants_to_inputs(graph)
    try:
        with _silence():
            program: Any = torch.onnx.export(
                _as_program(graph),
                opset_version=_OPSET,
                custom_translation_table=dict(_TRANSLATIONS),
                optimize=False,
                verbose=False,
            )
    except Exception as error:  # Its stages share no narrower base.
        raise _explained(error) from error
    model: ir.Model = program.model
    model.ir_version = MAX_IR_VERSION
    for value, tensor in zip(model.graph.inputs[::-1], constants[::-1], strict=False):
        model.graph.inputs.remove(value)
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        value.const_value = ir.tensor(real.detach().contiguous(), name=value.name)
        model.graph.register_initializer(value)
    casts.simplify(model.graph)
    _drop_identities(model.graph)
    _forget_pytorch(model)
    return model


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter warns of its own details, which no user can change."""
    level = logging.CRITICAL
    with warnings.catch_warnings(), muted("torch", level), muted("torch.onnx", level):
        warnings.simplefilter("ignore")
        yield


def _as_program(graph: fx.GraphModule) -> ExportedProgram:
    """`torch.export` would give the sizes new variables, and keep what it assumes to itself."""
    inputs = graph.graph.find_nodes(op="placeholder")
    outputs: Any = graph.graph.output_node().args[0]
    graph.graph.output_node().args = (tuple(outputs),)
    signature = kinds.ExportGraphSignature(
        [
            kinds.InputSpec(kinds.InputKind.USER_INPUT, kinds.TensorArgument(node.name), None)
            for node in inputs
        ],
        [
            kinds.OutputSpec(kinds.OutputKind.USER_OUTPUT, kinds.TensorArgument(node.name), None)
            for node in outputs
        ],
    )
    takes, gives = map(internals.tree_structure, ((tuple(inputs), {}), tuple(outputs)))
    call = ModuleCallEntry("", ModuleCallSignature([], [], takes, gives))
    return ExportedProgram(torch.nn.Module(), graph.graph, signature, {}, {}, [call])


def _explained(error: BaseException) -> UntranslatableError:
    cause = first_cause(error)
    text = str(cause).strip().split("\n")[0] or type(cause).__name__
    if missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)", text):
        text = f"{missing[1]} has no ONNX form"
    return UntranslatableError(
        f"PyTorch cannot export the call{_place_of_failure(error)}: {text}. Write that line with "
        "other operators, or compute it before the step and pass it as an input"
    )


def _place_of_failure(error: BaseException | None) -> str:
    """The exporter's errors do not hold the node that it was at, but their frames do."""
    if error is None:
        return ""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    variables = (value for frame, _ in frames for value in frame.f_locals.values())
    own = (_place(node) for node in variables if isinstance(node, fx.Node))
    return _place_of_failure(error.__cause__) or next(filter(None, own), "")


def _place(node: fx.Node | None) -> str:
    place = (node and node.meta.get("stack_trace")) or ""
    return place if place.startswith((" at ", " in ")) else ""


def _constants_to_inputs(graph: fx.GraphModule) -> list[torch.Tensor]:
    constants, last = [], graph.graph.find_nodes(op="placeholder")[-1]
    for node in graph.graph.find_nodes(op="get_attr"):
        constants.append(constant := getattr(graph, str(node.target)))
        if not isinstance(constant, torch.Tensor):
            raise UntranslatableError(
                f"a step cannot hold the {type(constant).__name__}{_place(next(iter(node.users)))}"
                ": write that line with plain operators on tensors"
            )
        fake = last.meta["val"].fake_mode.from_tensor(constant.detach())
        with graph.graph.inserting_after(last):
            last = graph.graph.placeholder(f"constant_{len(constants)}")
        last.meta["val"] = fake
        node.replace_all_uses_with(last)
        graph.graph.erase_node(node)
    return constants


def _drop_identities(graph: ir.Graph) -> None:
    """onnx-ir's pass would move a shape that is only assumed onto the value that is checked."""
    for node in graph:
        if node.op_type == "Identity" and (source := node.inputs[0]) is not None:
            node.outputs[0].replace_all_uses_with(source, replace_graph_outputs=True)
            source.type = source.type or node.outputs[0].type
            source.shape = node.outputs[0].shape if source.shape is None else source.shape
            graph.remove(node, safe=True)


def _forget_pytorch(model: ir.Model) -> None:
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.meta[PLACE] = _place(node.meta.pop("node", None))
        node.metadata_props.clear()
    for value in all_values(model):
        value.metadata_props.clear()


def name(
    model: ir.Model, inputs: Sequence[str], outputs: Sequence[str], sizes: Mapping[str, str]
) -> None:
    """Name the inputs, the outputs and the variable sizes. `sizes` is by the tracer's symbol."""

    @functools.cache
    def spelled(expression: str) -> ir.SymbolicDim:
        return ir.SymbolicDim(re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), expression))

    passes.OutputFixPass()(model)  # Each output needs a value of its own.
    graph = model.graph
    for value in all_values(model):
        if value.shape and not value.shape.is_static():
            value.shape = ir.Shape(
                [dim if isinstance(dim, int) else spelled(str(dim)) for dim in value.shape]
            )
    for value, given in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = given
    passes.NameFixPass()(model)  # A weight may be called what a value inside the graph is.


def tidy(model: ir.Model) -> None:
    """Drop what does nothing. ONNX Runtime folds the constants as it loads the file."""
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)
