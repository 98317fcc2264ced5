"""Functions of named tensors, traced and exported with some of their axes left variable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, is_concrete_int
from torch.nn.attention import SDPBackend, sdpa_kernel

from l2norm.errors import L2NormError

Tensors = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # tensor -> axis -> the name of its size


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


class _Positional(torch.nn.Module):
    """Hides what it wraps, whose own weights would otherwise be exported as well."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._call = lambda *tensors: function(*tensors)
        self.eval()

    def forward(self, *tensors: Tensor) -> Any:
        return self._call(*tensors)


class Signature:
    """The inputs of a graph."""

    def __init__(self, examples: Tensors, axes: Axes) -> None:
        self.examples = examples
        self._axes = {name: axes.get(name, {}) for name in examples}
        self._sizes: dict[str, int] = {}
        for name, variable in self._axes.items():
            for axis, size_name in variable.items():
                # A size of 0 or 1 would be taken for a constant.
                self._sizes.setdefault(size_name, max(examples[name].shape[axis], 2))
        self.fixed: set[str] = set()  # the sizes that the traced code does not let vary

    def _blanks(self, sizes: Mapping[str, Any]) -> list[Tensor]:
        blanks = []
        for name, example in self.examples.items():
            shape = list(example.shape)
            for axis, size_name in self._axes[name].items():
                shape[axis] = example.shape[axis] if size_name in self.fixed else sizes[size_name]
            blanks.append(torch.empty(shape, dtype=example.dtype))
        return blanks

    def trace(
        self, function: Callable[[Tensors], Any], decompositions: Mapping[Any, Callable[..., Any]]
    ) -> torch.fx.GraphModule:
        """The ATen operators that the function runs, those of any backward pass included."""
        shapes = ShapeEnv()
        sizes = {
            name: shapes.create_symintnode(
                shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC), hint=size
            )
            for name, size in self._sizes.items()
        }
        with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True):
            blanks = self._blanks(sizes)
        tracer = make_fx(self._by_position(function), decompositions, tracing_mode="symbolic")
        try:
            with _plain_autograd():
                graph = tracer(*blanks)
        except (RuntimeError, AssertionError) as error:
            summary = str(error).strip().split("\n\n")[0]
            raise L2NormError(f"PyTorch cannot trace the training step: {summary}") from error
        self.fixed.update(name for name, size in sizes.items() if is_concrete_int(size))
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph

    def _by_position(self, function: Callable[[Tensors], Any]) -> Callable[..., Any]:
        return lambda *tensors: function(dict(zip(self.examples, tensors, strict=True)))

    def export_arguments(self, graph: Callable[..., Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The module, inputs and options with which to export a function of the tensors."""
        variable = tuple(
            {axis: size for axis, size in axes.items() if size not in self.fixed}
            for axes in self._axes.values()
        )
        options = {"input_names": list(self.examples), "dynamic_shapes": (variable,)}
        return _Positional(graph), tuple(self._blanks(self._sizes)), {**options, "verbose": False}
