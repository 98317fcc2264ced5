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
from l2norm.errors import L2NormError
from l2norm.graph.nodes import node_dtype, read_attributes
from l2norm.verify.backends import Backend
from l2norm.verify.excerpts import cut
from l2norm.verify.measure import elementwise_error, peak
from l2norm.verify.results import Check
from l2norm.verify.runnable import Runnable
from l2norm.verify.sampling import Sampler

# Between these, the float32 squares of a chain or of the fallback stay in range.
_SMALLEST, _LARGEST = 1e-15, 1e12
LARGEST_OF_TWO = 1e6  # The product of two sums of squares overflows sooner.
_FEW_ROWS, _LONGEST_ROW = 3, 2**18

Function = Callable[[list[np.ndarray]], np.ndarray]
Sizes = tuple[float, ...]  # the largest value of each operand


@dataclass(frozen=True)
class Rows:
    """Tensors that show what a normalisation or a dot product computes."""

    shapes: Sequence[Sequence[int]]
    types: Sequence[ir.DataType]
    length: int
    is_dot: bool

    @property
    def summing_error(self) -> float:
        """What ONNX Runtime's float32 sums can be off by."""
        return min(max(2e-7 * math.sqrt(self.length), 4e-6), 1e-3)

    def sizes(self, nodes: Iterable[spec.Attributes]) -> list[Sizes]:
        """Zero, tiny to large, and around where the nodes' epsilons start to act."""
        norms = []
        for attributes in nodes:
            inside, clamp, added, *product = spec.named_epsilons(attributes).values()
            norms += [max(math.sqrt(inside), clamp) + added, *map(math.sqrt, product)]
        # A tensor that meets itself needs a size at which its rows lie on both sides of a clamp.
        steps = np.geomspace(1, 8, 12) if self.is_dot and len(self.shapes) == 1 else (1, 4)
        edges = [step * norm / math.sqrt(self.length or 1) for norm in norms for step in steps]

        alone = [0, _SMALLEST, 1e-5, 1, _LARGEST, *edges]
        most, count = LARGEST_OF_TWO if self.is_dot else _LARGEST, len(self.shapes)
        found = [(min(size, most),) * count for size in alone]
        if count == 2:
            found += [sizes for size in alone for sizes in ((size, 1), (1, size))]
        return sorted({tuple(map(_held_by, self.types, sizes)) for sizes in found})

    def worst(
        self, actual: Function, expected: Function, cases: Iterable[Sizes], floor: float = 1e-30
    ) -> tuple[float, Sizes]:
        """The largest error, and where.

        A dot product may cancel, so it is measured against its result on positive rows as well.
        """
        generator, errors = np.random.default_rng(0), []
        patterns = [_pattern(generator, shape) for shape in self.shapes]
        for sizes in cases:
            signed = list(map(_scaled, patterns, sizes, self.types))
            trials = [signed, [np.abs(x) for x in signed]] if self.is_dot else [signed]
            exact = list(map(expected, trials))
            least = max(floor, *map(peak, exact)) if self.is_dot else floor
            for tensors, result in zip(trials, exact, strict=True):
                errors.append((elementwise_error(actual(tensors), result, least), sizes))
            del signed, trials, exact, tensors, result  # before the next are made
        return max(errors)


def _held_by(dtype: ir.DataType, size: float) -> float:
    """The nearest size at which this type holds a row."""
    if dtype.is_integer():
        least, most = 4.0, float(np.iinfo(dtype.numpy()).max)
        size *= most
    else:
        limits = ml_dtypes.finfo(dtype.numpy())
        least = max(_SMALLEST, 8 * float(limits.smallest_subnormal))
        most = min(_LARGEST, float(limits.max) / 2)
    return size and min(max(size, least), most)


