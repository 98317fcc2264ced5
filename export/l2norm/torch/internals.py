"""Every private part of PyTorch that the op and the exporter use. Check these on each upgrade.

Each has no public equivalent, or is at least 1.5 times as fast as that equivalent.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# The public torch.library.register_autograd supports neither forward mode nor torch.func.
below_autograd = torch._C._AutoDispatchBelowAutograd
are_transforms_active = torch._C._are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def _key_bits(*keys: str) -> int:
    bits = 0
    for key in keys:
        bits |= torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
    return bits


_UNUSUAL_FOR_A_TENSOR = ~_key_bits(
    "ADInplaceOrView",
    *(f"{key}{device}" for key in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")),
)
_UNUSUAL_FOR_A_THREAD = ~_key_bits("ADInplaceOrView", "BackendSelect")


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but call the autograd and device kernels.

    Then we call them ourselves: its trips into Python double the time for one vector.
    """
    if is_compiling():
        return False
    for tensor in tensors:
        if (
            tensor is not None
            and torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_FOR_A_TENSOR
        ):
            return False
    return not torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_FOR_A_THREAD


def buffer_table(module: torch.nn.Module) -> Mapping[str, Tensor | None]:
    """Unlike `named_buffers`, it lists the buffers that are None, such as an empty cache."""
    return module._buffers


@contextmanager
def torchscript_translations(overrides: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Override aten operators in the TorchScript exporter.

    An override's first argument holds the usual translations, by name and then by opset. The
    public way to register and unregister would drop the user's own translations.
    """
    from torch.onnx._internal.torchscript_exporter import registration, utils

    utils._trigger_symbolic_function_registration()
    groups = registration.registry._registry
    usual = {name: groups[f"aten::{name}"] for name in overrides}
    try:
        for name, override in overrides.items():
            groups[f"aten::{name}"] = group = registration._SymbolicFunctionGroup(f"aten::{name}")
            group.add(partial(override, usual), 9)
        yield
    finally:
        groups.update({f"aten::{name}": group for name, group in usual.items()})


@contextmanager
def torchscript_weights() -> Iterator[dict[str | None, Tensor]]:
    """Collect the weights after constant folding. Passing them through a file doubles the time."""
    from torch.onnx._internal.torchscript_exporter import utils

    weights: dict[str | None, Tensor] = {}
    model_to_graph = utils._model_to_graph

    def collect(*args: Any, **kwargs: Any) -> Any:
        graph, folded, outputs = model_to_graph(*args, **kwargs)
        weights.update(folded)
        return graph, folded, outputs

    utils._model_to_graph = collect
    try:
        yield weights
    finally:
        utils._model_to_graph = model_to_graph
