"""Build and run TensorRT engines that hold the operators as plugin layers.

Importing this loads neither TensorRT nor CUDA.
"""

from l2norm.trt.building import build_engine
from l2norm.trt.installation import (
    LIBRARY_REMEDY,
    has_library,
    installed,
    library_path,
    why_unavailable,
)
from l2norm.trt.registration import register
from l2norm.trt.running import Runner, load_engine, runner_for

__all__ = [
    "LIBRARY_REMEDY",
    "Runner",
    "build_engine",
    "has_library",
    "installed",
    "library_path",
    "load_engine",
    "register",
    "runner_for",
    "why_unavailable",
]
