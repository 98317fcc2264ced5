"""Hide the weights from the matcher and the optimiser, which would take them for constants."""

from typing import Any

import onnx_ir as ir
import torch

from l2norm.graph.nodes import Builder

Held = dict[ir.Value, ir.TensorProtocol]


def hold(exported: ir.Model, model: Any) -> Held:
    """Turn the parameters and buffers into graph inputs, under their PyTorch names."""
    graph = exported.graph
    held: Held = {}
    for names, tensor in _weights(model):
        copies = [graph.initializers.pop(name) for name in names if name in graph.initializers]
        if not copies and not isinstance(tensor, torch.nn.Parameter):
            continue
        contents = ir.tensor(tensor.detach(), name=names[0])
        value = copies[0] if copies else ir.val(names[0], contents.dtype, tensor.shape)
        for copy in copies[1:]:
            copy.replace_all_uses_with(value, replace_graph_outputs=True)
        # Tracing moves running statistics, so take the model's. Complex ones keep their real form.
        held[value] = value.const_value if value.const_value and tensor.is_complex() else contents
        value.const_value, value.name = None, names[0]
        graph.inputs.append(value)
    for value in [value for value in graph.initializers.values() if not value.is_graph_output()]:
        _make_constant(graph, value)
    return held


def _make_constant(graph: ir.Graph, stored: ir.Value) -> None:
    """Make it a Constant node, since the matcher would take a float initializer for a weight."""
    del graph.initializers[str(stored.name)]
    op = Builder()
    constant = op("Constant", value=stored.const_value)
    constant.name, constant.type, constant.shape = stored.name, stored.type, stored.shape
    graph.insert_before(graph[0], op.nodes)
    stored.replace_all_uses_with(constant)


def release(exported: ir.Model, held: Held, *, with_values: bool, as_inputs: bool) -> None:
    """Put the weights back as initializers, leave them as inputs, or both."""
    for value, contents in held.items():
        if with_values:
            value.const_value, contents.name = contents, value.name
            exported.graph.register_initializer(value)
            if not as_inputs:
                exported.graph.inputs.remove(value)


def _weights(model: Any) -> list[tuple[list[str], torch.Tensor]]:
    """Each weight with all its names, the one in `named_parameters()` first."""
    if isinstance(model, torch.export.ExportedProgram):
        parameters, buffers = model.named_parameters(), model.named_buffers()
    elif isinstance(model, torch.nn.Module):
        parameters = model.named_parameters(remove_duplicate=False)
        buffers = model.named_buffers(remove_duplicate=False)
    else:
        return []
    weights: dict[int, tuple[list[str], torch.Tensor]] = {}
    # A buffer of one element is a setting, such as an epsilon.
    for name, tensor in (*parameters, *(named for named in buffers if named[1].numel() > 1)):
        weights.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(weights.values())
