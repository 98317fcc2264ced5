"""The C++ TensorRT plugin, built without the CPU kernels."""

import functools
import os

import pytest

from runtime_tests import builds
from runtime_tests.cuda import emulation

BUILD = builds.ROOT / "build" / "cuda"
HEADERS = os.environ.get("TENSORRT_INCLUDE_DIR", "")


@functools.cache
def built():
    """The folder of the installed libraries, for the oldest GPUs and as PTX for the rest."""
    if reason := emulation.unavailable():
        pytest.skip(reason)
    with emulation.locked(BUILD):
        builds.cmake_build(
            builds.ROOT,
            BUILD,
            L2NORM_CPU="OFF",
            L2NORM_CUDA="ON",
            TENSORRT_INCLUDE_DIR=HEADERS,
            CMAKE_CUDA_ARCHITECTURES=75,
            CMAKE_COMPILE_WARNING_AS_ERROR="ON",
            CMAKE_INSTALL_LIBDIR="lib",
        )
        builds.run("cmake", "--install", BUILD, "--prefix", BUILD / "installed")
    return BUILD / "installed" / "lib"
