"""How the C ABI is called on each device: PyTorch's threads on the CPU, its stream on a GPU."""

import ctypes
import functools
import mmap
import sys
from pathlib import Path

import torch
from torch import Tensor

from l2norm.native import Problem, check, cpu, cuda
from l2norm.torch import internals

_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_HUGE_PAGE = 2 << 20
# A100, H100 and B200, with their kin. Most other GPUs run float64 at 1/32 of the rate or less.
_FAST_AT_FLOAT64 = (8, 0), (9, 0), (10, 0)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@functools.cache
def _torch_threads() -> object:
    """PyTorch's intra-op pool, through its stable C ABI, so that no build needs its headers."""
    name = _TORCH_LIBRARY.get(sys.platform, "libtorch_cpu.so")
    shim = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
    functions = cpu.library().l2norm_range_parallel_for, shim.torch_parallel_for
    addresses = (ctypes.cast(function, ctypes.c_void_p) for function in functions)
    return ctypes.byref(cpu.ThreadPool(*addresses))


def _ask_for_huge_pages(output: Tensor) -> None:
    """Faulting in a fresh tensor 4 kB at a time takes several times as long as the kernel."""
    if sys.platform == "linux":
        skipped = -output.data_ptr() % _HUGE_PAGE
        size = (output.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        start = ctypes.c_void_p(output.data_ptr() + skipped)
        ctypes.pythonapi.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def allocate_like(x: Tensor) -> Tensor:
    """A dense tensor whose axes lie in memory in the order of x's."""
    output = torch.empty_like(x)
    if output.nbytes >= 2 * _HUGE_PAGE and output.is_cpu:
        _ask_for_huge_pages(output)
    return output


@functools.cache
def gpu_has_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not cuda.is_built():
        return False
    with torch.cuda.device(device):
        return cuda.why_unavailable() is None


def has_fast_float64(x: Tensor) -> bool:
    """Whether x is on a GPU where float64 arithmetic keeps up with memory."""
    if not x.is_cuda or torch.version.hip:
        return False
    gpu = torch.cuda.get_device_properties(x.device)
    return (gpu.major, gpu.minor) in _FAST_AT_FLOAT64


def _launch_on_gpu(
    function: "ctypes._NamedFuncPointer",
    problem: Problem,
    addresses: tuple[int | None, ...],
    workspace_bytes: int,
    gpu: int,
) -> None:
    workspace = None
    if workspace_bytes:
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device="cuda")
    check(function(problem, *addresses, _address(workspace), internals.current_stream(gpu)))


def forward(problem: Problem, x: Tensor, scale: Tensor | None, y: Tensor) -> None:
    addresses = x.data_ptr(), _address(scale), y.data_ptr()
    if x.is_cpu:
        check(cpu.library().l2norm_cpu_forward(problem, *addresses, _torch_threads()))
        return
    library, gpu = cuda.library(), x.get_device()
    with torch.cuda.device(gpu):
        workspace = library.l2norm_cuda_forward_workspace(problem)
        _launch_on_gpu(library.l2norm_cuda_forward, problem, addresses, workspace, gpu)


def backward(
    problem: Problem, dy: Tensor, x: Tensor, scale: Tensor | None, dx: Tensor, dscale: Tensor | None
) -> None:
    addresses = dy.data_ptr(), x.data_ptr(), _address(scale), dx.data_ptr(), _address(dscale)
    if x.is_cpu:
        check(cpu.library().l2norm_cpu_backward(problem, *addresses, _torch_threads()))
        return
    library, gpu = cuda.library(), x.get_device()
    with torch.cuda.device(gpu):
        workspace = library.l2norm_cuda_backward_workspace(problem, dscale is not None)
        _launch_on_gpu(library.l2norm_cuda_backward, problem, addresses, workspace, gpu)
