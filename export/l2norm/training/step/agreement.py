"""A wrong gradient still lowers the loss, so each exported graph is tried against PyTorch."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor, fx

from l2norm import ort
from l2norm.errors import L2NormError
from l2norm.training import step_format
from l2norm.training.step import translation
from l2norm.training.step.signature import Signature, Tensors

Reference = Callable[[Tensors], Tensors]  # from a graph's inputs to what its outputs should be

# Loose enough for rounding and for a ReLU that tips over. A wrong translation is off by far more.
_SHARE_OF_OWN_NORM = 2e-2
_SHARE_OF_LARGEST_NORM = 1e-4
_ROUNDING = 1e-6  # about what a layer's sums lose in float32
_FATAL = 4  # ONNX Runtime's level at which it does not also print the errors that it raises


class _RejectedError(L2NormError):
    """One of the graph's own checks has rejected the batch."""


def draws_random_numbers(graph: fx.GraphModule) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in own for own in tags)


def of_trace(graph: fx.GraphModule, outputs: list[str]) -> Reference:
    """For a model with dropout, whose masks in the step are not PyTorch's."""
    nodes = copy.deepcopy(graph.graph)

    def run(tensors: Tensors) -> Tensors:
        results = fx.Interpreter(graph, graph=nodes).run(*tensors.values())
        return dict(zip(outputs, results, strict=False))

    return run


class Comparison:
    """With no reference, the graph only has to run."""

    def __init__(self, model: ir.Model, signature: Signature, reference: Reference | None) -> None:
        self._signature, self._reference = signature, reference
        self._places = {node.name: node.meta.get(translation.PLACE, "") for node in model.graph}
        self._outputs = [str(value.name) for value in model.graph.outputs]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL
        with self._explained():
            self._session = ort.session(ir.to_proto(model).SerializeToString(), options)

    def on_the_example(self) -> None:
        inputs = self._signature.examples
        if not self._reference:
            self._run(inputs)
        elif name := self._first_difference(inputs, self._reference(inputs)):
            raise L2NormError(
                f"the exported {name!r} is not PyTorch's: an operator on the way to it has a wrong "
                "ONNX translation, or a hook that cannot be traced changes it"
            )

    def on_other_sizes(self, variable: list[str]) -> None:
        """All smaller, and then each larger. The graph may reject them, but never be wrong."""
        sizes = {name: self._signature.sizes[name] for name in variable}
        smaller = {name: max(size // 2, 2) for name, size in sizes.items()}
        larger = [{name: size + size // 2 + 2} for name, size in sizes.items()]
        for other in (smaller, *larger) if sizes else ():
            inputs = self._signature.resized(other)
            if (expected := self._expected(inputs)) is None:
                continue
            try:
                name = self._first_difference(inputs, expected)
            except _RejectedError:
                continue
            except L2NormError as error:
                raise L2NormError(f"with the sizes {other}, {error}") from error
            if name:
                raise L2NormError(
                    f"with the sizes {other}, the exported {name!r} is not PyTorch's: leave those "
                    "axes out of dynamic_axes, and give every batch the example's sizes"
                )

    def fails_at_one(self, size: str) -> bool:
        """An axis of length 1 broadcasts and is squeezed, which a trace does not foresee."""
        inputs = self._signature.resized({size: 1})
        try:
            if (expected := self._expected(inputs)) is None:
                self._run(inputs)
                return self._reference is not None
            return bool(self._first_difference(inputs, expected))
        except L2NormError as error:
            return not isinstance(error, _RejectedError)

    def _expected(self, inputs: Tensors) -> Tensors | None:
        try:
            with warnings.catch_warnings():  # They would be about a batch that is not the user's.
                warnings.simplefilter("ignore")
                return self._reference(inputs) if self._reference else None
        except Exception:  # Whatever the model raises, it does not take these sizes.
            return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except L2NormError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if check := step_format.FAILED_CHECK.search(text := str(error)):
                raise _RejectedError(f"the step rejects the example batch: {check[1]}") from error
            place = next(filter(None, map(self._places.get, re.findall(r"\w+", text))), "")
            advice = "export the model in float32" if "NOT_IMPLEMENTED" in text else ""
            raise L2NormError(
                f"ONNX Runtime cannot run the call{place}: {text.strip().rstrip('.')}. Write that "
                f"line with other operators, or {advice or 'fix the sizes in dynamic_axes'}"
            ) from error

    def _run(self, inputs: Tensors) -> Tensors:
        feeds = {name: tensor.detach().contiguous().numpy() for name, tensor in inputs.items()}
        with self._explained():
            results = self._session.run(self._outputs, feeds)
        return dict(zip(self._outputs, map(torch.from_numpy, results), strict=True))

    def _first_difference(self, inputs: Tensors, expected: Tensors) -> str | None:
        actual = self._run(inputs)
        if not any(_differing(actual, expected, {})):
            return None
        # Some models magnify rounding errors. Measure how much, and allow a few times that.
        shaken = self._expected(_shaken(inputs)) or expected
        slack = {name: 10 * _distance(shaken[name], tensor) for name, tensor in expected.items()}
        return next(_differing(actual, expected, slack), None)


def _shaken(tensors: Tensors) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    return {
        name: x * (1 - _ROUNDING * torch.rand(x.shape, generator=generator))
        if x.is_floating_point()
        else x
        for name, x in tensors.items()
    }


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """Over the elements that are finite in the second."""
    if first.squeeze().shape != second.squeeze().shape:
        return torch.tensor(torch.inf)
    differences = first.double().flatten() - second.double().flatten()
    return differences.where(second.flatten().isfinite(), 0).norm()


def _differing(actual: Tensors, expected: Tensors, slack: Tensors) -> Iterator[str]:
    norms = {name: _distance(torch.zeros_like(x), x) for name, x in expected.items()}
    floor = _SHARE_OF_LARGEST_NORM * max(norms.values())
    for name, norm in norms.items():
        allowed = _SHARE_OF_OWN_NORM * norm + floor + slack.get(name, 0)
        result = actual.get(name, torch.zeros_like(expected[name]))
        if allowed.isfinite() and not _distance(result, expected[name]) <= allowed:
            yield name
