"""Orders a step so that each `next/NAME` can be written over `NAME`.

ONNX orders nodes only by their data. So each write reads an empty tensor that is cut from the
loss, the gradients and the new buffers. Nothing is then written before the batch has passed every
node that could refuse it, and before those nodes have read the old state.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from l2norm.training import step_format
from l2norm.training.step.builder import Builder

_ELEMENT_WISE = {"Add", "Sub", "Max"}  # These may write over an operand.
# ONNX Runtime gives these their input's memory, or drops them where they change nothing.
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand", "Cast", "Transpose"}


def _ancestors(values: Iterable[ir.Value], stop: set[ir.Node]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = [value.producer() for value in values]
    while pending:
        if (node := pending.pop()) is not None and node not in found and node not in stop:
            found.add(node)
            pending += node.predecessors()
    return found


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    for node in value.consumers():
        yield node
        if node.op_type in _VIEWS:
            yield from _readers(node.outputs[0])


def _results(graph: ir.Graph) -> list[ir.Value]:
    """The outputs that do not come from the optimizer's passes over weights and slots."""
    names = {str(value.name) for value in graph.outputs}

    def is_updated(name: str) -> bool:
        weight = name.split("/", 2)[-1] if name.startswith("optimizer/") else name
        return step_format.GRADIENT + weight in names

    return [v for v in graph.outputs if not is_updated(str(v.name).removeprefix(step_format.NEXT))]


def order_writes_last(model: ir.Model) -> None:
    """Marks the model as `IN_PLACE`, unless one tensor's new value is another's old one."""
    graph, op = model.graph, Builder(model.graph, "order")
    inputs = {step_format.NEXT + str(value.name): value for value in graph.inputs}
    results = _results(graph)
    early = _ancestors(results, set())
    empties = defaultdict(list)
    for value in results:
        is_flat = value.shape is not None and value.shape.rank() == 1
        empties[value.dtype].append(
            op.Slice(value if is_flat else op.Reshape(value, [-1]), [0], [0])
        )
    joined = (op.Concat(*of_one_type, axis=0) for of_one_type in empties.values())
    nothing = op.Concat(*(op.Cast(empty, to=ir.DataType.INT64) for empty in joined), axis=0)

    def held(value: ir.Value | None, like: ir.Value) -> list[ir.Value | None]:
        assert like.shape is not None
        return [value, op.Concat(like.shape.numpy(), nothing, axis=0)]

    writes, nodes = {}, []
    for index, value in enumerate(list(graph.outputs)):
        if (old := inputs.get(str(value.name))) is None:
            continue
        node = value.producer()
        if node and node not in early and node.op_type in _ELEMENT_WISE:
            node.replace_input_with(1, op.Reshape(*held(node.inputs[1], old), allowzero=1))
        else:
            nodes.append(node := ir.node("Reshape", held(value, old), {"allowzero": 1}))
            graph.outputs[index] = copy = node.outputs[0]
            copy.type, copy.shape, name = value.type, value.shape, value.name
            value.name, copy.name = f"order/{name}", name
        writes[old] = node.outputs[0]
    graph.extend(op.nodes + nodes)
    graph.sort()
    if all(set(_readers(old)) - early <= _ancestors([new], early) for old, new in writes.items()):
        model.metadata_props[step_format.IN_PLACE] = "1"
