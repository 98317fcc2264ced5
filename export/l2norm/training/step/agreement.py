"""A wrong gradient still lowers the loss, so each exported step is tried against PyTorch."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import onnx_ir as ir
import torch
from torch import Tensor, fx

from l2norm import ort
from l2norm.errors import L2NormError
from l2norm.exporter import places
from l2norm.training import step_format
from l2norm.training.step.objective import Objective
from l2norm.training.step.signature import Tensors

Reference = Callable[[Tensors], Tensors]  # from the step's inputs to its loss and gradients

# Loose enough for rounding and for a ReLU that tips over. A wrong translation is off by far more.
_SHARE_OF_OWN_NORM = 2e-2
_SHARE_OF_LARGEST_NORM = 1e-4
_ROUNDING = 1e-6  # about what a layer's sums lose in float32


class Eager:
    """The model as a training loop runs it, on its own parameters with all their hooks."""

    def __init__(self, objective: Objective, trained: Collection[str]) -> None:
        self._objective, self._trained = objective, trained
        self.has_drawn = False  # random numbers

    @contextmanager
    def _lent(self, tensors: Tensors) -> Iterator[Tensors]:
        weights = {name: w for name, w in self._objective.weights().items() if name in tensors}
        before = [(weight, weight.data, weight.grad) for weight in weights.values()]
        try:
            for name, weight in weights.items():
                weight.data, weight.grad = tensors[name].clone(), None
            with torch.random.fork_rng([]), torch.enable_grad():
                seed = torch.get_rng_state()
                yield weights
                self.has_drawn |= not torch.get_rng_state().equal(seed)
        finally:
            for weight, data, gradient in before:
                weight.data = data
                weight.grad = gradient

    def _run(
        self, tensors: Tensors, mode: AbstractContextManager[object], backward: bool = True
    ) -> Tensors:
        batch = {name: tensors[name].detach().clone() for name in self._objective.batch_names}
        with self._lent(tensors) as weights, places.blamed("PyTorch cannot run the example batch"):
            loss = self._objective(batch, mode)
            trained = {name: weights[name] for name in self._trained}
            if backward and trained and loss.requires_grad:
                loss.backward(inputs=list(trained.values()))
            gradients = {name: w.grad for name, w in trained.items() if w.grad is not None}
        named = {step_format.GRADIENT + name: tensor for name, tensor in gradients.items()}
        return {step_format.LOSS: loss.detach().reshape(()), **named}

    def __call__(self, tensors: Tensors) -> Tensors:
        with self._objective.restored():
            return self._run(tensors, nullcontext())

    def _another_step(self, tensors: Tensors) -> Tensors:
        """Other weights and another batch, whose probabilities, ids and labels are still valid."""
        weights = {name: tensors[name] for name in self._trained}
        batch = {name: tensors[name] for name in self._objective.batch_names}
        rolled = {name: x.roll(1, 0) if x.dim() else x for name, x in batch.items()}
        return _changed(weights | rolled, lambda x: x * 0.75)

    def first_run(self, tensors: Tensors, mode: AbstractContextManager[object]) -> Tensors:
        """Raises if a later call would not do the same, since a trace repeats the first."""
        before = self._objective.snapshot()
        with before.restored():
            first = self._run(tensors, mode)
            after_one = self._objective.snapshot()
        # A cache or a kept activation is harmless, if what another batch left there does not count.
        keeps_state = before.first_difference(after_one) is not None
        with before.restored():
            if keeps_state:
                self._run(tensors | self._another_step(tensors), nullcontext())
            later = self._run(tensors, nullcontext(), backward=keeps_state)
            changing = after_one.first_difference(self._objective.snapshot())
        losses = first[step_format.LOSS], later[step_format.LOSS]
        if not changing and torch.allclose(*losses, rtol=1e-6, atol=0, equal_nan=True):
            return first
        culprit = changing or before.first_difference(after_one)
        problem = f"the model changes {culprit!r}" if culprit else "the loss differs"
        raise L2NormError(
            f"{problem} from one call to the next, and the step would repeat the first: keep "
            "counters and averages in buffers, draw random numbers with PyTorch, and remove hooks "
            "that keep a log"
        )


def _changed(tensors: Tensors, change: Callable[[Tensor], Tensor]) -> Tensors:
    return {name: change(x) if x.is_floating_point() else x for name, x in tensors.items()}


def draws_random_numbers(graph: fx.GraphModule) -> bool:
    tags = (getattr(node.target, "tags", ()) for node in graph.graph.nodes)
    return any(torch.Tag.nondeterministic_seeded in own for own in tags)


def of_trace(graph: fx.GraphModule, outputs: list[str]) -> Reference:
    """For a model with dropout, whose masks in the step are not PyTorch's."""
    nodes = copy.deepcopy(graph.graph)

    def run(tensors: Tensors) -> Tensors:
        inputs = (tensor.detach().contiguous() for tensor in tensors.values())
        results = zip(outputs, fx.Interpreter(graph, graph=nodes).run(*inputs), strict=True)
        return {name: x for name, x in results if not name.startswith(step_format.NEXT)}

    return run


def run(model: ir.Model, inputs: Tensors, outputs: list[str]) -> Tensors:
    """The loss and the gradients."""
    names = [name for name in outputs if not name.startswith(step_format.NEXT)]
    feeds = {name: tensor.detach().contiguous().numpy() for name, tensor in inputs.items()}
    try:
        results = ort.session(ir.to_proto(model).SerializeToString()).run(names, feeds)
    except L2NormError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise L2NormError(f"ONNX Runtime cannot run the step: {error}") from error
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first.double() - second.double()).norm()


def _differing(actual: Tensors, expected: Tensors, slack: Tensors) -> Iterator[str]:
    norms = {name: tensor.double().norm() for name, tensor in expected.items()}
    floor = _SHARE_OF_LARGEST_NORM * max(norms.values())
    for name, norm in norms.items():
        allowed = _SHARE_OF_OWN_NORM * norm + floor + slack.get(name, 0)
        result = actual.get(name, torch.zeros(()))
        if allowed.isfinite() and not _distance(result, expected[name]) <= allowed:
            yield name


def compare(actual: Tensors, expected: Tensors, reference: Reference, inputs: Tensors) -> None:
    """`expected` is what the reference gives for the inputs."""
    if not any(_differing(actual, expected, {})):
        return
    # Some models magnify rounding errors. Measure how much, and allow a few times that.
    generator = torch.Generator().manual_seed(0)
    shaken = reference(
        _changed(inputs, lambda x: x * (1 - _ROUNDING * torch.rand(x.shape, generator=generator)))
    )
    slack = {name: 10 * _distance(shaken[name], tensor) for name, tensor in expected.items()}
    for name in _differing(actual, expected, slack):
        raise L2NormError(
            f"the exported {name!r} is not PyTorch's: an operator on the way to it has a wrong "
            "ONNX translation, or a hook that cannot be traced changes it"
        )
