"""Sizes and numbers that depend on a batch's values, such as the length of `x[mask]`.

PyTorch's tracer has no example for them, and so cannot pass an `if`. Here the trace so far is run
on the example batch, and the size becomes a variable like any size of an input.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from onnxscript import opset18
from torch import SymInt, Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int
from torch.utils.weak import WeakIdKeyDictionary

from l2norm.errors import L2NormError
from l2norm.exporter import places
from l2norm.torch import internals
from l2norm.torch.internals import tree_leaves, tree_map_only
from l2norm.training.step.sizes import Sizes, Symbol, symbol_of

aten = torch.ops.aten
op: Any = opset18  # Its annotations describe eager tensors, not a graph's values.
_INDEXED_WRITES = {aten.index_put.default, aten.index_put_.default}
_ORDERINGS = {aten.lt, aten.le, aten.gt, aten.ge}
_FINDERS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

# By fake mode, then by key. A graph is traced again on its way to ONNX, and must find the same.
_VARIABLES: weakref.WeakKeyDictionary[Any, "weakref.ref[DataSizes]"] = weakref.WeakKeyDictionary()


@torch.library.custom_op("l2norm::with_variable_shape", mutates_args=())
def _with_variable_shape(x: Tensor, key: int) -> Tensor:
    return x.contiguous().clone()


@torch.library.custom_op("l2norm::as_variable", mutates_args=())
def _as_variable(x: Tensor, key: int) -> int:
    return int(x)


def _variables(x: Any, key: int) -> Any:
    return _VARIABLES[x.fake_mode]().variables[key]  # type: ignore[union-attr]


_with_variable_shape.register_fake(lambda x, key: x.new_empty(_variables(x, key)))
_as_variable.register_fake(_variables)


def _same(x: Any, key: int) -> Any:
    return op.Identity(x)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.l2norm.with_variable_shape.default: _same,
    torch.ops.l2norm.as_variable.default: _same,
}


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class DataSizes(internals.TorchDispatchMode):
    def __init__(self, sizes: Sizes, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.variables: list[Any] = []
        self.tensors: list[Tensor] = []  # that hold them
        self.sources: dict[Symbol, tuple[int, int | None]] = {}  # which tensor, and which axis
        self._made: list[tuple[SymInt, str]] = []
        self._sizes, self._examples = sizes, iter(examples)
        self._values: dict[fx.Node, Any] = {}
        self._positions = WeakIdKeyDictionary()
        self._thresholded = WeakIdKeyDictionary()
        _VARIABLES[sizes.mode] = weakref.ref(self)

    @property
    def fixed(self) -> list[tuple[int, str]]:
        """The sizes that the traced code does not let vary, with their places."""
        return [(int(size), place) for size, place in self._made if is_concrete_int(size)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and not args[0].is_floating_point():
            return self._number(args[0])
        if func is aten.equal.default:
            return args[0].shape == args[1].shape and self._number((args[0] == args[1]).all())
        if func is aten.masked_select.default:
            x, mask = torch.broadcast_tensors(*args)
            func, args = aten.index.Tensor, (x, [mask])
        if func in _INDEXED_WRITES and (filled := _masked_fill(*args, **kwargs)) is not None:
            return args[0].copy_(filled) if func is aten.index_put_.default else filled
        if func is aten.index.Tensor or func in _INDEXED_WRITES:
            indices = [self._positions_in(i) if _is_mask(i) else [i] for i in args[1]]
            args = args[0], list(itertools.chain(*indices)), *args[2:]
        result = func(*args, **kwargs)
        if not _FINDERS.isdisjoint(func.tags):
            return tree_map_only(Tensor, self._with_examples_shape, result)
        self._follow_thresholds(func, args, result)
        return result

    def _follow_thresholds(self, func: Any, args: Any, result: Any) -> None:
        if isinstance(result, Tensor) and not result.is_floating_point():
            operands = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
            is_new = func.overloadpacket in _ORDERINGS and any(x.requires_grad for x in operands)
            if is_new or any(x in self._thresholded for x in operands):
                self._thresholded[result] = True

    def _positions_in(self, mask: Tensor) -> list[Tensor]:
        """The same for each use of one mask, so that their lengths are known to be equal."""
        version, positions = self._positions.get(mask, (None, []))
        if version != internals.version(mask):
            positions = list(self._with_examples_shape(mask.nonzero()).unbind(1))
            self._positions[mask] = internals.version(mask), positions
        return positions

    def _number(self, x: Tensor) -> SymInt | bool:
        if x.dtype == torch.bool and x in self._thresholded:
            raise L2NormError(
                f"the data-dependent branch{places.here()}: its side would change as the weights "
                "train, and a step holds only one. Compute both, and choose with torch.where"
            )
        scalar = x.reshape(()).long()
        number = self._new(int(self._example_of(scalar)), None)
        self._keep(scalar, number)
        number = _as_variable(self.tensors[-1], len(self.variables) - 1)
        return self._sizes.branch(number != 0) if x.dtype == torch.bool else number

    def _with_examples_shape(self, x: Tensor) -> Tensor:
        if not free_unbacked_symbols(x.shape):
            return x
        example = self._example_of(x)
        shape: list[Any] = list(x.shape)
        for axis in (axis for axis, size in enumerate(x.shape) if free_unbacked_symbols(size)):
            shape[axis] = self._new(example.shape[axis], axis)
            self._made.append((shape[axis], places.here()))
        self._keep(x, shape)
        return _with_variable_shape(x, len(self.variables) - 1)

    def _new(self, example: int, axis: int | None) -> SymInt:
        size = self._sizes.new(example, least=None if axis is None else 0)
        self.sources[symbol_of(size)] = len(self.tensors), axis
        return size

    def _keep(self, tensor: Tensor, variables: Any) -> None:
        self.tensors.append(tensor.clone())
        self.variables.append(variables)

    def _example_of(self, x: Tensor) -> Tensor:
        aten.alias(x)  # Now the last node of the trace gives x.
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        # The tracer's modes belong to this thread, so in another one the operators really run.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._run_new_nodes, tracer.graph, tracer.root).result()

    @torch.no_grad()
    def _run_new_nodes(self, graph: fx.Graph, constants: torch.nn.Module) -> Tensor:
        for node in graph.nodes:
            if node in self._values:
                continue
            if node.op == "placeholder":
                value = next(self._examples).clone()
            elif node.op == "get_attr":
                value = getattr(constants, node.target).clone()
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.get)
                value = node.target(*args, **kwargs)
            self._values[node] = value
        return value


def _masked_fill(
    x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Tensor | None:
    """`x[mask] = 0` needs no list of positions."""
    if len(indices) != 1 or not _is_mask(mask := indices[0]) or value.dim() or accumulate:
        return None
    assert mask is not None
    return torch.where(mask.bool()[(..., *[None] * (x.dim() - mask.dim()))], value.to(x.dtype), x)
