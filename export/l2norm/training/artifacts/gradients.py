"""Our gradient nodes in ONNX Runtime's gradient graph.

A registered definition says which node to add, but cannot see the forward node's attributes.
The builder names what it adds after the forward node, and so they are copied over afterwards.
"""

import functools
from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from onnxruntime.capi import _pybind_state

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import our_nodes
from l2norm.graph.differentiable.padding import padded_lookups, skip_padding
from l2norm.graph.nodes import Inserter, Names

_GRADIENT_OF = {name: op.gradient for name, op in spec.OPERATORS.items() if op.gradient}
_DEFINE_EVERY_GRADIENT = {
    spec.SCALED_FORWARD,
    "BatchNormInternal",
    "LayerNormalization",
    "SimplifiedLayerNormalization",
}


@functools.cache
def _register_definitions() -> None:
    for forward, gradient in _GRADIENT_OF.items():
        positions = range(len(spec.OPERATORS[forward].inputs))
        definition = _pybind_state.GradientNodeDefinition()
        definition.op_type, definition.domain = gradient, spec.DOMAIN
        definition.inputs = ["GO(0)", *(f"I({position})" for position in positions)]
        definition.outputs = [f"GI({position})" for position in positions]
        _pybind_state.register_gradient_definition(f"{spec.DOMAIN}::{forward}", [definition])


def _own_inputs(node: ir.Node, names: Names) -> None:
    """Two nodes that share an input with no gradient would both define the same unused result."""
    for position, value in enumerate(node.inputs[:3]):  # Running statistics change in place.
        assert value is not None
        copy = Inserter(node, names)("Identity", value)
        copy.type, copy.shape = value.type, value.shape
        node.replace_input_with(position, copy)


def differentiate(
    proto: onnx.ModelProto, build: Callable[[onnx.ModelProto], onnx.ModelProto]
) -> onnx.ModelProto:
    """`build`'s gradient model, in which each of our gradient nodes has its site's attributes."""
    _register_definitions()
    model = ir.from_proto(proto)
    names, sites = Names(model), {}
    for index, node in enumerate(our_nodes(model)):
        node.name = f"{node.name}_site{index}"
        sites[node.name] = node
    for node in list(model.graph):
        if node.op_type in _DEFINE_EVERY_GRADIENT:
            _own_inputs(node, names)
    padding_rows = {}
    for node, row in padded_lookups(model).items():
        node.name = names.fresh("padded_lookup")
        padding_rows[node.name] = row

    result = ir.from_proto(build(ir.to_proto(model)))
    for node in list(result.graph):
        forward = str(node.name).rpartition("_Grad/")[0]
        if forward in padding_rows and node.op_type == "GatherGrad":
            skip_padding(node, padding_rows[forward])
        if (site := sites.get(forward)) is None:
            continue
        if (node.domain, node.op_type) != (spec.DOMAIN, _GRADIENT_OF.get(site.op_type)):
            raise L2NormError(
                f"another gradient is registered for {spec.DOMAIN} in this process, and the first "
                "one wins: do not call register_gradient_definition for it"
            )
        node.attributes.clear()
        node.attributes.update(site.attributes)
        # The runtime infers no shapes for a custom node.
        for gradient, primal in zip(node.outputs, site.inputs, strict=True):
            assert primal is not None
            gradient.type, gradient.shape = primal.type, gradient.shape or primal.shape
    NameFixPass()(result)
    return ir.to_proto(result)
