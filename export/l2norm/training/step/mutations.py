"""ONNX changes no tensor in place, so a trace must not either."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from l2norm.torch import internals

aten = torch.ops.aten


def out_of_place(operator: Any) -> Any:
    """`add` for `add_`, or None if the operator has no such twin."""
    name, overload = operator.__name__.split(".")
    if operator.namespace != "aten" or not name.endswith("_") or name.endswith("__"):
        return None
    return getattr(getattr(aten, name[:-1], None), overload, None)


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The ONNX translation of `aten.copy` does not broadcast."""
    return source.to(target.dtype).expand(target.shape).clone()


def _storages(node: fx.Node) -> Iterator[Any]:
    value = node.meta.get("val")
    for tensor in value if isinstance(value, list | tuple) else [value]:
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            yield tensor.untyped_storage()


def _changes_values(node: fx.Node) -> bool:
    schema = internals.schema(node.target)
    return bool(schema and schema.is_mutable) and not _changes_shape(node)


def _changes_shape(node: fx.Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _reads_a_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SymInt) and "sym_" in str(node.target)


def _is_whole_copy(node: fx.Node) -> bool:
    if node.target is not aten.copy_.default or not isinstance(source := node.args[1], fx.Node):
        return False
    # As text, since comparing variable sizes would tie them to the example's.
    return str(source.meta["val"].shape) == str(node.meta["val"].shape)


def remove_simple_ones(graph: fx.Graph) -> bool:
    """Rewrite the graph, unless a change is seen through another view of the same memory.

    The tracer makes later readers of a changed tensor read the node that changed it. So where no
    older node of that memory is read afterwards, the change can as well make a new tensor.
    """
    order = {node: position for position, node in enumerate(graph.nodes)}
    last_change: dict[Any, int] = {}
    for node in graph.nodes:
        for source in () if _reads_a_size(node) else node.all_input_nodes:
            if any(order[source] < last_change.get(memory, 0) for memory in _storages(source)):
                return False
        if _changes_values(node):
            if not _is_whole_copy(node):
                return False
            last_change.update(dict.fromkeys(_storages(node), order[node]))
    for node in graph.nodes:
        if _changes_values(node):
            node.target = aten.copy.default
        elif _changes_shape(node):
            node.target = out_of_place(node.target)
    return True