def _pattern(generator: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    """Magnitudes of at most 1, and none near 0."""
    x = generator.random(tuple(shape), np.float32)
    x -= 0.5
    x *= 1.5
    x += np.copysign(np.float32(0.25), x)
    for axis, size in enumerate(shape):  # so that the norms along each axis are unlike
        x *= generator.uniform(0.6, 1, [size] + [1] * (len(shape) - axis - 1)).astype(np.float32)
    return x


def _scaled(pattern: np.ndarray, size: float, dtype: ir.DataType) -> np.ndarray:
    x = pattern * np.float32(size)
    return np.asarray(np.abs(x) if dtype == ir.DataType.UINT8 else x, dtype.numpy())


class Probe:
    """One of our nodes, with a few of its rows."""

    def __init__(self, node: ir.Node, sampler: Sampler) -> None:
        self.node, self._model = node, sampler.model
        self.attributes = read_attributes(node)
        self._inputs = [value for value in node.inputs if value]
        is_dot = node.op_type in spec.COSINES
        operands, scales = self._inputs[: 1 + is_dot], self._inputs[1 + is_dot :]
        if len(self._inputs) != len(spec.OPERATORS[node.op_type].inputs):
            raise L2NormError(f"it has {len(self._inputs)} inputs")
        if not all(value in sampler.samples for value in operands):
            raise L2NormError("its input cannot be computed, and has no declared shape")
        samples = [sampler.samples[value] for value in operands]
        types = [
            value.dtype or node_dtype(node) or ir.DataType.from_numpy(sample.elements.dtype)
            for value, sample in zip(operands, samples, strict=True)
        ]
        self.dtype = ir.DataType(spec.cosine_type(*types)) if is_dot else types[0]
        self._scale = [array.astype(self.dtype.numpy()) for array in sampler.compute(scales)]
        longest = max((sample.shape for sample in samples), key=len)
        span = [axis - len(longest) for axis in spec.axis_span(self.attributes.axes, len(longest))]
        self.length = math.prod(longest[axis] for axis in span)
        # The exact result takes many times a row's memory. A scale's shape fixes the row's.
        is_whole = self.length <= _LONGEST_ROW or any(scale.size > 1 for scale in self._scale)
        most = self.length if is_whole else int(_LONGEST_ROW ** (1 / len(span)))
        shapes = [
            [min(n, most if axis in span else _FEW_ROWS) for axis, n in enumerate(x, -len(x))]
            for x, _ in samples
        ]
        self._rows = Rows(shapes, types, math.prod(min(longest[a], most) for a in span), is_dot)

    @property
    def kind(self) -> str:
        """Nodes of one kind are alike to a back end."""
        operands = zip(self._rows.types, self._rows.shapes, strict=True)
        tensors = " with ".join(f"{dtype.numpy()}{shape}" for dtype, shape in operands)
        pairs = "all pairs of " if self.node.op_type == spec.PAIRWISE else ""
        scale = "".join(f", scale {list(scale.shape)}" for scale in self._scale)
        axes, epsilons = list(self.attributes.axes), spec.describe_epsilons(self.attributes)
        return f"{pairs}{tensors} axes {axes}, {epsilons}{scale}"

    def check(self, name: str, backend: Backend, scratch: Path) -> Check:
        """Against the exact result, with the fallback function that the model carries."""
        if any(scale.size not in (1, self.length) for scale in self._scale):
            raise L2NormError(f"the scale of {self.node.name!r} does not fit its rows")
        alone, rows = cut(self._model, self.node.outputs, self._inputs), self._rows
        if len(set(self._inputs)) == 1 < len(rows.shapes):  # a cosine of a tensor with itself
            alone.graph.inputs[:] = [ir.val("a"), ir.val("b")]
            for position, value in enumerate(alone.graph.inputs):
                alone.graph[0].replace_input_with(position, value)
        shapes = [*rows.shapes, *(scale.shape for scale in self._scale)]
        shapes += spec.OPERATORS[self.node.op_type].output_shapes(shapes, self.attributes)
        ends, types = (*alone.graph.inputs, *alone.graph.outputs), iter(rows.types)
        for value, shape in zip(ends, shapes, strict=True):
            value.type, value.shape = ir.TensorType(next(types, self.dtype)), ir.Shape(shape)
        file = Runnable.write(alone, scratch)

        def feeds(tensors: list[np.ndarray]) -> dict[str, np.ndarray]:
            return file.fit(dict(zip(file.input_types, [*tensors, *self._scale], strict=True)))

        run = backend(file.path, example := feeds([np.ones(shape) for shape in rows.shapes]))
        run(example)  # Shapes that do not fit are for the back end to refuse, not the oracle.
        limits = ml_dtypes.finfo(self.dtype.numpy())
        largest_scale = max([1, *(float(abs(scale).max(initial=0)) for scale in self._scale)])
        error, _ = rows.worst(
            lambda tensors: run(feeds(tensors))[0],
            self._exact,
            rows.sizes([self.attributes]),
            float(limits.smallest_normal) * largest_scale,
        )
        limit = max(2 * float(limits.eps), rows.summing_error)
        return Check(name, f"zero to large rows, {self.kind}", error, limit)

    def _exact(self, tensors: list[np.ndarray]) -> np.ndarray:
        attributes, (a, *b) = self.attributes, tensors
        if isinstance(attributes, spec.PairwiseAttributes):
            return reference.pairwise_cosine_similarity(a, b[0], attributes, attributes.min_product)
        if isinstance(attributes, spec.CosineAttributes):
            keepdims = bool(attributes.keepdims)
            return reference.cosine_similarity(
                a, b[0], attributes, attributes.min_product, keepdims
            )
        return reference.forward(a, attributes, *self._scale)
