"""One training step (loss, gradients, update) as a plain ONNX graph. PyTorch differentiates."""

from l2norm.errors import needs_extra

with needs_extra("torch"):
    from l2norm.training.step.exporting import export_step

__all__ = ["export_step"]
