"""Training in ONNX Runtime, by two routes.

`generate_artifacts` serves the training API of onnxruntime-training 1.19.2. `export_step` writes
one step as a plain graph for any later ONNX Runtime, and `Trainer` drives that without PyTorch.
Names load on first use, since each needs other packages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from l2norm.training.artifacts import generate_artifacts
    from l2norm.training.step import export_step
    from l2norm.training.trainer import Trainer

__all__ = ["Trainer", "export_step", "generate_artifacts"]

_MODULES = dict(zip(__all__, ("trainer", "step", "artifacts"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
