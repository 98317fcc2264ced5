"""What flows through a model on its inputs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.graph.nodes import Builder, all_nodes, subgraphs
from l2norm.inputs import Feeds, generate, in_order_of, required_inputs
from l2norm.verify.backends import RUN_ERRORS
from l2norm.verify.excerpts import ancestry, cut, reads, start
from l2norm.verify.measure import relative_error

_SAMPLE_SIZE = 4099


class Sample(NamedTuple):
    """Enough of a tensor to know it again: every n-th element, and all of a small one."""

    shape: tuple[int, ...]
    elements: np.ndarray

    def is_like(self, other: "Sample | None", limit: float) -> bool:
        if other is None or self.shape != other.shape:
            return False
        return all(
            relative_error(self.elements[:count], other.elements[:count]) <= limit
            for count in (16, None)
        )


class Sampler:
    """Computes any of a model's values. A body is run as on its first turn, reached or not."""

    def __init__(self, model: ir.Model, feeds: Feeds) -> None:
        self.model = model
        self.samples: dict[ir.Value, Sample] = {}
        self._arrays: dict[ir.Value, Any] = {}  # inputs, small tensors and those made up
        self._owners = {body: node for node in all_nodes(model) for body in subgraphs(node)}
        inputs = required_inputs(model)
        for value, array in zip(inputs.values(), in_order_of(list(inputs), feeds), strict=True):
            self._keep(value, _as_wide(array, value))

    def place(self, value: ir.Value) -> tuple[str, ...]:
        """The bodies that hold the value, such as ("body", "else_branch")."""
        if (owner := self._owners.get(value.graph)) is None:  # type: ignore[arg-type]
            return ()
        name = next(name for name, a in owner.attributes.items() if a.value is value.graph)
        return (*self.place(owner.outputs[0]), name)

    def take(self, values: Iterable[ir.Value]) -> None:
        """Add to `samples`. A value that cannot be computed is made up, if it has a shape."""
        by_graph = defaultdict(list)
        for value in dict.fromkeys(values):
            if value not in self.samples:
                by_graph[value.graph].append(value)
        for wanted in by_graph.values():
            try:
                self._take_together(wanted)
            except RUN_ERRORS:  # The inputs may not suit a branch that they do not reach.
                for value in wanted:
                    self._take_alone(value)

    def compute(self, values: Sequence[ir.Value]) -> list[Any]:
        """The whole tensors."""
        results = {value: self._arrays[value] for value in values if value in self._arrays}
        if wanted := [value for value in dict.fromkeys(values) if value not in results]:
            excerpt, arrays = self._leading_to(wanted)
            results.update(zip(wanted, start(excerpt, arrays)(arrays), strict=True))
        return [results[value] for value in values]

    def _take_together(self, values: Sequence[ir.Value]) -> None:
        excerpt, arrays = self._leading_to(values)
        _give_samples(excerpt.graph)
        results = start(excerpt, arrays)(arrays)
        for value, sizes, elements in zip(values, results[::2], results[1::2], strict=True):
            self.samples[value] = Sample(shape := tuple(sizes.tolist()), elements)
            if elements.size == math.prod(shape):
                self._arrays[value] = elements.reshape(shape)

    def _take_alone(self, value: ir.Value) -> None:
        try:
            self._keep(value, *self.compute([value]))
        except RUN_ERRORS:
            with suppress(L2NormError):
                self._keep(value, _as_wide(generate(value), value))

    def _keep(self, value: ir.Value, array: Any) -> None:
        self._arrays[value] = array
        if isinstance(array, np.ndarray):
            self.samples[value] = Sample(array.shape, array.flat[:: array.size // _SAMPLE_SIZE + 1])

    def _leading_to(self, values: Sequence[ir.Value]) -> tuple[ir.Model, list[Any]]:
        """The excerpt that computes the values from those at hand, and its inputs."""
        nodes, sources = ancestry(values, self._arrays.__contains__)
        for source in sources:
            if not source.is_initializer():
                self._keep(source, self._on_first_turn(source))
        used = dict.fromkeys([*values, *(value for node in nodes for value in reads(node))])
        made = set(nodes)
        inputs = [v for v in used if v in self._arrays and v.producer() not in made]
        return cut(self.model, values, inputs), [self._arrays[value] for value in inputs]

    def _on_first_turn(self, value: ir.Value) -> Any:
        if (owner := self._owners.get(body := value.graph)) is None:  # type: ignore[arg-type]
            raise L2NormError(f"nothing computes the tensor {value.name!r}")
        assert isinstance(body, ir.Graph)
        position = body.inputs.index(value)
        if owner.op_type == "Loop" and position < 2:
            return np.array(True) if position else np.array(0, np.int64)
        scanned = position - len(owner.inputs) + owner.attributes.get_int("num_scan_inputs", 0)
        try:
            outer = self.compute(list(filter(None, owner.inputs[position : position + 1])))[0]
            if scanned >= 0:
                axes = owner.attributes.get_ints("scan_input_axes")
                return np.asarray(outer.take(0, axes[scanned] if axes else 0))
            return outer[0] if owner.op_type == "SequenceMap" and isinstance(outer, list) else outer
        except IndexError as error:
            raise L2NormError(f"the body that takes {value.name!r} has no first turn") from error


def _give_samples(graph: ir.Graph) -> None:
    """Replace each output with its shape and its sample, so that the run holds none for long."""
    first = Builder()
    zero, one, flat, end, most = (first.constant([n]) for n in (0, 1, -1, 2**62, _SAMPLE_SIZE))
    outputs = []
    for value in graph.outputs:
        producer = value.producer()
        op = Builder() if producer else first
        elements = op("Reshape", value, flat)
        step = op("Add", op("Div", op("Size", value), most), one)
        outputs += [op("Shape", value), op("Slice", elements, zero, end, zero, step)]
        if producer:
            producer.append(op.nodes)
    if len(graph):
        graph[0].prepend(first.nodes)
    else:
        graph.extend(first.nodes)
    graph.outputs[:] = outputs


def _as_wide(array: np.ndarray, value: ir.Value) -> np.ndarray:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    wide = np.float64 if value.dtype == ir.DataType.DOUBLE else np.float32
    return array.astype(wide, copy=False) if is_float else array
