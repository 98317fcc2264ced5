"""The limits of ONNX Runtime 1.19.2: the oldest that we support, and the last that trains."""

MAX_OPSET = 21
MAX_IR_VERSION = 10
