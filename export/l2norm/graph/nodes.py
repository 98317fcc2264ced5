"""Walking a model, reading the nodes of our domain, and making nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError

CASTS = frozenset({"Cast", "CastLike"})
# These change a tensor's shape, but neither its values nor their order.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
# Each element of their output is an element of their first input.
MOVES = RESHAPES | CASTS | {"Expand", "Identity", "Tile", "Transpose"}

Operand = ir.Value | np.ndarray | list[int] | float | None


def stash_type(dtype: ir.DataType | None) -> ir.DataType:
    """The type that the fallback computes in."""
    return ir.DataType.DOUBLE if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


def node_attributes(attributes: spec.Attributes, dtype: ir.DataType | None) -> dict[str, Any]:
    """Every attribute that a tool writes on a node whose tensors have this type."""
    return {
        **asdict(attributes),
        "axes": list(attributes.axes),
        **{name: float(getattr(attributes, name)) for name in spec.EPSILONS},
        "stash_type": int(stash_type(dtype)),
        "plugin_namespace": spec.DOMAIN,
    }


def attributes_from(op_type: str, values: Mapping[str, Any]) -> spec.Attributes:
    """The operator's attributes among a node's values, with defaults for those omitted."""
    kind = spec.OPERATORS[op_type].attributes
    given = {field.name: values.get(field.name, field.default) for field in fields(kind)}
    return kind(**{**given, "axes": tuple(given["axes"])})


@contextmanager
def naming(node: ir.Node) -> Iterator[None]:
    """Put the node's name in front of a complaint about its attributes."""
    try:
        yield
    except (L2NormError, TypeError) as error:
        raise L2NormError(f"{node.op_type} node {node_name(node)!r}: {error}") from error


def read_attributes(node: ir.Node) -> spec.Attributes:
    """The axes and epsilons of one of our nodes."""
    with naming(node):
        return attributes_from(node.op_type, {name: a.value for name, a in node.attributes.items()})


def has_references(node: ir.Node) -> bool:
    """Whether the node is in a function and takes an attribute from the call."""
    return any(attribute.is_ref() for attribute in node.attributes.values())


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these standard operators."""
    node = value.producer()
    return node if node and node.op_type in op_types and not node.domain else None


def origins(value: ir.Value | None, *op_types: str) -> list[ir.Value]:
    """The value, then each first input on the way back through these standard operators."""
    found = []
    while value:
        found.append(value)
        value = node.inputs[0] if (node := made_by(value, *op_types)) else None
    return found


def reads_only_shape(node: ir.Node) -> bool:
    """Whether any tensor of the same shape would serve as the node's input."""
    return node.op_type in ("Shape", "Size") and not node.domain


def reads_contents(node: ir.Node, position: int) -> bool:
    """Whether the node needs more of this input than its shape and type."""
    return not (reads_only_shape(node) or (node.op_type, position) == ("CastLike", 1))


def count_readers(value: ir.Value) -> int:
    """How many nodes and graph outputs need the value's contents."""
    return value.is_graph_output() + sum(reads_contents(*use) for use in value.uses())


def node_dtype(node: ir.Node) -> ir.DataType | None:
    """The type of one of our nodes. All its tensors have it, except a cosine's narrower input."""
    known = [value.dtype for value in (*node.outputs, *node.inputs) if value and value.dtype]
    if node.op_type in spec.COSINES and not node.outputs[0].dtype:
        return ir.DataType(spec.cosine_type(*known)) if len(known) == 2 else None
    return next(iter(known), None)


def node_name(node: ir.Node) -> str:
    """What to call a node in a message: names are optional in ONNX."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """The bodies of a control-flow node."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.value


def user_functions(model: ir.Model) -> list[ir.Function]:
    """The model's local functions, without our fallbacks."""
    return [function for function in model.functions.values() if function.domain != spec.DOMAIN]


def opset_imports(model: ir.Model) -> list[dict[str, int]]:
    """The imports of the model and of each function."""
    return [model.opset_imports, *(function.opset_imports for function in model.functions.values())]


def top_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and those of the user's functions."""
    return [model.graph, *(function.graph for function in user_functions(model))]


