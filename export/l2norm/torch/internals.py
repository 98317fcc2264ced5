"""Every private part of PyTorch that the package uses. Check these on each upgrade.

Each has no public equivalent, or is at least 1.5 times as fast as that equivalent.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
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


def variable_sizes(
    examples: Mapping[str, int], on_decision: Callable[[torch.SymBool, bool], None]
) -> tuple[Any, dict[str, Any]]:
    """A mode whose tensors hold no data, and sizes for them that a trace leaves variable."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    class Shapes(ShapeEnv):
        def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
            result = super().evaluate_sym_node(sym_node, *args, **kwargs)
            if sym_node.pytype is bool and sym_node.expr.free_symbols:
                on_decision(torch.SymBool(sym_node), bool(result))
            return result

    shapes = Shapes()
    sizes = {
        name: shapes.create_symintnode(
            shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC), hint=size
        )
        for name, size in examples.items()
    }
    return FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True), sizes


def core_decompositions() -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return core_aten_decompositions()


def decompositions_of(operators: list[Any]) -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return get_decompositions(operators)


def onnx_registry(opset: int) -> Any:
    """PyTorch's translations."""
    from torch.onnx._internal.exporter import _registration

    logging.getLogger(_registration.__name__).addFilter(lambda line: "torchvision" not in line.msg)
    return _registration.ONNXRegistry.from_torchlib(opset)


def onnx_decompositions(registry: Any) -> dict[Any, Callable[..., Any]]:
    """For the operators that have no translation of their own."""
    from torch.onnx._internal.exporter import _decomp

    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    return _decomp.create_onnx_friendly_decomposition_table(translated)


def promote_types(graph: torch.fx.GraphModule, is_mixed: Callable[[torch.fx.Node], bool]) -> None:
    """Cast each mixed node's operands to one type. PyTorch's own pass runs every node again."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.onnx._internal.fx.passes import type_promotion

    rules = type_promotion.TypePromotionTable()

    class Promoter(type_promotion._TypePromotionInterpreter):
        def run_node(self, n: torch.fx.Node) -> Any:
            if type_promotion.get_type_promotion_rule(n, rules) and is_mixed(n):
                return super().run_node(n)
            return n.meta.get("val")

    example = graph.graph.find_nodes(op="placeholder")[0].meta["val"]
    with example.fake_mode, enable_python_dispatcher():
        Promoter(graph, rules).run(enable_io_processing=False)


def translate_into(model: Any, graph: torch.fx.Graph, registry: Any) -> None:
    """`torch.onnx.export` would trace the graph twice more, which more than doubles the time."""
    from torch.onnx._internal.exporter import _core, _ir_passes

    for node in graph.nodes:
        node.meta["nn_module_stack"] = {}  # Without one, each node logs a warning.
    options: dict[str, Any] = {"owned_graphs": {}, "lower": "at_conversion", "registry": registry}
    _core._translate_fx_graph(graph, model, graph_like=model.graph, **options)
    _ir_passes.add_opset_imports(model)
