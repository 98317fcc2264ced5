"""One thing to time, and the buffers that every peer reads and writes."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import helper

from l2norm import reference, spec
from l2norm.errors import L2NormError

MAX_BYTES = 2 << 30
_CHECKED_ELEMENTS = 1 << 18
_ALIGNMENT = 64


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    axes: tuple[int, ...] = (-1,)
    type: str = "float32"
    gradient: bool = False
    threads: int = 1
    other: tuple[int, ...] | None = None  # for a cosine similarity, the second shape
    all_pairs: bool = False  # Then `shape` is the table, and `other` the queries.
    table_type: str | None = None  # for a cosine whose tensor of `shape` has a narrower type

    def __post_init__(self) -> None:
        if self.type not in spec.TYPES:
            raise L2NormError(f"the type must be one of {', '.join(spec.TYPES)}, not {self.type!r}")
        narrower = [
            name
            for name, number in spec.COSINE_INPUT_TYPES.items()
            if spec.is_widening(number, spec.TYPES[self.type])
        ]
        if self.table_type not in (None, self.type, *narrower):
            raise L2NormError(
                f"beside {self.type}, the table's type must be one of {', '.join(narrower)}, "
                f"not {self.table_type!r}"
            )
        if min(self.shape, default=0) < 1:
            raise L2NormError(f"every size in a shape must be 1 or more, got {list(self.shape)}")
        if self.bytes > MAX_BYTES:
            raise L2NormError(f"shape {list(self.shape)} is over the limit of 2 GiB per tensor")
        span = spec.axis_span(self.axes, len(self.shape))
        if self.other is None:
            return
        if self.gradient:
            raise L2NormError("a cosine similarity has no gradient node")
        if self.all_pairs:
            self._check_all_pairs(self.other)
            return
        other = (1,) * (len(self.shape) - len(self.other)) + self.other
        if len(other) > len(self.shape) or any(
            size != whole and (size != 1 or axis in span)
            for axis, (size, whole) in enumerate(zip(other, self.shape, strict=True))
        ):
            raise L2NormError(
                f"the shape {list(self.other)} must equal {list(self.shape)} on the normalised "
                "axes, and broadcast to it on the others"
            )
        object.__setattr__(self, "other", other)

    def _check_all_pairs(self, queries: tuple[int, ...]) -> None:
        if not (len(self.shape) == len(queries) == 2 and self.is_last_axis and self.axes[1:] == ()):
            raise L2NormError("all pairs take two shapes of ROWSxLENGTH, along their last axis")
        if queries[0] < 1 or queries[1] != self.shape[1]:
            raise L2NormError(f"{list(queries)} must have rows as long as {list(self.shape)}")
        if queries[0] * max(self.shape) * self.dtype.itemsize > MAX_BYTES:
            raise L2NormError("the queries or their scores are over the limit of 2 GiB per tensor")

    def __str__(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in (self.shape, self.other) if shape)
        return f"{' with '.join(shapes)} @ {','.join(map(str, self.axes))}"

    @property
    def op(self) -> str:
        if self.other:
            return spec.PAIRWISE if self.all_pairs else spec.COSINE
        return spec.GRADIENT if self.gradient else spec.FORWARD

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each of the node's inputs."""
        stored = spec.COSINE_INPUT_TYPES[self.table_type or self.type]
        first = self.shape, helper.tensor_dtype_to_np_dtype(stored)
        second = self.other or self.shape, self.dtype
        tensors = (second, first) if self.all_pairs else (first, second)
        return dict(zip(spec.OPERATORS[self.op].inputs, tensors, strict=False))

    @property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(spec.TYPES[self.type])

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def attributes(self) -> spec.Attributes:
        """Those of `F.cosine_similarity` or `F.normalize`, as a node stores them."""
        if self.all_pairs:
            return spec.PairwiseAttributes(min_norm=float(np.float32(1e-12)))
        if self.other:
            return spec.CosineAttributes(self.axes, min_norm=float(np.float32(1e-8)))
        return spec.Attributes(self.axes, min_norm=float(np.float32(1e-12)))

    @property
    def is_last_axis(self) -> bool:
        return spec.axis_span(self.axes, len(self.shape)).stop == len(self.shape)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned as runtimes align their tensors, which NumPy does not do."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class Buffers:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.inputs = {name: aligned(*tensor) for name, tensor in workload.inputs.items()}
        shapes = [array.shape for array in self.inputs.values()]
        [out_shape] = spec.OPERATORS[workload.op].output_shapes(shapes, workload.attributes)
        self.out = aligned(out_shape, workload.dtype)
        generator = np.random.default_rng(0)
        for array in self.inputs.values():
            # A prime period, so that rows differ although the values repeat.
            values = generator.standard_normal(min(array.size, 1_000_003), np.float32)
            if array.dtype.kind in "iu":
                values = values * 20 + np.iinfo(array.dtype).min + 128
            array.reshape(-1)[:] = np.resize(values.astype(array.dtype), array.size)

    def error(self, result: np.ndarray) -> float:
        """Forward, in ULP; otherwise as a share of the contract's bound. On a spread of rows."""
        workload = self._workload
        if workload.all_pairs:
            a, b = self.inputs.values()
            most = max(2, _CHECKED_ELEMENTS // max(a.shape[1], math.isqrt(_CHECKED_ELEMENTS)))
            i, j = (np.linspace(0, len(x) - 1, min(len(x), most), dtype=int) for x in (a, b))
            return reference.pairwise_cosine_error(
                result[np.ix_(i, j)], a[i], b[j], workload.attributes
            )
        outer, length, inner = spec.collapse(workload.shape, workload.axes)
        count = min(outer * inner, max(2, _CHECKED_ELEMENTS // length))
        chosen = np.linspace(0, outer * inner - 1, count, dtype=int)
        blocks, columns = np.divmod(chosen, inner)

        def rows(array: np.ndarray) -> np.ndarray:
            return array.reshape(outer, length, inner)[blocks, :, columns]

        inputs = [rows(np.broadcast_to(x, workload.shape)) for x in self.inputs.values()]
        attributes = spec.Attributes((-1,), *workload.attributes.epsilons)
        if workload.other:
            return reference.cosine_error(result.ravel()[chosen], inputs[0], inputs[1], attributes)
        if workload.gradient:
            return reference.gradient_error(rows(result), inputs[0], inputs[1], attributes)
        return reference.forward_error(rows(result), inputs[0], attributes)

    def as_float32(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The same bytes: a plain pass should not pay for a slow 16-bit type."""

        def view(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1).view(np.uint8)[: array.nbytes // 4 * 4].view(np.float32)

        return {name: view(array) for name, array in self.inputs.items()}, view(self.out)
