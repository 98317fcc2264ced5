"""Build and run TensorRT engines, in which our nodes are plugin layers or standard layers.

Importing this loads neither TensorRT nor CUDA.
"""

from l2norm.trt.building import build_engine, runner_for, with_standard_layers
from l2norm.trt.installation import (
    LIBRARY_REMEDY,
    has_library,
    installed,
    library_path,
    why_unavailable,
)
from l2norm.trt.registration import register
from l2norm.trt.running import Runner, load_engine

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
    "with_standard_layers",
]
