"""Functions of named tensors, traced with some of their axes left variable."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn.attention import SDPBackend, sdpa_kernel

from l2norm.exporter import places
from l2norm.torch import internals
from l2norm.training.step import mutations, sizes, translation
from l2norm.training.step.batch_checks import Branch
from l2norm.training.step.translation import Table

Tensors = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # tensor -> axis -> the name of its size
_KEPT_IN_PLACE = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


@contextmanager
def _plain_autograd() -> Iterator[None]:
    """ONNX cannot express the backward operators of the fused attention and LSTM kernels.

    A checkpoint would run its part again with the model's own weights and other dropout masks.
    """
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        disable_saved_tensors_hooks("turn activation checkpointing off for the export"),
    ):
        yield


class _Operators(internals.TorchDispatchMode):
    """Sees the model's operators before the tracer does, but not those of the decompositions."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self._table = table
        self.places: dict[str, str] = {}  # where each operator is first used

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := str(func)) not in self.places:
            self.places[name] = places.here()
        twin = mutations.out_of_place(func)
        if (
            twin in (None, torch.ops.aten.copy.default)
            or func in self._table
            or not _KEPT_IN_PLACE.isdisjoint(func.tags)
        ):
            return func(*args, **kwargs)
        # The twin may have a decomposition, and a copy is the change that is easiest to remove.
        return args[0].copy_(twin(*args, **kwargs))


class Signature:
    """The inputs of a model's graphs. Traces that share one reuse each other's work on shapes."""

    def __init__(self, examples: Tensors, axes: Axes) -> None:
        self.examples = examples
        self.axes = axes
        hints: dict[str, int] = {}
        for name, variable in axes.items():
            for axis, size_name in variable.items():
                # A size of 0 or 1 would be taken for a constant.
                hints.setdefault(size_name, max(examples[name].shape[axis], 2))
        self._mode, self._sizes = internals.variable_sizes(hints, self._note_branch)
        self.branches: list[Branch] = []  # of the trace that is being made

    def _note_branch(self, condition: torch.SymBool, outcome: bool) -> None:
        if place := places.of_branch():
            self.branches.append((condition, outcome, place))

    @property
    def fixed(self) -> list[str]:
        """The sizes that the code traced so far does not let vary."""
        return [name for name, size in self._sizes.items() if is_concrete_int(size)]

    @property
    def symbols(self) -> dict[str, str]:
        """The user's name for each of the tracer's variable sizes."""
        return {str(size): name for name, size in self._sizes.items() if name not in self.fixed}

    def _blank(self, name: str) -> Tensor:
        shape = list(self.examples[name].shape)
        for axis, size_name in self.axes.get(name, {}).items():
            if size_name not in self.fixed:
                shape[axis] = self._sizes[size_name]
        with self._mode:
            return torch.empty(shape, dtype=self.examples[name].dtype)

    def trace(
        self, function: Callable[[Tensors], Any], inputs: Collection[str], decompositions: Table
    ) -> GraphModule:
        """The ATen operators that the function runs, those of any backward pass included.

        None of them works in place, and each has an ONNX translation if PyTorch knows a way to one.
        """
        table = {
            **translation.decompositions(),
            torch.ops.aten.copy.default: mutations.copy,
            **decompositions,
        }
        self.branches.clear()
        operators = _Operators(table)

        def by_position(*tensors: Tensor) -> Any:
            with operators:
                return function(dict(zip(inputs, tensors, strict=True)))

        def traced(function: Callable[..., Any]) -> GraphModule:
            return make_fx(function, table, tracing_mode="symbolic")(*map(self._blank, inputs))

        with places.blamed("PyTorch cannot trace the training step"):
            with _plain_autograd():
                graph = traced(by_position)
            if not mutations.remove_simple_ones(graph.graph):
                graph = traced(torch.func.functionalize(graph))
        graph.meta["places"] = operators.places
        sizes.derive_from_inputs(graph.graph)
        # Assertions about sizes would count as having an effect.
        graph.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        return graph
