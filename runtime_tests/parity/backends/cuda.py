"""The CUDA kernels: emulated on the host, and on a GPU from C, PyTorch and ONNX Runtime."""

from functools import partial
from importlib.util import find_spec

from l2norm import native, ort
from l2norm.native import cuda
from l2norm.ort.providers import CUDA, CUDA_LIBRARY
from runtime_tests.cuda import calls, emulation, stand_ins
from runtime_tests.parity.backends import Backend, onnx_file, pytorch


def why_no_gpu():
    if reason := cuda.why_unavailable():
        return reason
    import torch

    return None if torch.cuda.is_available() else "this PyTorch was built without CUDA"


def _emulate(gpu, shift, reverse, *operands):
    library = emulation.library(gpu)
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

    def __init__(self, shift=0, gpu=emulation.H100):
        super().__init__(shift)
        self.gpu = gpu

    def unavailable(self):
        return emulation.unavailable()

    def call(self, *operands):
        # Shifted calls also run their threads in reverse, which a race would show.
        return emulation.run(_emulate, self.gpu, self.shift, self.shift != 0, *operands)


class TorchCuda(pytorch.Eager):
    name = "PyTorch op, CUDA"
    markers = ("gpu",)
    device = "cuda"

    def unavailable(self):
        return why_no_gpu()


class CudaProvider(onnx_file.OnnxRuntime):
    directions = Backend.directions  # A cosine has no CUDA kernel.
    markers = ("gpu",)
    case_count = 21

    def __init__(self):
        self.name = "ONNX Runtime, CUDA provider"

    def unavailable(self):
        if reason := cuda.why_unavailable():
            return reason
        if not native.find_library(CUDA_LIBRARY) or not find_spec("onnxruntime"):
            return "it needs onnxruntime-gpu and a full installation of l2norm"
        import onnxruntime

        return None if CUDA in onnxruntime.get_available_providers() else "needs onnxruntime-gpu"

    def session(self, model):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return ort.session(model, options, [CUDA])


class CudaProviderOverStandIns(onnx_file.OnnxFile):
    name = "ONNX Runtime, CUDA provider over stand-ins"
    directions = Backend.directions
    case_count = 3  # with no scale, with one, and with one for each position

    def unavailable(self):
        return emulation.unavailable() if emulation.ONNXRUNTIME_GPU else stand_ins.NO_WHEEL

    def load(self, model, case):
        from runtime_tests.cuda.provider_calls import run_on_the_gpu

        return partial(stand_ins.machine("cuda").run, run_on_the_gpu, model.SerializeToString())


BACKENDS = [Emulated(), Cuda(), TorchCuda(), CudaProvider(), CudaProviderOverStandIns()]
