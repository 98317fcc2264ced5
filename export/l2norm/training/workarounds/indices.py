"""Labels and indices as PyTorch reads them.

ONNX counts a negative index from the end, and the training kernels read and write wherever a label
points. So each passes through a lookup that fails unless it is in range.
"""

import onnx_ir as ir

from l2norm.graph.nodes import Inserter, Operand, computed_from

_IGNORED_LABEL = -100
_COMPLAINT = " is negative or too large"
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_LOOKUPS = {"Gather", "GatherElements", "ScatterElements"}


def check_indices(graph: ir.Graph) -> None:
    # An index that comes from constants and shapes, as in x[:, -1], is the model's own.
    from_the_batch = computed_from(graph, graph.inputs)
    for node in [node for node in graph if not node.domain and len(node.inputs) > 1]:
        op, (first, second, *_) = Inserter(node), node.inputs
        if node.op_type in _LOSSES:
            node.replace_input_with(1, _checked_labels(op, first, second))
        elif node.op_type in _LOOKUPS and second in from_the_batch:
            size = _size(op, first, node.attributes.get_int("axis", 0))
            node.replace_input_with(1, _checked(op, second, size, f"an index into {_name(first)}"))
        elif node.op_type == "OneHot" and first in from_the_batch:
            size = op("Squeeze", _as_int64(op, second))
            node.replace_input_with(0, _checked(op, first, size, "a one-hot label"))


def check_before_statistics(graph: ir.Graph) -> None:
    """Batch normalisation moves its statistics in place, so it waits for the checks that it can."""
    norms = [node for node in graph if node.op_type == "BatchNormalization"]
    later = set(norms)
    for node in graph:
        if not later.isdisjoint(node.predecessors()):
            later.add(node)
    checks = [node for node in graph if _COMPLAINT in (node.name or "") and node not in later]
    for norm in norms if checks else ():
        op, x = Inserter(norm), norm.inputs[0]
        # ONNX orders nodes only by their data, so the input's shape reads nothing from each check.
        flat = (op("Reshape", *check.outputs, [-1]) for check in checks)
        nothings = [op("Slice", indices, [0], [0]) for indices in flat]
        waiting = op("Reshape", x, op("Concat", op("Shape", x), *nothings, axis=0))
        if x:
            waiting.type, waiting.shape = x.type, x.shape
        norm.replace_input_with(0, waiting)
    graph.sort()


def _size(op: Inserter, tensor: ir.Value | None, axis: int) -> Operand:
    """A constant where it is known, so that the check need not wait for the tensor."""
    known = tensor.shape[axis] if tensor and tensor.shape else None
    return known if isinstance(known, int) else op("Gather", op("Shape", tensor), axis)


def _name(value: ir.Value | None) -> str | None:
    return value.name if value else None


def _as_int64(op: Inserter, value: Operand) -> ir.Value:
    return op("Cast", value, to=ir.DataType.INT64.value)


def _checked(op: Inserter, indices: Operand, size: Operand, what: str) -> ir.Value:
    """The same indices. ONNX Runtime's error quotes the node's name, so that says what is wrong."""
    indices = _as_int64(op, indices)
    beyond_the_start = op("Where", op("Less", indices, 0), op("Sub", -1, size), indices)
    every_index = op("Range", 0, size, 1)
    checked = op("Gather", every_index, beyond_the_start)
    op.nodes[-1].name = what + _COMPLAINT
    return checked


def _checked_labels(op: Inserter, scores: ir.Value | None, labels: Operand) -> ir.Value:
    attributes = op.node.attributes
    ignored = attributes.get_int("ignore_index", _IGNORED_LABEL)
    attributes["ignore_index"] = ir.AttrInt64("ignore_index", ignored)
    labels = _as_int64(op, labels)
    is_ignored, classes = op("Equal", labels, ignored), _size(op, scores, 1)
    counted = _checked(op, op("Where", is_ignored, 0, labels), classes, "a label")
    return op("Where", is_ignored, labels, counted)
