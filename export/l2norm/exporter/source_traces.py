"""Removes the user's file paths and source lines from an export, since files get shared."""

import onnx_ir as ir

from l2norm.graph.nodes import all_graphs

_QUOTING_THE_SOURCE = ("pkg.torch.onnx.stack_trace", "pkg.torch.onnx.fx_node")


def remove_source_traces(model: ir.Model) -> None:
    """Module paths stay, for reports and viewers. So does metadata that the user added."""
    for graph in all_graphs(model):
        values = (output for node in graph for output in node.outputs)
        for item in (graph, *graph, *graph.inputs, *graph.initializers.values(), *values):
            item.doc_string = None
            for key in _QUOTING_THE_SOURCE:
                item.metadata_props.pop(key, None)
