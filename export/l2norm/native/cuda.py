"""ctypes declarations of l2norm_cuda.h, and what this machine has to run it on."""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from l2norm.errors import L2NormError
from l2norm.native import Problem, check, find_library, require_library

NO_GPU = "no NVIDIA GPU with a working driver was found"
REMEDY = (
    "It comes with the wheel for Linux x86-64. Elsewhere, install l2norm from source, "
    "with the CUDA toolkit's nvcc, 12.0 or later, on PATH."
)

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Device(NamedTuple):
    name: str
    capability: tuple[int, ...]


def is_built() -> bool:
    """Whether this installation has the CUDA kernels. Loads nothing."""
    return find_library("l2norm_cuda") is not None


def load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    problem, error, size = ctypes.POINTER(Problem), ctypes.c_char_p, ctypes.c_size_t
    signatures: list[tuple[Any, list[Any], Any]] = [
        (loaded.l2norm_cuda_forward_workspace, [problem], size),
        (loaded.l2norm_cuda_backward_workspace, [problem, ctypes.c_int32], size),
        (loaded.l2norm_cuda_workspace_bound, [problem, ctypes.c_int32], size),
        (loaded.l2norm_cuda_forward, [problem, *[ctypes.c_void_p] * 5], error),
        (loaded.l2norm_cuda_backward, [problem, *[ctypes.c_void_p] * 7], error),
        (loaded.l2norm_cuda_check_device, [], error),
    ]
    for function, arguments, result in signatures:
        function.argtypes, function.restype = arguments, result
    return loaded


@functools.cache
def library() -> ctypes.CDLL:
    return load(require_library("l2norm_cuda", REMEDY))


def devices() -> list[Device]:
    """The GPUs that NVIDIA's driver shows. Needs no library of ours."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe_device(driver, ordinal) for ordinal in range(count.value)]


def _describe_device(driver: ctypes.CDLL, ordinal: int) -> Device:
    device, value, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetName(name, len(name), device)
    capability = []
    for attribute in _CAPABILITY_ATTRIBUTES:
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        capability.append(value.value)
    return Device(name.value.decode(), tuple(capability))


def why_unavailable() -> str | None:
    """Why the CUDA kernels cannot run here and what to do about it, or None if they can."""
    if not devices():
        return NO_GPU
    try:
        check(library().l2norm_cuda_check_device())
    except (L2NormError, OSError) as error:
        return str(error)
    return None


def why_unavailable_to_a_child() -> str | None:
    """`why_unavailable`, asked in another process.

    Asking initialises CUDA, and workers that are forked after that cannot use the GPU.
    """
    return _ask_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _ask_a_child(_visible_devices: str | None) -> str | None:
    if getattr(sys, "frozen", False):  # sys.executable would start the application again.
        return "a frozen application cannot ask the driver without initialising CUDA"
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import why_unavailable as why"
    command = [sys.executable, "-c", f"{code}; print(why() or '')", *map(str, sys.path)]
    try:
        return subprocess.check_output(command, text=True, timeout=60).strip() or None
    except (OSError, subprocess.SubprocessError) as error:
        return f"the driver could not be asked: {error}"
