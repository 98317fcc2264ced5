"""Adding our library to session options, and sessions that have it."""

import os
import warnings
import weakref
from itertools import compress
from typing import TYPE_CHECKING, Any

from l2norm import spec
from l2norm.errors import L2NormError, needs_extra
from l2norm.native import require_library
from l2norm.native.cuda import REMEDY
from l2norm.ort.float16 import float16_kernels_if_exact
from l2norm.ort.providers import (
    CPU,
    CPU_LIBRARY,
    CUDA_LIBRARY,
    TENSORRT,
    Providers,
    accelerators,
    library_for,
    names_of,
)
from l2norm.ort.versions import operator_version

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
    On an accelerator that we have no kernel for, the file's functions run instead. The
    TensorRT providers refuse those, so they need `session` or a file of standard layers.
    """
    _check_options(session_options)
    if _may_use_tensorrt(providers or ()):
        warnings.warn(
            "a fused file does not open on a TensorRT provider: use l2norm.ort.session, or the "
            "file that `l2norm unfuse --tensorrt` writes, which needs no call of register",
            stacklevel=2,
        )
    _add_library(session_options, providers)
    return session_options


def _add_library(options: "onnxruntime.SessionOptions", providers: Providers | None) -> None:
    if wanted := library_for(providers, _available_providers()):
        options.register_custom_ops_library(library_path(cuda=wanted == CUDA_LIBRARY))
        _holding_kernels.add(options)
    elif providers and options in _holding_kernels:
        warnings.warn(
            "these session options already hold l2norm's CPU kernels, which will take its nodes "
            "off the accelerator: use new options",
            stacklevel=3,
        )


def session(
    path_or_model: "str | os.PathLike[str] | bytes | onnx.ModelProto",
    sess_options: "onnxruntime.SessionOptions | None" = None,
    providers: Providers | None = None,
    **kwargs: Any,
) -> "onnxruntime.InferenceSession":
    """An `onnxruntime.InferenceSession` that uses the kernels. Other arguments are passed on.

    A TensorRT provider gets a temporary copy of the model, with standard layers for our nodes.
    """
    with needs_extra("cpu"):
        import onnxruntime

    _check_options(options := sess_options or onnxruntime.SessionOptions())
    model = _path_or_bytes(path_or_model)
    if (version := operator_version(model)) is not None:
        spec.check_version(version)
    # Newer releases let the options name the providers. With none anywhere, sessions use the CPU.
    options_name_them = hasattr(options, "has_providers") and options.has_providers()
    in_use = providers or (None if options_name_them else [CPU])
    if version is not None and _may_use_tensorrt(in_use or [*TENSORRT]):
        from l2norm.ort.tensorrt import open_with_standard_layers

        opened = open_with_standard_layers(
            model, lambda copy: onnxruntime.InferenceSession(copy, options, providers, **kwargs)
        )
        if TENSORRT.intersection(in_use := opened.get_providers()):
            return opened
        # ONNX Runtime went on without TensorRT, and on other providers those layers are slow.
        del opened
        started = [name in in_use for name in names_of(providers or ())]
        providers = list(compress(providers or (), started))
        kwargs["provider_options"] = [
            *compress(kwargs.get("provider_options") or (), started)
        ] or None
    _add_library(options, in_use)
    with float16_kernels_if_exact(model):
        return onnxruntime.InferenceSession(model, options, providers, **kwargs)


def _check_options(options: object) -> None:
    with needs_extra("cpu"):
        import onnxruntime

    if not isinstance(options, onnxruntime.SessionOptions):
        raise L2NormError(f"expected SessionOptions, got {type(options).__name__}")


def _may_use_tensorrt(providers: Providers) -> bool:
    return not TENSORRT.isdisjoint(accelerators(providers, _available_providers()))


def _available_providers() -> list[str]:
    import onnxruntime

    # Some releases list a provider that is a plugin only among the devices. 1.19 has no plugins.
    devices = onnxruntime.get_ep_devices() if hasattr(onnxruntime, "get_ep_devices") else []
    return [*onnxruntime.get_available_providers(), *(device.ep_name for device in devices)]


def _path_or_bytes(model: Any) -> str | os.PathLike[str] | bytes:
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if not isinstance(model, str | os.PathLike | bytes):
        kind = type(model).__name__
        raise L2NormError(f"the model must be a path, bytes or an onnx.ModelProto, got {kind}")
    return model
