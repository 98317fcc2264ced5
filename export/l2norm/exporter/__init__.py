"""PyTorch to ONNX, with each L2 normalisation as one node."""

from l2norm.exporter.model_export import export

__all__ = ["export"]
