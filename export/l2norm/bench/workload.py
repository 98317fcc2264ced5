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

    def __post_init__(self) -> None:
        if self.type not in spec.TYPES:
            raise L2NormError(f"the type must be one of {', '.join(spec.TYPES)}, not {self.type!r}")
        if min(self.shape, default=0) < 1:
            raise L2NormError(f"every size in a shape must be 1 or more, got {list(self.shape)}")
        if self.bytes > MAX_BYTES:
            raise L2NormError(f"shape {list(self.shape)} is over the limit of 2 GiB per tensor")
        spec.axis_span(self.axes, len(self.shape))

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} @ {','.join(map(str, self.axes))}"

    @property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(spec.TYPES[self.type])

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def attributes(self) -> spec.Attributes:
        """Those of `F.normalize`."""
        return spec.Attributes(self.axes, min_norm=1e-12)

    @property
    def is_last_axis(self) -> bool:
        return spec.axis_span(self.axes, len(self.shape)).stop == len(self.shape)


def _aligned(workload: Workload) -> np.ndarray:
    """Aligned as runtimes align their tensors, which NumPy does not do."""
    raw = np.zeros(workload.bytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + workload.bytes].view(workload.dtype).reshape(workload.shape)


class Buffers:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        names = spec.OPERATORS[spec.GRADIENT if workload.gradient else spec.FORWARD].inputs
        self.inputs = {name: _aligned(workload) for name in names}
        self.out = _aligned(workload)
        generator = np.random.default_rng(0)
        for array in self.inputs.values():
            # A prime period, so that rows differ although the values repeat.
            values = generator.standard_normal(min(array.size, 1_000_003), np.float32)
            array.reshape(-1)[:] = np.resize(values.astype(array.dtype), array.size)

    def error(self, result: np.ndarray) -> float:
        """Forward, in ULP; gradient, as a share of the contract's bound. On a spread of rows."""
        outer, length, inner = spec.collapse(self._workload.shape, self._workload.axes)
        count = min(outer * inner, max(2, _CHECKED_ELEMENTS // length))
        blocks, columns = np.divmod(np.linspace(0, outer * inner - 1, count, dtype=int), inner)
        rows = (
            array.reshape(outer, length, inner)[blocks, :, columns]
            for array in (result, *self.inputs.values())
        )
        attributes = spec.Attributes((-1,), *self._workload.attributes.epsilons)
        if self._workload.gradient:
            return reference.gradient_error(next(rows), next(rows), next(rows), attributes)
        return reference.forward_error(next(rows), next(rows), attributes)

    def as_float32(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The same bytes, for the floor: a plain pass should not pay for a slow 16-bit type."""
        size = self._workload.bytes // 4 * 4

        def view(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1).view(np.uint8)[:size].view(np.float32)

        return {name: view(array) for name, array in self.inputs.items()}, view(self.out)
