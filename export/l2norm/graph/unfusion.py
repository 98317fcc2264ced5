"""Turns our nodes back into standard ops, for runtimes that ignore local functions."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.checks import check_model
from l2norm.graph.fallback import Expansion
from l2norm.graph.functions import complete_attributes, remove_functions
from l2norm.graph.nodes import (
    Names,
    all_graphs,
    has_references,
    node_dtype,
    node_name,
    opset_imports,
    our_nodes,
)
from l2norm.graph.opset import FUNCTION_OPSET, MIN_OPSET, raise_opset, standard_opset
from l2norm.graph.protos import from_proto, to_proto
from l2norm.graph.report import Report, Site


def unfuse(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model with standard ops in place of ours."""
    working = from_proto(model)
    unfuse_model(working)
    return to_proto(working)


def unfuse_model(
    model: ir.Model, form_of: Callable[[ir.Node], type[Expansion] | None] = lambda _: Expansion
) -> Report:
    """Unfuse in place. The report's sites are the nodes that were replaced.

    `form_of` says how to write each node. If it gives None, the node stays but loses its function.
    """
    check_model(model)
    report = Report()
    opset = standard_opset(model)
    if nodes := our_nodes(model):
        raise_opset(model, MIN_OPSET if all(map(node_dtype, nodes)) else FUNCTION_OPSET)
        report.note_opset(opset, standard_opset(model))
    names = Names(model)
    replacements: dict[ir.Value, ir.Value] = {}
    forms = {node: form for node in our_nodes(model) if (form := form_of(node))}
    for node, form in forms.items():
        if not has_references(node):
            report.sites.append(Site.of(node))
        complete_attributes(node)
        inputs = [value for value in node.inputs if value is not None]
        expansion = form([node], node.attributes, standard_opset(model))
        results = expansion.build(inputs, for_any_type=False)
        for new in expansion.nodes:
            new.metadata_props.update(node.metadata_props)
            names.give(new, node_name(node))
        node.prepend(expansion.nodes)
        for output, result in zip(node.outputs, results, strict=True):
            result.name, result.type, result.shape = output.name, output.type, output.shape
            result.doc_string = output.doc_string
            result.metadata_props.update(output.metadata_props)
            for user, position in output.uses():
                user.replace_input_with(position, result)
            replacements[output] = result
    # onnx-ir's own replacement would search a graph's outputs once for each node.
    for graph in all_graphs(model):
        for position, output in enumerate(graph.outputs):
            graph.outputs[position] = replacements.get(output, output)
        graph.remove([node for node in graph if node in forms], safe=True)
    remove_functions(model)
    if len(forms) < len(nodes):
        for imports in opset_imports(model):
            imports[spec.DOMAIN] = spec.VERSION
    return report
