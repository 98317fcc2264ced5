"""The ways in which a node can enter TensorRT, and the model that a choice among them gives."""

from enum import Enum
from pathlib import Path

import onnx_ir as ir

from l2norm import graph, spec
from l2norm.graph.functions import complete_attributes
from l2norm.graph.nodes import node_dtype, read_attributes
from l2norm.graph.opset import without_calls
from l2norm.graph.unfusion import expand_nodes
from l2norm.trt.fields import CHANNELS_LAST_NAMESPACE
from l2norm.trt.formats import is_on_channels
from l2norm.trt.installation import is_rtx
from l2norm.trt.standard_layers import StandardLayers, ThreeSums, needs_unit


class Route(Enum):
    """In order of preference."""

    STANDARD = "standard layers"
    THREE_SUMS = "standard layers with three sums"
    PLUGIN = "the plugin"
    CHANNELS_LAST = "the channels-last plugin"

    @property
    def is_plugin(self) -> bool:
        return self not in _FORMS


_FORMS = {Route.STANDARD: StandardLayers, Route.THREE_SUMS: ThreeSums}

Plan = tuple[Route, ...]  # the route of each of our nodes


def to_standard_layers(model: ir.Model) -> graph.Report:
    """Write each of our nodes as standard layers, in place."""
    return expand_nodes(without_calls(model), lambda _: StandardLayers)


def plans(path: Path, plugin: bool | None) -> list[Plan]:
    """At most one for each route, in their order. A node that cannot take it takes the nearest.

    `plugin` is as for `build_engine`. An operator with no CUDA kernel always takes standard layers.
    """
    options = [_routes(node, plugin) for node in graph.our_nodes(_load(path))]
    each = (tuple(_nearest(route, routes) for routes in options) for route in Route)
    return list(dict.fromkeys(each))


def model_for(path: Path, plan: Plan) -> bytes:
    """Without its external weights, and without our functions.

    So a node that stays is a plugin layer or an error. Before 10.7, its function would win.
    """
    model = _load(path)
    for node, route in zip(graph.our_nodes(model), plan, strict=True):
        complete_attributes(node)  # The parser warns of each that a plugin's node omits.
        namespace = CHANNELS_LAST_NAMESPACE if route is Route.CHANNELS_LAST else spec.DOMAIN
        node.attributes.add(ir.AttrString("plugin_namespace", namespace))
    forms = map(_FORMS.get, plan)
    expand_nodes(model, lambda _: next(forms))
    return ir.to_proto(model).SerializeToString()


def _load(path: Path) -> ir.Model:
    return without_calls(ir.load(path, format="protobuf"))


def _nearest(route: Route, routes: list[Route]) -> Route:
    plainer = Route.PLUGIN if route.is_plugin else Route.STANDARD
    return next(each for each in (route, plainer, *routes) if each in routes)


def _routes(node: ir.Node, plugin: bool | None) -> list[Route]:
    if plugin is False or node.op_type not in spec.CUDA_OPERATORS:
        return _standard_routes(node)
    return _plugin_routes(node) if plugin else _standard_routes(node) + _plugin_routes(node)


def _shape(node: ir.Node) -> ir.Shape | None:
    return next((v.shape for v in (*node.inputs[:1], *node.outputs[:1]) if v and v.shape), None)


def _standard_routes(node: ir.Node) -> list[Route]:
    shape = _shape(node)
    is_on_last_axis = {-1, len(shape or ()) - 1}.intersection(read_attributes(node).axes)
    if needs_unit(node) and not is_on_last_axis:
        return [Route.STANDARD, Route.THREE_SUMS]
    return [Route.STANDARD]


def _plugin_routes(node: ir.Node) -> list[Route]:
    """TensorRT times the formats that the plugin offers, but TensorRT-RTX takes the linear one."""
    rank = len(_shape(node) or ()) or None
    # It has no unpadded channels-last format for these.
    has_format = (node_dtype(node), rank) != (ir.DataType.FLOAT16, 5)
    has_format &= node_dtype(node) != ir.DataType.BFLOAT16
    if is_rtx() and has_format and is_on_channels(read_attributes(node).axes, rank):
        return [Route.PLUGIN, Route.CHANNELS_LAST]
    return [Route.PLUGIN]
