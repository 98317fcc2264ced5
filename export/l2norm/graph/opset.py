"""Changes that make room for our nodes: raising an old opset, and inlining functions."""

from collections.abc import Callable

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import tensors
from l2norm.graph.fallback import MIN_OPSET, import_standard_ops, standard_opset
from l2norm.graph.nodes import all_graphs, all_nodes, node_name


def inline(model: ir.Model, is_chosen: Callable[[ir.Function], bool]) -> None:
    """Replace the calls of these functions with their bodies."""
    import_standard_ops(model)
    try:
        InlinePass(is_chosen)(model)
    except (ValueError, RuntimeError) as error:
        raise L2NormError(f"a local function cannot be inlined: {str(error)[:200]!r}") from error


def raise_opset(model: ir.Model) -> str:
    """Convert in place, and return a note for the report."""
    opset = standard_opset(model)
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
            f"ONNX cannot convert the model from opset {opset} to {MIN_OPSET}, "
            f"which the operator needs: {str(error)[-200:]!r}"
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
    return f"Raised the opset from {opset} to {MIN_OPSET}."


def _keep_resize_rounding(model: ir.Model) -> None:
    """Opset 10's nearest Resize rounds up where it shrinks. The converter always rounds down."""
    for node in all_nodes(model):
        if node.op_type != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        scales = ir.convenience.get_const_tensor(node.inputs[2]) if node.inputs[2] else None
        if scales is None or scales.numpy().min() < 1 < scales.numpy().max():
            raise L2NormError(
                f"the nearest Resize {node_name(node)!r} may round otherwise once opset 10 is "
                f"raised to {MIN_OPSET}, which the operator needs: export in opset 11 or later"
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
