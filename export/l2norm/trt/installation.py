"""Which TensorRT this process uses, and which of our parts are there for it."""

import ctypes
import functools
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from l2norm.errors import needs_extra
from l2norm.native import cuda, find_library, require_library

LIBRARY_REMEDY = (
    "It is built from source on Linux, with nvcc and TensorRT's headers: "
    "pip install . -C cmake.define.TENSORRT_INCLUDE_DIR=FOLDER"
)

_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_lean")


def _module_name() -> str | None:
    """The one that the program has imported, or else the first that is installed."""
    imported = [name for name in _MODULES if name in sys.modules]
    return next(iter(imported), None) or next(filter(find_spec, _MODULES), None)


@functools.cache
def tensorrt() -> Any:
    """The TensorRT module. A process uses one, since each has its own plugin registry."""
    with needs_extra("tensorrt"):
        module = import_module(_module_name() or _MODULES[0])
    if module.__name__ == "tensorrt_rtx" and sys.platform == "linux":
        # Without it the parser aborts the process: see plugin/tensorrt/CMakeLists.txt.
        remedy = "Install l2norm from source, without L2NORM_CUDA=OFF."
        ctypes.CDLL(str(require_library("l2norm_rtx_alias", remedy)))
    return module


def is_rtx() -> bool:
    """Whether it is TensorRT-RTX, which times nothing while it builds, and so needs no GPU."""
    return bool(tensorrt().__name__ == "tensorrt_rtx")


def installed() -> str | None:
    """The module's name and version, such as "tensorrt_rtx 1.7.1.116"."""
    name = _module_name()
    return name and f"{name} {import_module(name).__version__}"


def has_library() -> bool:
    """Whether this installation has the C++ plugin."""
    return find_library("l2norm_trt") is not None


def library_path() -> str:
    """The C++ plugin, for `trtexec --dynamicPlugins` and `IPluginRegistry::loadLibrary`."""
    return str(require_library("l2norm_trt", LIBRARY_REMEDY))


def library_fits() -> bool:
    """Whether the C++ plugin is there, and was built for this version of TensorRT."""
    major, minor = map(int, tensorrt().__version__.split(".")[:2])
    return has_library() and bool(ctypes.CDLL(library_path()).l2norm_trt_fits(major, minor))


def why_unavailable(*, plugin: bool = True) -> str | None:
    """Why engines, with or without our plugin, cannot be built and run here. None if they can."""
    if _module_name() in (None, "tensorrt_lean"):
        return "TensorRT is not installed"
    if not cuda.devices():
        return cuda.NO_GPU
    if not find_spec("polygraphy"):
        return "polygraphy, which runs engines, is not installed"
    return cuda.why_unavailable() if plugin else None
