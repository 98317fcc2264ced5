"""One call of the CUDA C ABI on NumPy arrays, in host memory or on a GPU."""

import itertools

import numpy as np

from l2norm import native
from runtime_tests.parity.backends.c_abi import poisoned_like, problem_of


def as_bytes(array):
    return array.reshape(-1).view(np.uint8)


class HostMemory:
    """Buffers that end where their allocation does, and start `shift` elements into it."""

    stream = None

    def __init__(self, shift=0):
        self.shift = shift

    def put(self, array, shift=None):
        if array is None:
            return None
        start = (self.shift if shift is None else shift) * array.itemsize
        return self.allocate(np.concatenate([np.zeros(start, np.uint8), as_bytes(array)]))[start:]

    def get(self, buffer, like):
        return None if like is None else self.read(buffer).view(like.dtype).reshape(like.shape)

    def workspace(self, size):
        """Full of ordinary numbers: the careful path would mend the harm of a stray NaN."""
        return self.put(np.full(size, 0x3F, np.uint8), shift=0) if size else None

    def addresses(self, *buffers):
        return [None if buffer is None else self.address(buffer) for buffer in buffers]

    def allocate(self, content):
        return content

    def read(self, buffer):
        return buffer.copy()

    def address(self, buffer):
        return buffer.ctypes.data


class GpuMemory(HostMemory):
    @property
    def stream(self):
        import torch

        return torch.cuda.current_stream().cuda_stream

    def allocate(self, content):
        import torch

        return torch.from_numpy(content).cuda()

    def read(self, buffer):
        return buffer.cpu().numpy()

    def address(self, buffer):
        return buffer.data_ptr()


def call(library, memory, case, dy, x, scale, overlay=()):
    """y if dy is None, else dx and dscale. `overlay` names the input that each lies over."""
    problem = problem_of(case)
    if dy is None:
        function, size = library.l2norm_cuda_forward, library.l2norm_cuda_forward_workspace(problem)
        inputs, results = {"x": x, "scale": scale}, [x]
    else:
        function = library.l2norm_cuda_backward
        size = library.l2norm_cuda_backward_workspace(problem, scale is not None)
        inputs, results = {"dy": dy, "x": x, "scale": scale}, [x, scale]
    inputs = {name: memory.put(array) for name, array in inputs.items()}
    outputs = [
        inputs[name] if name else memory.put(poisoned_like(result))
        for result, name in itertools.zip_longest(results, overlay)
    ]
    buffers = [*inputs.values(), *outputs, memory.workspace(size)]
    native.check(function(problem, *memory.addresses(*buffers), memory.stream))
    arrays = list(map(memory.get, outputs, results))
    return arrays[0] if dy is None else arrays
