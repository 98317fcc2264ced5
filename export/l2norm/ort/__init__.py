"""Run the operators on our kernels in ONNX Runtime."""

import os
from typing import TYPE_CHECKING, Any

from l2norm.errors import needs_extra
from l2norm.native import require_library

if TYPE_CHECKING:
    import onnx
    import onnxruntime


def library_path() -> str:
    """The custom-op library, for any ONNX Runtime API that loads one."""
    return str(require_library("l2norm_ort"))


def register(session_options: "onnxruntime.SessionOptions") -> "onnxruntime.SessionOptions":
    """Make sessions created with these options use the kernels. Returns the same options."""
    session_options.register_custom_ops_library(library_path())
    return session_options


def session(
    path_or_model: "str | os.PathLike[str] | bytes | onnx.ModelProto",
    sess_options: "onnxruntime.SessionOptions | None" = None,
    **kwargs: Any,
) -> "onnxruntime.InferenceSession":
    """An `onnxruntime.InferenceSession` that uses the kernels. Other arguments are passed on."""
    with needs_extra("cpu"):
        import onnxruntime

    options = register(sess_options or onnxruntime.SessionOptions())
    if not isinstance(path_or_model, str | os.PathLike | bytes):
        path_or_model = path_or_model.SerializeToString()
    return onnxruntime.InferenceSession(path_or_model, options, **kwargs)
