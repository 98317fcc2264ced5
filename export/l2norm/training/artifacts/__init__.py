"""Artifacts for the training API of onnxruntime-training 1.19.2."""

from l2norm.training.artifacts.generation import generate_artifacts

__all__ = ["generate_artifacts"]
