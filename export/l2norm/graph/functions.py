"""The local functions that let a file run where our library is missing."""

from collections.abc import Sequence

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import STYLE, Expansion
from l2norm.graph.nodes import (
    Builder,
    Names,
    in_order,
    node_attributes,
    node_dtype,
    opset_imports,
    our_nodes,
    user_functions,
)
from l2norm.graph.opset import FUNCTION_OPSET, allow_functions, raise_opset, standard_opset


def complete_attributes(node: ir.Node) -> None:
    """Write out the attributes that a node omits: a function has no defaults before IR 9."""
    defaults = {
        **node_attributes(spec.OPERATORS[node.op_type].attributes(), node_dtype(node)),
        STYLE: 0,
    }
    omitted = {name: value for name, value in defaults.items() if name not in node.attributes}
    for attribute in ir.convenience.convert_attributes(omitted):
        node.attributes.add(attribute)
    if node_dtype(node) == ir.DataType.DOUBLE and not node.attributes["stash_type"].is_ref():
        node.attributes.add(ir.AttrInt64("stash_type", defaults["stash_type"]))
    # Stored files of opset 13 and 14 may have this. A float16 converter leaves it out of date.
    node.attributes.pop("output_type", None)


def _function(callers: Sequence[ir.Node], opset: int, prefix: str) -> ir.Function:
    op_type = callers[0].op_type
    input_names, output_names, *_ = spec.OPERATORS[op_type]
    inputs = [ir.Value(name=prefix + name) for name in input_names]
    types = {a.name: a.type for node in callers for a in node.attributes.values()}
    references = {name: ir.RefAttr(name, name, kind) for name, kind in types.items()}
    op = Builder()
    outputs = Expansion(op, callers, references, opset).build(inputs, for_any_type=True)
    for number, node in enumerate(op.nodes):
        node.name = node.outputs[0].name = f"{prefix}{node.op_type}_{number}"
    for output, name in zip(outputs, output_names, strict=True):
        output.name = prefix + name
    graph = ir.Graph(inputs, outputs, nodes=op.nodes, opset_imports={"": opset})
    declared = [ir.Attr(name, kind, None) for name, kind in sorted(types.items())]
    return ir.Function(spec.DOMAIN, op_type, graph=graph, attributes=declared)


def our_functions(model: ir.Model) -> list[ir.Function]:
    """The fallback functions that the model has."""
    return [function for function in model.functions.values() if function.domain == spec.DOMAIN]


def remove_functions(model: ir.Model) -> None:
    """Take our functions and our domain's imports out of the model."""
    for function in our_functions(model):
        del model.functions[function.identifier()]
    for imports in opset_imports(model):
        imports.pop(spec.DOMAIN, None)


def add_functions(model: ir.Model) -> None:
    """Write the fallback function and the opset import for each of our operators that is used."""
    remove_functions(model)
    if not our_nodes(model):
        return
    model.opset_imports[spec.DOMAIN] = spec.VERSION
    raise_opset(model, FUNCTION_OPSET)
    nodes = our_nodes(model)
    for node in nodes:
        complete_attributes(node)
    # Names in a function should be private. But ONNX Runtime builds the names of inlined values
    # from them, and TensorRT before 10.8 takes an outer tensor for an input of the same name.
    prefix = Names(model).unused_prefix("l2norm")
    for op_type in sorted({node.op_type for node in nodes}):
        callers = [node for node in nodes if node.op_type == op_type]
        function = _function(callers, standard_opset(model), prefix)
        model.functions[function.identifier()] = function
    for function in user_functions(model):
        if any(node.domain == spec.DOMAIN for node in in_order(function.graph)):
            function.opset_imports[spec.DOMAIN] = spec.VERSION
        # onnx.reference needs a function to come after those that it calls.
        model.functions[function.identifier()] = model.functions.pop(function.identifier())
    allow_functions(model)
