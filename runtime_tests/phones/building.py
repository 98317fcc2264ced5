"""The smallest build of the libraries, installed, and the apps that use it."""

import re
import shutil
from pathlib import Path

from runtime_tests import builds

SMALLEST = {"L2NORM_TYPES": "float32", "L2NORM_GRADIENT": "OFF", "L2NORM_COSINE": "OFF"}
ARCHIVE = "lib/libl2norm_ort_static.a"


def install(build):
    builds.run("cmake", "--install", build, "--prefix", build / "prefix")
    return build / "prefix"


def build_apps(build, runtime, **definitions):
    """With `runtime` as ONNX Runtime's library, and the headers that `build` used."""
    cache = (build / "CMakeCache.txt").read_text()
    return builds.cmake_build(
        Path(__file__).parent / "apps",
        build / "apps",
        l2norm_DIR=build / "prefix/lib/cmake/l2norm",
        ONNXRUNTIME_INCLUDE_DIR=re.search("ONNXRUNTIME_INCLUDE_DIR:PATH=(.*)", cache)[1],
        ONNXRUNTIME_LIBRARY=shutil.copy(runtime, build / "libonnxruntime.so.1"),
        CMAKE_C_FLAGS="-Wall -Wextra -Werror",
        **definitions,
    )


def foreign_symbols(archive):
    """What the archive defines outside our namespace, our prefix and the standard library."""
    listing = builds.run("nm", "--defined-only", "--extern-only", "--format=just-symbols", archive)
    names = [name for name in listing.split() if not name.endswith(":")]
    assert "l2norm_ort_register" in names
    standard = r"DW\.ref\.|__clang_call_terminate|_Z(T[ISV]|GV)?Z?N?K?(St|9__gnu_cxx)"
    return [name for name in names if not re.match(f"l2norm_|_Z.*6l2norm|{standard}", name)]
