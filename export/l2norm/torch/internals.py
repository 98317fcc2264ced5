"""Every private part of PyTorch that the package uses. Check these on each upgrade.

Each has no public equivalent, or is at least 1.5 times as fast as that equivalent.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_structure as tree_structure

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


def is_in_forward_mode() -> bool:
    """Otherwise no tensor has a tangent, and none need be asked."""
    return forward_ad._current_level >= 0


def current_stream(gpu: int) -> int:
    """Its handle. `torch.cuda.current_stream` would wrap it in a new object on each call."""
    return torch._C._cuda_getCurrentRawStream(gpu)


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


# The rest serves `export_step`. Its imports are slow, so they wait until they are needed.


def version(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


weight_norm = torch._weight_norm  # what both of PyTorch's weight normalisations call


def gradient_hooks(tensor: Tensor) -> Mapping[int, Callable[..., Any]]:
    return tensor._backward_hooks or {}


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def schema(operator: Any) -> Any:
    """None for what is no ATen operator."""
    return getattr(operator, "_schema", None)


def fake_mode(on_assumption: Callable[[Any], None]) -> Any:
    """A mode whose tensors hold no data. It reports each condition on sizes that it assumes."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Guards(list[Any]):
        def append(self, guard: Any) -> None:
            super().append(guard)
            on_assumption(guard.expr)

    shapes = ShapeEnv(specialize_zero_one=False)
    shapes.guards = Guards()
    return FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)


def new_size(mode: Any, example: int, least: int | None) -> torch.SymInt:
    """A number that a trace under this mode leaves variable."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    shapes = mode.shape_env
    source = ConstantSource(f"size_{len(shapes.var_to_range)}")
    symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC, positive=bool(least) or None)
    if least is not None:
        shapes.constrain_symbol_range(symbol, least, shapes.var_to_range[symbol].upper)
    return shapes.create_symintnode(symbol, hint=example)


def sizes_may_be_one() -> AbstractContextManager[None]:
    """Operators then take the path that is right for any size, as under `torch.onnx.export`."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def decompositions_of(operators: list[Any]) -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return get_decompositions(operators)
