"""Run the operators on our kernels in ONNX Runtime."""

from l2norm.ort.sessions import library_path, register, session

__all__ = ["library_path", "register", "session"]
