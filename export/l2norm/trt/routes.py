"""The ways in which a node can enter TensorRT, and the model that a choice among them gives."""

from collections.abc import Hashable, Sequence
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


class Routes:
    """Sorts a file's nodes into kinds. Nodes of a kind, as in repeated blocks, share a route.

    `plugin` is as for `build_engine`. An operator with no CUDA kernel always takes standard layers.
    """

    def __init__(self, path: Path, plugin: bool | None) -> None:
        self._path = path
        self._kinds: list[int] = []  # of each node
        self.options: list[list[Route]] = []  # of each kind
        numbers: dict[Hashable, int] = {}
        for node in graph.our_nodes(self._load()):
            self._kinds.append(number := numbers.setdefault(_kind(node), len(numbers)))
            if number == len(self.options):
                may_be_plugin = plugin is not False and node.op_type in spec.CUDA_OPERATORS
                routes = _plugin_routes(node) if may_be_plugin else []
                is_forced = plugin and may_be_plugin
                self.options.append(routes if is_forced else _standard_routes(node) + routes)

    def of_nodes(self, plan: Sequence[Route]) -> list[Route]:
        """From a route for each kind to a route for each node."""
        return [plan[kind] for kind in self._kinds]

    def model(self, plan: Sequence[Route]) -> bytes:
        """Without its external weights, and without our functions.

        So a node that stays is a plugin layer or an error. Before 10.7, its function would win.
        """
        model = self._load()
        forms = map(_FORMS.get, self.of_nodes(plan))
        for node, route in zip(graph.our_nodes(model), self.of_nodes(plan), strict=True):
            complete_attributes(node)  # The parser warns of each that a plugin's node omits.
            namespace = CHANNELS_LAST_NAMESPACE if route is Route.CHANNELS_LAST else spec.DOMAIN
            node.attributes.add(ir.AttrString("plugin_namespace", namespace))
        expand_nodes(model, lambda _: next(forms))
        return ir.to_proto(model).SerializeToString()

    def _load(self) -> ir.Model:
        return without_calls(ir.load(self._path, format="protobuf"))


def _shape(node: ir.Node) -> ir.Shape | None:
    return next((v.shape for v in (*node.inputs[:1], *node.outputs[:1]) if v and v.shape), None)


def _kind(node: ir.Node) -> Hashable:
    """What decides how TensorRT fuses a node: the node itself, its shape and its neighbours."""
    before = (value.producer() for value in node.inputs[:1] if value)
    neighbours = tuple(other and other.op_type for other in (*before, *node.successors()))
    return node.op_type, node_dtype(node), read_attributes(node).axes, str(_shape(node)), neighbours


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
