"""How the C ABI is called on each device: PyTorch's threads on the CPU, its stream on a GPU."""

import ctypes
import functools
import mmap
import sys
from pathlib import Path

import torch
from torch import Tensor

from l2norm.native import Problem, check, cpu, cuda

_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_HUGE_PAGE = 2 << 20
_OLDEST_GPU = (7, 5)


def _addresses(tensors: tuple[Tensor | None, ...]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


@functools.cache
def _torch_threads() -> cpu.ThreadPool:
    """PyTorch's intra-op pool, through its stable C ABI, so that no build needs its headers."""
    name = _TORCH_LIBRARY.get(sys.platform, "libtorch_cpu.so")
    shim = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
    functions = cpu.library().l2norm_range_parallel_for, shim.torch_parallel_for
    return cpu.ThreadPool(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))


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
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and cuda.is_built() and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def _launch_on_gpu(
    function: "ctypes._NamedFuncPointer",
    problem: Problem,
    workspace_bytes: int,
    *tensors: Tensor | None,
) -> None:
    workspace = None
    if workspace_bytes:
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    check(function(problem, *_addresses((*tensors, workspace)), stream))


def forward(problem: Problem, x: Tensor, scale: Tensor | None, y: Tensor) -> None:
    if x.is_cpu:
        addresses = _addresses((x, scale, y))
        check(cpu.library().l2norm_cpu_forward(problem, *addresses, _torch_threads()))
        return
    with torch.cuda.device(x.device):
        workspace = cuda.library().l2norm_cuda_forward_workspace(problem)
        _launch_on_gpu(cuda.library().l2norm_cuda_forward, problem, workspace, x, scale, y)


def backward(
    problem: Problem, dy: Tensor, x: Tensor, scale: Tensor | None, dx: Tensor, dscale: Tensor | None
) -> None:
    tensors = dy, x, scale, dx, dscale
    if x.is_cpu:
        check(cpu.library().l2norm_cpu_backward(problem, *_addresses(tensors), _torch_threads()))
        return
    with torch.cuda.device(x.device):
        workspace = cuda.library().l2norm_cuda_backward_workspace(problem, dscale is not None)
        _launch_on_gpu(cuda.library().l2norm_cuda_backward, problem, workspace, *tensors)
