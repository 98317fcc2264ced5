"""Each of our nodes on its own, on rows of every size.

A model's inputs cannot make a row deep inside it tiny, so its outputs hide a wrong epsilon.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm import reference, spec
from l2norm.graph.nodes import node_dtype, read_attributes
from l2norm.verify.backends import Backend
from l2norm.verify.excerpts import Sampler, cut
from l2norm.verify.measure import elementwise_error, peak
from l2norm.verify.results import Check
from l2norm.verify.runnable import Runnable

# Between these, the float32 squares of a chain or of the fallback stay in range.
_SMALLEST, _LARGEST = 1e-15, 1e12
LARGEST_OF_TWO = 1e6  # The product of two sums of squares overflows sooner.

Function = Callable[[list[np.ndarray]], np.ndarray]
Sizes = tuple[float, ...]  # the largest value of each operand


def describe(attributes: spec.Attributes) -> str:
    epsilons = spec.named_epsilons(attributes).items()
    return " ".join(f"{name}={value:g}" for name, value in epsilons if value) or "no epsilon"


@dataclass(frozen=True)
class Rows:
    """Tensors that show what a normalisation or a dot product computes."""

    shapes: Sequence[Sequence[int]]
    dtype: ir.DataType
    length: int
    is_dot: bool

    @property
    def summing_error(self) -> float:
        """What ONNX Runtime's float32 sums can be off by."""
        return min(max(2e-7 * math.sqrt(self.length), 4e-6), 1e-3)

    def sizes(self, nodes: Iterable[spec.Attributes]) -> list[Sizes]:
        """Zero, tiny to large, and around where the nodes' epsilons start to act."""
        limits, norms = ml_dtypes.finfo(self.dtype.numpy()), []
        for attributes in nodes:
            inside, clamp, added, *product = spec.named_epsilons(attributes).values()
            norms += [max(math.sqrt(inside), clamp) + added, *map(math.sqrt, product)]
        # A tensor that meets itself needs a size at which its rows lie on both sides of a clamp.
        steps = np.geomspace(1, 8, 12) if self.is_dot and len(self.shapes) == 1 else (1, 4)
        edges = [step * norm / math.sqrt(self.length or 1) for norm in norms for step in steps]

        def up_to(most: float) -> set[float]:
            least = max(_SMALLEST, 8 * float(limits.smallest_subnormal))
            most = min(most, float(limits.max) / 2)
            return {0, *np.clip([0, 1e-5, 1, most, *edges], least, most).tolist()}

        count, alone = len(self.shapes), up_to(_LARGEST)
        together = up_to(LARGEST_OF_TWO) if self.is_dot else alone
        found = {(size,) * count for size in together}
        if count == 2:
            found.update(sizes for size in alone for sizes in ((size, 1), (1, size)))
        return sorted(found)

    def worst(
        self, actual: Function, expected: Function, cases: Iterable[Sizes], floor: float = 1e-30
    ) -> tuple[float, Sizes]:
        """The largest error, and where.

        A dot product may cancel, so it is measured against its result on positive rows as well.
        """
        generator, errors = np.random.default_rng(0), []
        patterns = [_pattern(generator, shape) for shape in self.shapes]
        for sizes in cases:
            signed = [
                np.asarray(x * size, self.dtype.numpy())
                for x, size in zip(patterns, sizes, strict=True)
            ]
            trials = [signed, [np.abs(x) for x in signed]] if self.is_dot else [signed]
            exact = list(map(expected, trials))
            least = max(floor, *map(peak, exact)) if self.is_dot else floor
            for tensors, result in zip(trials, exact, strict=True):
                errors.append((elementwise_error(actual(tensors), result, least), sizes))
        return max(errors)


def _pattern(generator: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    x = generator.uniform(0.25, 1, shape) * generator.choice([-1, 1], tuple(shape))
    for axis, size in enumerate(shape):  # so that the norms along each axis are unlike
        x = x * generator.uniform(0.6, 1, [size] + [1] * (len(shape) - axis - 1))
    return x


class Probe:
    """One of our nodes, with a few of its rows."""

    def __init__(self, node: ir.Node, sampler: Sampler) -> None:
        self.node, self._model = node, sampler.model
        self.attributes = read_attributes(node)
        self._inputs = [value for value in node.inputs if value]
        arrays, is_dot = sampler.compute(self._inputs), node.op_type == spec.COSINE
        operands = arrays[: 1 + is_dot]
        dtype = node_dtype(node) or ir.DataType.from_numpy(arrays[0].dtype)
        self._scale = [array.astype(dtype.numpy()) for array in arrays[1 + is_dot :]]
        longest = max((x.shape for x in operands), key=len)
        span = [axis - len(longest) for axis in spec.axis_span(self.attributes.axes, len(longest))]
        shapes = [
            [n if axis in span else min(n, 3) for axis, n in enumerate(x.shape, -x.ndim)]
            for x in operands
        ]
        self.rows = Rows(shapes, dtype, math.prod(longest[axis] for axis in span), is_dot)

    @property
    def kind(self) -> str:
        """Nodes of one kind are alike to a back end."""
        shapes = " with ".join(map(str, self.rows.shapes))
        tensor = f"{self.rows.dtype.numpy()}{shapes} axes {list(self.attributes.axes)}"
        scale = "".join(f", scale {list(scale.shape)}" for scale in self._scale)
        return f"{tensor}, {describe(self.attributes)}{scale}"

    def check(self, name: str, backend: Backend, scratch: Path) -> Check:
        """Against the exact result, with the fallback function that the model carries."""
        alone, rows = cut(self._model, self.node.outputs, self._inputs), self.rows
        if len(set(self._inputs)) == 1 < len(rows.shapes):  # a cosine of a tensor with itself
            alone.graph.inputs[:] = [ir.val("a"), ir.val("b")]
            for position, value in enumerate(alone.graph.inputs):
                alone.graph[0].replace_input_with(position, value)
        shapes = [*rows.shapes, *(scale.shape for scale in self._scale)]
        shapes += spec.OPERATORS[self.node.op_type].output_shapes(shapes, self.attributes)
        for value, shape in zip((*alone.graph.inputs, *alone.graph.outputs), shapes, strict=True):
            value.type, value.shape = ir.TensorType(rows.dtype), ir.Shape(shape)
        file = Runnable.write(alone, scratch)

        def feeds(tensors: list[np.ndarray]) -> dict[str, np.ndarray]:
            return file.fit(dict(zip(file.input_types, [*tensors, *self._scale], strict=True)))

        run = backend(file.path, feeds([np.ones(shape) for shape in rows.shapes]))
        limits = ml_dtypes.finfo(rows.dtype.numpy())
        floor = float(limits.smallest_normal) * max([1, *(abs(s).max() for s in self._scale)])
        error, _ = rows.worst(
            lambda tensors: np.asarray(run(feeds(tensors))[0], np.float64),
            self._exact,
            rows.sizes([self.attributes]),
            floor,
        )
        limit = max(2 * float(limits.eps), rows.summing_error)
        return Check(name, f"zero to large rows, {self.kind}", error, limit)

    def _exact(self, tensors: list[np.ndarray]) -> np.ndarray:
        if isinstance(attributes := self.attributes, spec.CosineAttributes):
            return reference.cosine_similarity(
                tensors[0],
                tensors[1],
                attributes,
                attributes.min_product,
                bool(attributes.keepdims),
            )
        return reference.forward(tensors[0], attributes, *self._scale)
