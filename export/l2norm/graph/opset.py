"""A model's opset and IR version, and the changes to them that make room for our nodes."""

from collections.abc import Callable
from functools import cache

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import tensors
from l2norm.graph.nodes import all_graphs, all_nodes, node_name, opset_imports

MIN_OPSET = 13  # the oldest in which we write standard operators
# A function needs CastLike to serve any type. Functions came in the same release of ONNX.
FUNCTION_OPSET = 15
_FUNCTION_IR_VERSION = 8


def standard_opset(model: ir.Model) -> int:
    """The model's version of the standard operators."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", FUNCTION_OPSET))


def _import_everywhere(model: ir.Model, opset: int) -> None:
    """Safe for functions: ONNX lets one import another opset only if its operators are the same."""
    for imports in opset_imports(model):
        imports["ai.onnx" if "ai.onnx" in imports else ""] = opset


def allow_functions(model: ir.Model) -> None:
    """Raise the IR version to one that has local functions."""
    if model.ir_version < 4:
        # IR 3 had to list weights as inputs. From IR 4 on, that would make them overridable.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, _FUNCTION_IR_VERSION)


def inline(model: ir.Model, is_chosen: Callable[[ir.Function], bool]) -> None:
    """Replace the calls of these functions with their bodies."""
    _import_everywhere(model, standard_opset(model))
    try:
        InlinePass(is_chosen)(model)
    except (ValueError, RuntimeError) as error:
        raise L2NormError(f"a local function cannot be inlined: {str(error)[:200]!r}") from error


def without_calls(model: ir.Model) -> ir.Model:
    """Inlines the functions that hold our nodes, so that each call has its own. In place."""

    @cache
    def holds_ours(function: ir.Function) -> bool:
        nodes = list(function.all_nodes())
        callees = (model.functions.get(node.op_identifier()) for node in nodes)
        return any(node.domain == spec.DOMAIN for node in nodes) or any(
            holds_ours(callee) for callee in callees if callee is not None
        )

    if any(node.domain == spec.DOMAIN for f in model.functions.values() for node in f.all_nodes()):
        inline(model, holds_ours)
        for never_called in list(filter(holds_ours, model.functions.values())):
            del model.functions[never_called.identifier()]
    return model


def raise_opset(model: ir.Model, least: int) -> None:
    """Give the model and its functions one opset, no older than `least`, which is 13 to 15."""
    opset = standard_opset(model)
    if opset < MIN_OPSET:
        _convert_to_min_opset(model, opset)
    # From 13 to 15, operators only gain types and attributes, except BatchNormalization.
    if opset < 14 <= least:
        for node in all_nodes(model):
            if node.op_type == "BatchNormalization" and len(node.outputs) > 1:
                _declare_training_mode(node)
    _import_everywhere(model, max(opset, least))


def _declare_training_mode(node: ir.Node) -> None:
    """Before opset 14, a BatchNormalization is in training mode if it has further outputs."""
    if any(output.uses() or output.is_graph_output() for output in node.outputs[3:]):
        raise L2NormError(
            f"the BatchNormalization {node_name(node)!r} gives its batch's statistics, which "
            f"opset {FUNCTION_OPSET} cannot do: export the model in evaluation mode"
        )
    if any(output.name for output in node.outputs[1:]):
        node.attributes.add(ir.AttrInt64("training_mode", 1))
    node.resize_outputs(3 if "training_mode" in node.attributes else 1)


def _convert_to_min_opset(model: ir.Model, opset: int) -> None:
    # ONNX's converter drops functions and metadata, and would copy the weights.
    inline(model, lambda function: function.domain != spec.DOMAIN)
    weights: dict[str, ir.TensorProtocol] = {}
    slots = list(tensors.tensor_slots(model))
    for tensor, replace in slots:
        if tensors.is_weight(tensor) or (
            isinstance(tensor, ir.ExternalTensor) and not tensor.base_dir
        ):
            weights[key := str(len(weights))] = tensor
            replace(tensors.external_like(tensor, key, 0))
        else:
            replace(tensors.read_tensor(tensor))
    try:
        skeleton = ir.serde.serialize_model(model)
        converted = onnx.version_converter.convert_version(skeleton, MIN_OPSET)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise L2NormError(
            f"ONNX cannot convert the model from opset {opset}, which is too old for the operator: "
            f"{str(error)[-200:]!r}"
        ) from error
    finally:
        for tensor, replace in slots:
            replace(tensor)
    raised = ir.serde.deserialize_model(converted)
    for tensor, replace in list(tensors.tensor_slots(raised)):
        if isinstance(tensor, ir.ExternalTensor):
            replace(weights[str(tensor.location)])
    if opset == 10:
        _keep_resize_rounding(raised)
    _copy_metadata(model, raised)
    model.graph = raised.graph


def _keep_resize_rounding(model: ir.Model) -> None:
    """Opset 10's nearest Resize rounds up where it shrinks. The converter always rounds down."""
    for node in all_nodes(model):
        if node.op_type != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        scales = ir.convenience.get_const_tensor(node.inputs[2]) if node.inputs[2] else None
        if scales is None or scales.numpy().min() < 1 < scales.numpy().max():
            raise L2NormError(
                f"the nearest Resize {node_name(node)!r} may round otherwise once opset 10 is "
                "raised, as the operator needs: export in opset 11 or later"
            )
        if scales.numpy().min() < 1:
            node.attributes.add(ir.AttrString("nearest_mode", "ceil"))


def _copy_metadata(source: ir.Model, target: ir.Model) -> None:
    def annotated(model: ir.Model) -> dict[tuple[str, str | None], ir.Graph | ir.Node | ir.Value]:
        graphs, nodes = all_graphs(model), [node for node in all_nodes(model) if node.outputs]
        values = [v for g in graphs for v in (*g.inputs, *g.outputs, *g.initializers.values())]
        return {
            **{("graph", graph.name): graph for graph in graphs[::-1]},
            **{("node", node.outputs[0].name): node for node in nodes},
            **{("value", value.name): value for value in values},
        }

    originals = annotated(source)
    for key, item in annotated(target).items():
        if key in originals:
            item.metadata_props.update(originals[key].metadata_props)
            item.doc_string = originals[key].doc_string
            if isinstance(item, ir.Value) and isinstance(original := originals[key], ir.Value):
                item.type, item.shape = original.type or item.type, original.shape or item.shape
