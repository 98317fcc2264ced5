"""Adding our library to session options, and sessions that have it."""

import os
import warnings
import weakref
from typing import TYPE_CHECKING, Any

from l2norm.errors import L2NormError, needs_extra
from l2norm.native import require_library
from l2norm.native.cuda import REMEDY
from l2norm.ort.float16 import float16_kernels_if_exact
from l2norm.ort.providers import CPU, CPU_LIBRARY, CUDA_LIBRARY, Providers, library_for
from l2norm.ort.versions import check_operator_version

if TYPE_CHECKING:
    import onnx
    import onnxruntime

# Only to warn: kernels cannot be taken out of options again.
_holding_kernels: weakref.WeakSet[object] = weakref.WeakSet()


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
    # Some releases list a provider that is a plugin only among the devices. 1.19 has no plugins.
    devices = onnxruntime.get_ep_devices() if hasattr(onnxruntime, "get_ep_devices") else []
    available = [*onnxruntime.get_available_providers(), *(device.ep_name for device in devices)]
    if wanted := library_for(providers, available):
        session_options.register_custom_ops_library(library_path(cuda=wanted == CUDA_LIBRARY))
        _holding_kernels.add(session_options)
    elif providers and session_options in _holding_kernels:
        warnings.warn(
            "these session options already hold l2norm's CPU kernels, which will take its nodes "
            "off the accelerator: use new options",
            stacklevel=2,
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
    with float16_kernels_if_exact(path_or_model):
        return onnxruntime.InferenceSession(path_or_model, options, providers, **kwargs)
