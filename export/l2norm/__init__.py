"""One L2 normalisation operator for PyTorch, ONNX Runtime and TensorRT.

Names load on first use, so that importing the package loads no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from l2norm.errors import L2NormError

if TYPE_CHECKING:
    from l2norm import ort, torch, training, trt
    from l2norm.exporter import export
    from l2norm.graph import Report, fuse, unfuse

__all__ = ["L2NormError", "Report", "export", "fuse", "ort", "torch", "training", "trt", "unfuse"]

_DEFINED_IN = {"export": "exporter", "fuse": "graph", "unfuse": "graph", "Report": "graph"}


def __getattr__(name: str) -> Any:
    if name in _DEFINED_IN:
        return getattr(import_module(f"l2norm.{_DEFINED_IN[name]}"), name)
    if name in __all__:
        return import_module(f"l2norm.{name}")
    raise AttributeError(f"module 'l2norm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
