"""The little of CUDA's runtime that running an engine takes."""

import weakref
from typing import Any

import numpy as np

from l2norm.errors import L2NormError, needs_extra

with needs_extra("tensorrt"):
    from cuda.bindings import runtime


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != runtime.cudaError_t.cudaSuccess:
        raise L2NormError(f"CUDA failed with {status.name}")
    return values[0] if values else None


class Stream:
    """Ordered with the default stream, on which `Buffer` copies."""

    def __init__(self) -> None:
        self.handle = int(_checked(runtime.cudaStreamCreate()))
        weakref.finalize(self, runtime.cudaStreamDestroy, self.handle)

    def synchronize(self) -> None:
        _checked(runtime.cudaStreamSynchronize(self.handle))


class Buffer:
    def __init__(self, size: int) -> None:
        self.size = size
        # TensorRT wants an address for an empty tensor too.
        self.address = int(_checked(runtime.cudaMalloc(max(size, 1))))
        weakref.finalize(self, runtime.cudaFree, self.address)

    def write(self, array: np.ndarray) -> None:
        kind = runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        _checked(runtime.cudaMemcpy(self.address, array.ctypes.data, array.nbytes, kind))

    def read_into(self, array: np.ndarray) -> None:
        kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _checked(runtime.cudaMemcpy(array.ctypes.data, self.address, array.nbytes, kind))
