"""Each of our nodes on its own, on rows of every size.

A model's inputs cannot make a row deep inside it tiny, so its outputs hide a wrong epsilon.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm import reference, spec
from l2norm.graph.nodes import node_dtype, read_attributes
from l2norm.verify.backends import Backend
from l2norm.verify.excerpts import Sampler, cut
from l2norm.verify.measure import elementwise_error
from l2norm.verify.results import Check
from l2norm.verify.runnable import Runnable

# Between these, the float32 squares of a chain or of the fallback stay in range.
_SMALLEST, _LARGEST = 1e-15, 1e12


def describe(attributes: spec.Attributes) -> str:
    epsilons = zip(spec.EPSILONS, attributes.epsilons, strict=True)
    return " ".join(f"{name}={value:g}" for name, value in epsilons if value) or "no epsilon"


class Probe:
    """One of our nodes, and tensors that show what it computes."""

    def __init__(self, node: ir.Node, sampler: Sampler) -> None:
        self.node, self._model = node, sampler.model
        self.attributes = read_attributes(node)
        self._inputs = [value for value in node.inputs if value]
        x, *self._scale = sampler.compute(self._inputs)
        self.dtype = node_dtype(node) or ir.DataType.from_numpy(x.dtype)
        self._limits = ml_dtypes.finfo(self.dtype.numpy())
        span = spec.axis_span(self.attributes.axes, x.ndim)
        self._length = math.prod(x.shape[axis] for axis in span)
        self._few_rows = [n if axis in span else min(n, 3) for axis, n in enumerate(x.shape)]
        # What ONNX Runtime's float32 sums can be off by on rows of this length.
        self.summing_error = min(max(2e-7 * math.sqrt(self._length), 4e-6), 1e-3)

    @property
    def kind(self) -> str:
        """Nodes of one kind are alike to a back end."""
        tensor = f"{self._limits.dtype}{self._few_rows} axes {list(self.attributes.axes)}"
        scale = "".join(f", scale {list(scale.shape)}" for scale in self._scale)
        return f"{tensor}, {describe(self.attributes)}{scale}"

    def tensors(self, shape: Sequence[int]) -> dict[float, np.ndarray]:
        """By largest value: zero, tiny to large, and around where the epsilons start to act."""
        generator = np.random.default_rng(0)
        x = generator.uniform(0.25, 1, shape) * generator.choice([-1, 1], tuple(shape))
        for axis, size in enumerate(shape):  # so that the norms along each axis are unlike
            x = x * generator.uniform(0.6, 1, [size] + [1] * (len(shape) - axis - 1))
        inside, clamp, added = self.attributes.epsilons
        edge = (max(math.sqrt(inside), clamp) + added) / math.sqrt(self._length or 1)
        least = max(_SMALLEST, 8 * float(self._limits.smallest_subnormal))
        most = min(_LARGEST, float(self._limits.max) / 2)
        sizes = [0, *np.clip([0, 1e-5, 1, most, edge, 4 * edge], least, most).tolist()]
        return {size: np.asarray(x * size, self._limits.dtype) for size in sorted(set(sizes))}

    def check(self, name: str, backend: Backend, scratch: Path) -> Check:
        """Against the exact result, with the fallback function that the model carries."""
        alone, shape = cut(self._model, self.node.outputs, self._inputs), self._few_rows
        scale = [array.astype(self._limits.dtype) for array in self._scale]
        ends = (*alone.graph.inputs, *alone.graph.outputs)
        for value, size in zip(ends, [shape, *(s.shape for s in scale), shape], strict=True):
            value.type, value.shape = ir.TensorType(self.dtype), ir.Shape(size)
        tensors = list(self.tensors(shape).values())
        file = Runnable.write(alone, scratch)
        cases = [dict(zip(file.input_types, [x, *scale], strict=True)) for x in tensors]
        floor = float(self._limits.smallest_normal) * max([1, *(abs(s).max() for s in self._scale)])
        error = max(
            elementwise_error(y, reference.forward(x, self.attributes, *scale), floor)
            for x, results in zip(tensors, file.run(backend, cases), strict=True)
            for (y,) in results.values()
        )
        limit = max(2 * float(self._limits.eps), self.summing_error)
        return Check(name, f"zero to large rows, {self.kind}", error, limit)
