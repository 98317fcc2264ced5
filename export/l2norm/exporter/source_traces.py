"""Removes the user's file paths and source lines from an export, since files get shared."""

import onnx_ir as ir

from l2norm.graph.nodes import all_graphs, all_nodes, all_values

_QUOTING_THE_SOURCE = ("pkg.torch.onnx.stack_trace", "pkg.torch.onnx.fx_node")


def remove_source_traces(model: ir.Model) -> None:
    """Module paths stay, for reports and viewers. So does metadata that the user added."""
    items: list[ir.Graph | ir.Node | ir.Value]
    items = [*all_graphs(model), *all_nodes(model), *all_values(model)]
    for item in items:
        item.doc_string = None
        for key in _QUOTING_THE_SOURCE:
            item.metadata_props.pop(key, None)
