"""A function of named tensors as a graph of ATen operators, with some sizes left variable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from l2norm.exporter import places
from l2norm.torch import internals
from l2norm.training.step import indexing, mutations, size_reads
from l2norm.training.step.data_sizes import DataSizes
from l2norm.training.step.signature import Signature, Tensors
from l2norm.training.step.sizes import Sizes, Symbol, symbol_of

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]
_KEPT_IN_PLACE = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
_ADVICE = (
    ". Keep values in tensors, away from Python and NumPy, and choose between them with "
    "torch.where; or fix the sizes in dynamic_axes"
)
_SQUEEZES = aten.squeeze, aten.squeeze_


@contextmanager
def _plain_autograd() -> Iterator[None]:
    """ONNX cannot express the backward operators of the fused attention and LSTM kernels.

    A checkpoint would run its part again with the model's own weights and other dropout masks.
    """
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.nnpack.flags(enabled=False),
        disable_saved_tensors_hooks("turn activation checkpointing off for the export"),
    ):
        yield


class _Calls(TorchFunctionMode):
    """Keeps `sizes.place` at the model's line, also while autograd differentiates that line."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__:
            args = (args[0].bool(),)
        result = func(*args, **kwargs or {})
        for tensor in internals.tree_leaves(args[0] if func is Tensor.__setitem__ else result):
            node: Any = tensor.grad_fn if isinstance(tensor, Tensor) else None
            if node is not None and "place" not in node.metadata:
                node.metadata["place"] = place = places.here()
                node.register_prehook(lambda _, at=place: setattr(self._sizes, "place", at))
        return result


class _Operators(internals.TorchDispatchMode):
    """Sees the model's operators before the tracer does, but not those of the decompositions."""

    def __init__(self, sizes: Sizes, table: Table) -> None:
        super().__init__()
        self._sizes, self._table = sizes, table

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._sizes.place = places.here() or self._sizes.place
        result = self._run(func, args, kwargs or {})
        if mode := get_proxy_mode():
            for node in reversed(mode.tracer.graph.nodes):
                if "stack_trace" in node.meta:
                    break
                node.meta["stack_trace"] = self._sizes.place
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.slice.Tensor:
            return indexing.slice_of(*args, **kwargs)
        if func.overloadpacket in _SQUEEZES:
            self._note_squeeze(*args)
        twin = mutations.out_of_place(func)
        if (
            twin in (None, aten.copy.default)
            or func in self._table
            or not _KEPT_IN_PLACE.isdisjoint(func.tags)
        ):
            return func(*args, **kwargs)
        # The twin may have a decomposition, and a copy is the change that is easiest to remove.
        return args[0].copy_(twin(*args, **kwargs))

    def _note_squeeze(self, x: Tensor, axes: Any = None) -> None:
        """The tracer keeps an axis of variable size, and does not say so."""
        axes = range(x.dim()) if axes is None else internals.tree_leaves(axes)
        for size in (x.shape[axis] for axis in axes if x.dim()):
            if isinstance(size, SymInt) and not is_concrete_int(size):
                self._sizes.squeezed.setdefault(symbol_of(size), self._sizes.place)


class Trace:
    """The operators that the function runs, those of any backward pass included.

    None of them works in place. The graph gives the function's results, and then `data.tensors`.
    """

    def __init__(
        self, function: Callable[[Tensors], list[Tensor]], signature: Signature, forms: Table
    ) -> None:
        self.signature, self.sizes = signature, Sizes()
        # With an example of 1, PyTorch would take a size for one that broadcasts.
        hints = {name: max(size, 2) for name, size in signature.sizes.items()}
        self._variables = {name: self.sizes.new(n, least=1) for name, n in hints.items()}
        self.symbols: dict[str, Symbol] = {n: symbol_of(v) for n, v in self._variables.items()}
        self.data = DataSizes(self.sizes, list(signature.resized(hints).values()))
        table: Table = {aten.copy.default: mutations.copy, **forms}

        def by_position(*tensors: Tensor) -> list[Tensor]:
            with (
                _Operators(self.sizes, table),
                self.data,
                _Calls(self.sizes),
                self.sizes.in_python(),
            ):
                results = function(dict(zip(signature.examples, tensors, strict=True)))
            return [*results, *self.data.tensors]

        def traced(function: Callable[..., Any]) -> fx.GraphModule:
            blanks = map(self._blank, signature.examples)
            return make_fx(function, table, tracing_mode="symbolic")(*blanks)

        with places.blamed("PyTorch cannot trace the call", lambda: self.sizes.place, _ADVICE):
            with _plain_autograd():
                self.graph = traced(by_position)
            views = self.graph.graph.find_nodes(op="call_function", target=aten.diagonal.default)
            if views or not mutations.remove_simple_ones(self.graph.graph):
                table[aten.diagonal.default] = indexing.diagonal  # A copy will do from here on.
                self.graph = traced(torch.func.functionalize(_with_places(self.graph)))
        self.sizes.place = ""
        size_reads.derive_from_inputs(self.graph.graph)
        self.graph.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    @property
    def inputs(self) -> dict[str, fx.Node]:
        nodes = self.graph.graph.find_nodes(op="placeholder")
        return dict(zip(self.signature.examples, nodes, strict=True))

    @property
    def results(self) -> list[fx.Node]:
        nodes: Any = self.graph.graph.output_node().args[0]
        return list(nodes[: len(nodes) - len(self.data.tensors)])

    @results.setter
    def results(self, kept: list[fx.Node]) -> None:
        nodes: Any = self.graph.graph.output_node().args[0]
        self.graph.graph.output_node().args = ([*kept, *nodes[len(self.results) :]],)

    @property
    def fixed(self) -> list[str]:
        """The sizes that the traced code does not let vary."""
        return [name for name, size in self._variables.items() if is_concrete_int(size)]

    def _blank(self, name: str) -> Tensor:
        shape: list[Any] = list(self.signature.examples[name].shape)
        for axis, size in self.signature.axes.get(name, {}).items():
            if size not in self.fixed:
                shape[axis] = self._variables[size]
        with self.sizes.mode:
            return torch.empty(shape, dtype=self.signature.examples[name].dtype)


def _with_places(graph: fx.GraphModule) -> Callable[..., Any]:
    """Run like this, the graph passes its nodes' places on to a new trace."""

    def run(*inputs: Tensor) -> Any:
        with fx.traceback.preserve_node_meta():
            return fx.Interpreter(graph).run(*inputs)

    return run
