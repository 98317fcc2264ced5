"""What `trainable=True` adds to an export."""

from l2norm.exporter.training.settings import choose_opset, note_batch_statistics
from l2norm.exporter.training.trial import try_forward

__all__ = ["choose_opset", "note_batch_statistics", "try_forward"]