def in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """A graph's nodes, each followed by those of its bodies.

    `Graph.all_nodes` fails in a function that takes a body from its call.
    """
    for node in graph:
        yield node
        for body in subgraphs(node):
            yield from in_order(body)


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the user's functions and every body in them, each after its parent."""
    graphs = top_graphs(model)
    for graph in graphs:
        graphs.extend(body for node in graph for body in subgraphs(node))
    return graphs


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node outside our fallbacks."""
    return (node for graph in top_graphs(model) for node in in_order(graph))


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Every input, initializer and result outside our fallbacks."""
    for graph in all_graphs(model):
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def our_nodes(model: ir.Model) -> list[ir.Node]:
    """Every node of our domain, wherever it is nested."""
    return [node for node in all_nodes(model) if node.domain == spec.DOMAIN]


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and every value that depends on more of one than its shape."""
    found = set(sources)
    for node in graph:
        if not (found.isdisjoint(node.inputs) or reads_only_shape(node)):
            found.update(node.outputs)
    return found


def name_outputs(node: ir.Node, *optional: str) -> None:
    """Give the node these optional outputs after its first."""
    node.resize_outputs(1 + len(optional))
    for output, name in zip(node.outputs[1:], optional, strict=True):
        output.name = output.name or f"{node.outputs[0].name}_{name}"


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    """Change the inputs in place, so that the node and its outputs keep their names and uses."""
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)


class Names:
    """Hands out names that no node or value has, in any scope of the model."""

    def __init__(self, model: ir.Model) -> None:
        self._count = 0
        self._taken = {node.name for node in all_nodes(model)}
        self._taken.update(value.name for value in all_values(model))

    def fresh(self, stem: str) -> str:
        """A name that begins with the stem."""
        while (name := f"{stem}_{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name

    def unused_prefix(self, stem: str) -> str:
        """A prefix that occurs nowhere in any name."""
        text = "\n".join(name for name in self._taken if name and stem in name)
        return next(prefix for number in count() if (prefix := f"{stem}{number}_") not in text)

    def give(self, node: ir.Node, stem: str) -> ir.Node:
        """Name a new node and its one output."""
        node.name = node.outputs[0].name = self.fresh(f"{stem}_{node.op_type}")
        return node


def _domain(op_type: str) -> str:
    return spec.DOMAIN if op_type in spec.OPERATORS else ""


class Builder(ir.tape.Tape):
    """The one way to make nodes: `op("Add", x, 1.0)` makes an Add and returns its output.

    An operand that is not a value becomes a Constant. An array keeps its type, a float takes
    `float_type`, and ints are int64. The nodes collect in `nodes`, for the caller to place.
    """

    def __init__(self, float_type: ir.DataType = ir.DataType.FLOAT) -> None:
        super().__init__()
        self.float_type = float_type

    def __call__(self, op_type: str, /, *operands: Operand, **attributes: Any) -> ir.Value:
        """An attribute may be another node's, under any name, or a reference to a function's."""
        for name, given in attributes.items():
            if isinstance(given, ir.Attr):
                attributes[name] = ir.Attr(name, given.type, given.value, given.ref_attr_name)
        inputs = list(map(self._value, operands))
        return self.op(op_type, inputs, attributes, domain=_domain(op_type))

    def constant(self, contents: np.ndarray | list[int] | float) -> ir.Value:
        if not isinstance(contents, np.ndarray):
            dtype = self.float_type.numpy() if isinstance(contents, float) else np.int64
            contents = np.array(contents, dtype)
        return self("Constant", value=ir.tensor(contents))

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        return self.constant(operand)


class Inserter(Builder):
    """Puts the nodes before `node`, with its metadata. A float takes the type of its inputs.

    With `names` they are named after that node. Without, the model needs a `NameFixPass`.
    """

    def __init__(
        self,
        node: ir.Node,
        names: Names | None = None,
        on_insert: Callable[[ir.Node], object] = lambda node: None,
    ) -> None:
        types = (value.dtype for value in node.inputs if value and value.dtype)
        super().__init__(next(filter(ir.DataType.is_floating_point, types), ir.DataType.FLOAT))
        self.node, self._names, self._on_insert = node, names, on_insert

    def __call__(self, op_type: str, /, *operands: Operand, **attributes: Any) -> ir.Value:
        output = super().__call__(op_type, *operands, **attributes)
        new = output.producer()
        assert new is not None
        new.metadata_props.update(self.node.metadata_props)
        self.node.prepend(self._names.give(new, node_name(self.node)) if self._names else new)
        self._on_insert(new)
        return output

    def become(self, op_type: str, /, *operands: Operand, **attributes: Any) -> None:
        """Change the node itself, so that it and its output keep their names and readers."""
        node = self.node
        set_inputs(node, list(map(self._value, operands)))
        node.domain, node.op_type, node.version = _domain(op_type), op_type, None
        node.attributes.clear()
        node.attributes.update((a.name, a) for a in ir.convenience.convert_attributes(attributes))
