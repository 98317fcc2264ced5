"""Putting plugins into TensorRT's registry."""

import functools
import threading

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.installation import library_fits, library_path, tensorrt
from l2norm.trt.log import logger

_lock = threading.Lock()


@functools.cache
def register_standard_plugins() -> None:
    """RoiAlign, DeformConv and others need them. trtexec does this, but the parser does not."""
    if hasattr(tensorrt(), "init_libnvinfer_plugins"):  # The lean runtime has none.
        tensorrt().init_libnvinfer_plugins(logger(), "")


def register() -> None:
    """Make the plugin known to this process's builders and runtimes. Safe to call again.

    It is the C++ plugin if that was built for this TensorRT, and else the Python one.
    """
    registry = tensorrt().get_plugin_registry()
    with _lock:
        if any(creator.plugin_namespace == spec.DOMAIN for creator in registry.all_creators):
            return
        if library_fits():
            if registry.load_library(library_path()) is None:
                raise L2NormError(f"TensorRT could not load {library_path()!r}")
            return
        cuda.library()  # Its absence is an error now, not in the middle of a build.
        from l2norm.trt.plugin import CREATORS

        for creator in CREATORS:
            registry.register_creator(creator, creator.plugin_namespace)
