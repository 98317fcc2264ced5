"""Which of our libraries suits a session's execution providers.

ONNX Runtime gives a node to any provider that has a kernel for it before it considers the node's
function. So CPU kernels in a GPU session would copy each node's tensor to the host and back. With
no library, the function's standard ops stay on the GPU.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from l2norm.native import cuda, find_library

Providers = Sequence[str | tuple[str, dict[Any, Any]]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT = frozenset({"TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"})
CPU_LIBRARY, CUDA_LIBRARY = "l2norm_ort", "l2norm_ort_cuda"

_IN_HOST_MEMORY = {
    f"{name}ExecutionProvider" for name in ("CPU", "ACL", "Azure", "Dnnl", "Xnnpack")
}
# CPU and CUDA builds of ONNX Runtime include these, so their presence says nothing of the user.
_BUNDLED = {"CoreMLExecutionProvider", "TensorrtExecutionProvider"}


def names_of(providers: Providers) -> list[str]:
    return [provider if isinstance(provider, str) else provider[0] for provider in providers]


def accelerators(providers: Providers, available: Sequence[str]) -> list[str]:
    """Those that may get a node, in order. The CPU provider leaves none to those after it."""
    names = takewhile(CPU.__ne__, names_of(providers))
    return [name for name in names if name in available and name not in _IN_HOST_MEMORY]


def library_for(providers: Providers | None, available: Sequence[str]) -> str | None:
    """`providers` is None if the session may use any that is available."""
    if providers is None:
        # Plugins are listed after the CPU. Any accelerator may be the session's, so CUDA's
        # library, which holds CPU kernels too, suits only if there is no other.
        candidates = set(available) - _BUNDLED - {CPU}
        providers = sorted(candidates, key=lambda name: name == CUDA)
    for name in accelerators(providers, available):
        if name != CUDA:
            return None
        if (obstacle := cuda.why_unavailable_to_a_child()) != cuda.NO_GPU:
            return CUDA_LIBRARY if find_library(CUDA_LIBRARY) and not obstacle else None
    return CPU_LIBRARY
