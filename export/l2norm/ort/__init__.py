"""Run the operators on our kernels in ONNX Runtime."""

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from l2norm.errors import L2NormError, needs_extra
from l2norm.native import require_library
from l2norm.native.cuda import REMEDY
from l2norm.ort.providers import CPU, CPU_LIBRARY, CUDA_LIBRARY, Providers, library_for
from l2norm.ort.versions import check_operator_version

if TYPE_CHECKING:
    import onnx
    import onnxruntime

__all__ = ["library_path", "register", "session"]

# Session options -> their library. A configuration entry would not do: the options that a session
# hands back keep their entries but lose their libraries' operators.
_registered: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def library_path(*, cuda: bool = False) -> str:
    """The custom-op library, for any ONNX Runtime API that loads one.

    With `cuda`, the one for sessions on the CUDA provider. It holds the CPU kernels too.
    """
    return str(require_library(CUDA_LIBRARY, REMEDY) if cuda else require_library(CPU_LIBRARY))


def register(
    session_options: "onnxruntime.SessionOptions", providers: Providers | None = None
) -> "onnxruntime.SessionOptions":
    """Make sessions created with these options use the kernels. Returns the same options.

    `providers` are those that the sessions will get; by default, any that this ONNX Runtime has.
    On an accelerator that we have no kernel for, the file's functions run instead.
    """
    with needs_extra("cpu"):
        import onnxruntime

    if not isinstance(session_options, onnxruntime.SessionOptions):
        raise L2NormError(f"expected SessionOptions, got {type(session_options).__name__}")
    wanted = library_for(providers, onnxruntime.get_available_providers())
    with _lock:
        registered = _registered.get(session_options)
        if registered is None and wanted is not None:
            session_options.register_custom_ops_library(library_path(cuda=wanted == CUDA_LIBRARY))
            _registered[session_options] = wanted
        elif wanted not in (registered, CPU_LIBRARY):
            raise L2NormError(
                "these session options already hold l2norm's kernels for other execution "
                "providers, which would take its nodes off the accelerator: use new options"
            )
    return session_options


def session(
    path_or_model: "str | os.PathLike[str] | bytes | onnx.ModelProto",
    sess_options: "onnxruntime.SessionOptions | None" = None,
    providers: Providers | None = None,
    **kwargs: Any,
) -> "onnxruntime.InferenceSession":
    """An `onnxruntime.InferenceSession` that uses the kernels. Other arguments are passed on."""
    with needs_extra("cpu"):
        import onnxruntime

    options = sess_options or onnxruntime.SessionOptions()
    # Newer releases let the options name the providers. With none anywhere, sessions use the CPU.
    options_name_them = hasattr(options, "has_providers") and options.has_providers()
    register(options, providers or (None if options_name_them else [CPU]))
    if hasattr(path_or_model, "SerializeToString"):
        path_or_model = path_or_model.SerializeToString()
    if not isinstance(path_or_model, str | os.PathLike | bytes):
        kind = type(path_or_model).__name__
        raise L2NormError(f"the model must be a path, bytes or an onnx.ModelProto, got {kind}")
    check_operator_version(path_or_model)
    return onnxruntime.InferenceSession(path_or_model, options, providers, **kwargs)
