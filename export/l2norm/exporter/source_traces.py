"""PyTorch records the user's file paths and source lines in an export. Files get shared."""

import onnx_ir as ir

from l2norm import spec

_QUOTING_THE_SOURCE = ("pkg.torch.onnx.stack_trace", "pkg.torch.onnx.fx_node")


def remove_source_traces(model: ir.Model) -> None:
    """Module paths stay, for reports and viewers. So does metadata that the user added."""
    functions = [
        function for function in model.functions.values() if function.domain != spec.DOMAIN
    ]
    for top in (model.graph, *(function.graph for function in functions)):
        for graph in (top, *top.subgraphs()):
            values = (output for node in graph for output in node.outputs)
            for item in (graph, *graph, *graph.inputs, *graph.initializers.values(), *values):
                item.doc_string = None
                for key in _QUOTING_THE_SOURCE:
                    item.metadata_props.pop(key, None)
