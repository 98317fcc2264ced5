"""The model as a training loop runs it, on its own parameters with all their hooks."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from l2norm.errors import L2NormError
from l2norm.exporter import places
from l2norm.exporter.training import repeats
from l2norm.training import step_format
from l2norm.training.step.objective import Objective
from l2norm.training.step.signature import Tensors


def name_outputs(outputs: list[Tensor]) -> Tensors:
    return {f"output_{index}": output for index, output in enumerate(outputs)}


class Eager:
    """Each method gives what one graph should give for these inputs, and changes nothing."""

    def __init__(self, objective: Objective, trained: Collection[str]) -> None:
        self._objective, self._trained = objective, trained

    def gradients(self, tensors: Tensors) -> Tensors:
        with self._objective.restored():
            return self._differentiate(tensors, nullcontext())

    def loss(self, tensors: Tensors) -> Tensors:
        with self._objective.restored(), self._lent(tensors) as (batch, _):
            return {step_format.LOSS: self._objective(batch, nullcontext()).detach().reshape(())}

    def outputs(self, tensors: Tensors) -> Tensors:
        with self._objective.restored(), self._lent(tensors) as (batch, _):
            outputs = self._objective.outputs_of(batch, {}, nullcontext())
        return name_outputs([output.detach() for output in outputs])

    def refuse_state(self, tensors: Tensors, watcher: AbstractContextManager[object]) -> None:
        """Raises if a later call would not do the same, since a trace repeats the first."""

        def run(is_other: bool) -> list[Tensor]:
            other = self._another_step(tensors) if is_other else {}
            return [self._differentiate(tensors | other, watcher)[step_format.LOSS]]

        if change := repeats.first_change(run, self._objective.snapshot):
            fault = (
                f"the model changes {change.culprit!r}" if change.culprit else "the loss differs"
            )
            raise L2NormError(
                f"{fault} from one call to the next, and the step would repeat "
                "the first: keep counters and averages in buffers, draw random numbers with "
                "PyTorch, and remove hooks that keep a log"
            )

    def refuse_work_in_eval(self, tensors: Tensors) -> None:
        """Raises if `eval()` computes from the weights, which a graph would not do again."""
        objective, generator = self._objective, torch.Generator().manual_seed(0)
        later = tensors | {
            name: tensors[name] + 0.01 * torch.randn(tensors[name].shape, generator=generator)
            for name in self._trained
        }
        with objective.restored(), self._lent(later) as (batch, _):
            objective.eval()
            expected = objective.outputs_of(batch, {}, nullcontext())
        with objective.restored():
            with self._lent(tensors):
                objective.eval()
            actual = self.outputs(later).values()
        for ours, theirs in zip(actual, expected, strict=True):
            if ours.shape != theirs.shape or not ours.allclose(theirs, 1e-5, 1e-7, equal_nan=True):
                raise L2NormError(
                    "the model's eval() or train() merges or caches weights, so predictions would "
                    "miss the training: compute that in forward, as with merge_weights=False"
                )

    def _another_step(self, tensors: Tensors) -> Tensors:
        weights = {name: tensors[name] for name in self._trained}
        batch = {name: tensors[name] for name in self._objective.batch_names}
        rolled = {name: x.roll(1, 0) if x.dim() else x for name, x in batch.items()}
        return {name: repeats.changed(x) for name, x in (weights | rolled).items()}

    def _differentiate(self, tensors: Tensors, mode: AbstractContextManager[object]) -> Tensors:
        with self._lent(tensors) as (batch, weights):
            loss = self._objective(batch, mode)
            trained = {name: weights[name] for name in self._trained}
            if trained and loss.requires_grad:
                loss.backward(inputs=list(trained.values()))
            gradients = {name: w.grad for name, w in trained.items() if w.grad is not None}
        if sparse := [name for name, gradient in gradients.items() if gradient.is_sparse]:
            raise L2NormError(f"{sparse[0]!r} has a sparse gradient: give its layer sparse=False")
        named = {step_format.GRADIENT + name: tensor for name, tensor in gradients.items()}
        return {step_format.LOSS: loss.detach().reshape(()), **named}

    @contextmanager
    def _lent(self, tensors: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
        """Copies of the batch, and the model's weights, which meanwhile hold copies too."""
        names = [name for name in self._objective.batch_names if name in tensors]
        weights = {name: w for name, w in self._objective.weights().items() if name in tensors}
        before = [(weight, weight.data, weight.grad) for weight in weights.values()]
        try:
            for name, weight in weights.items():
                weight.data, weight.grad = tensors[name].clone(), None
            with (
                torch.random.fork_rng([]),
                torch.enable_grad(),
                places.blamed("PyTorch cannot run the example batch"),
            ):
                yield {name: tensors[name].clone() for name in names}, weights
        finally:
            for weight, data, gradient in before:
                weight.data = data
                weight.grad = gradient
