"""Rewrites for ONNX Runtime's training package. They need neither that package nor PyTorch."""
