"""Rewrites an exported step into the standard operators that ONNX Runtime's CPU runs fastest."""

from l2norm.training.step.faster.channels_last import speed_up
from l2norm.training.step.faster.placeholders import TRANSLATIONS

__all__ = ["TRANSLATIONS", "speed_up"]
