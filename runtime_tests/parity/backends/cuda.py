"""The CUDA kernels: emulated on the host, and on a GPU through the C ABI and the PyTorch op."""

from functools import partial

from l2norm.native import cuda
from runtime_tests.cuda import calls, emulation
from runtime_tests.parity.backends import Backend, pytorch


def why_no_gpu():
    if reason := cuda.why_unavailable():
        return reason
    import torch

    return None if torch.cuda.is_available() else "this PyTorch was built without CUDA"


def _emulate(shift, reverse, *operands):
    library = emulation.library()
    library.emulator_reverse(reverse)
    return calls.call(library, calls.HostMemory(shift), *operands)


class Cuda(Backend):
    """Every pointer lies `shift` elements past an aligned address."""

    name = "CUDA"
    markers = ("gpu",)

    def __init__(self, shift=0):
        self.shift = shift

    def unavailable(self):
        return why_no_gpu()

    def call(self, *operands):
        return calls.call(cuda.library(), calls.GpuMemory(self.shift), *operands)

    def forward(self, case):
        return partial(self.call, case, None)

    def gradient(self, case):
        return partial(self.call, case)


class Emulated(Cuda):
    name = "CUDA, emulated"
    markers = ()
    case_count = 21

    def unavailable(self):
        return emulation.unavailable()

    def call(self, *operands):
        # Shifted calls also run their threads in reverse, which a race would show.
        return emulation.run(_emulate, self.shift, self.shift != 0, *operands)


class TorchCuda(pytorch.Eager):
    name = "PyTorch op, CUDA"
    markers = ("gpu",)
    device = "cuda"

    def unavailable(self):
        return why_no_gpu()


BACKENDS = [Emulated(), Cuda(), TorchCuda()]
