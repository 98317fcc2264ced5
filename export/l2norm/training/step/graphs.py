"""A model and its loss as ONNX graphs whose weights are inputs, each tried against PyTorch."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from l2norm.errors import L2NormError
from l2norm.exporter.shared_memory import refuse_shared_memory
from l2norm.graph import Report, Site, our_nodes
from l2norm.torch import internals
from l2norm.training import step_format
from l2norm.training.step import (
    agreement,
    decompositions,
    finishing,
    refusals,
    substitution,
    translation,
)
from l2norm.training.step.batch_checks import Checks
from l2norm.training.step.eager import Eager, name_outputs
from l2norm.training.step.objective import Objective
from l2norm.training.step.signature import Axes, Signature, Tensors
from l2norm.training.step.substitution import Plan, Substituter
from l2norm.training.step.tracing import Trace

SEED = "step/seed"  # Dropout's masks are a hash of this input.


@dataclass(frozen=True)
class Graphs:
    gradients: ir.Model  # (batch, weights, seed) -> (loss, what the model overwrites, gradients)
    prediction: ir.Model  # (inputs, the model's weights) -> its outputs in evaluation mode
    evaluation: ir.Model | None  # (batch, weights, seed) -> the loss in evaluation mode
    report: Report


def export_graphs(
    objective: Objective,
    batch: Tensors,
    trained: Collection[str],
    dynamic_axes: Axes | None,
    begin: Callable[[str], None],
) -> Graphs:
    """`trained` names the weights that need a gradient, and `begin` is told of each stage."""
    axes = _batch_axes(batch) if dynamic_axes is None else dynamic_axes
    refusals.refuse_bad_axes(axes, batch)
    refusals.refuse_cumulative_averages(objective.model)
    tensors = {**batch, **objective.weights(), SEED: torch.tensor(0)}
    signature = Signature({name: x.detach().contiguous() for name, x in tensors.items()}, axes)
    export = _Export(objective, trained, signature)

    with _no_garbage_collection(), _no_fused_transformers(), internals.sizes_may_be_one():
        begin("Running the example batch")
        export.eager.refuse_state(signature.examples, roots := substitution.RootFinder())
        export.eager.refuse_work_in_eval(signature.examples)
        begin("Finding the normalisations")
        plan = export.find_normalisations() if roots.found else Plan()
        gradients = export.gradients(plan, begin)
        with objective.restored():
            objective.eval()
            begin("Exporting the model for prediction")
            prediction = export.prediction()
            begin("Exporting the loss for evaluation")
            evaluation = export.evaluation()
    sites, notes = map(Site.of, our_nodes(gradients)), dict.fromkeys(plan.notes + export.notes)
    return Graphs(
        gradients, prediction, evaluation, Report(list(sites), plan.refusals, list(notes))
    )


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The graphs are millions of objects that stay alive, and each collection would visit all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _no_fused_transformers() -> Iterator[None]:
    """In evaluation mode they take a path that cannot be traced, and that rounds differently."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _batch_axes(batch: Tensors) -> dict[str, dict[int, str]]:
    sizes = {name: len(tensor) for name, tensor in batch.items() if tensor.dim()}
    return {
        name: {0: "batch"} for name, size in sizes.items() if size == next(iter(sizes.values()))
    }


class _Export:
    def __init__(
        self, objective: Objective, trained: Collection[str], signature: Signature
    ) -> None:
        self._objective, self._trained, self._signature = objective, trained, signature
        self._changing: Tensors = {}
        self.eager = Eager(objective, trained)
        self.notes: list[str] = []

    def _trace(
        self, function: Callable[[Tensors], Tensors], signature: Signature
    ) -> tuple[Trace, list[str]]:
        """With the names of its results."""
        inputs: Tensors = {}
        outputs: Tensors = {}

        def unnamed(tensors: Tensors) -> list[Tensor]:
            inputs.update(tensors)
            outputs.update(function(tensors))
            return list(outputs.values())

        seed = (lambda: inputs[SEED]) if SEED in signature.examples else None
        with self._objective.restored():
            return Trace(unnamed, signature, decompositions.table(seed)), list(outputs)

    def _checked_loss(self, tensors: Tensors, plan: Plan) -> tuple[Tensor, Tensors]:
        """With the weights as the model has left them."""
        weights = self._objective.weights_among(tensors)
        with (checks := Checks()).watching():
            loss = self._objective.loss_of(tensors, weights, Substituter(plan))
        return checks.after_all(loss).reshape(()), weights

    def find_normalisations(self) -> Plan:
        recorder, objective = substitution.Recorder(), self._objective

        def every_tensor(tensors: Tensors) -> Tensors:
            loss = objective.loss_of(tensors, objective.weights_among(tensors), recorder)
            return name_outputs([loss, *recorder.copies])

        trace, _ = self._trace(every_tensor, self._signature)
        try:
            return recorder.plan(translation.translate(trace.graph))
        except translation.UntranslatableError:
            # Exporting the step fails too and names the operator, unless nothing needs its result.
            return Plan(notes=["Only calls of normalize() got the gradient node."])

    def gradients(self, plan: Plan, begin: Callable[[str], None]) -> ir.Model:
        def step(tensors: Tensors) -> Tensors:
            loss, weights = self._checked_loss(tensors, plan)
            if not (self._trained and loss.requires_grad):
                raise L2NormError("the loss depends on none of the optimizer's parameters")
            trained = [weights[name] for name in self._trained]
            derivatives = torch.autograd.grad(loss, trained, allow_unused=True)
            named = zip(self._trained, derivatives, strict=True)
            return {
                step_format.LOSS: loss.detach(),
                **{step_format.NEXT + name: weight for name, weight in weights.items()},
                **{step_format.GRADIENT + name: dw for name, dw in named if dw is not None},
            }

        begin("Tracing the step")
        trace, outputs = self._trace(step, self._signature)
        outputs, weights = _drop_unchanged(trace, outputs), self._objective.weights()
        self._changing = {
            name: weight
            for name, weight in weights.items()
            if name in self._trained or step_format.NEXT + name in outputs
        }
        refuse_shared_memory(weights, self._changing)
        begin("Translating the step to ONNX")
        return self._finish(trace, outputs, self.eager.gradients, begin)

    def prediction(self) -> ir.Model:
        objective = self._objective

        def predict(tensors: Tensors) -> Tensors:
            weights = {name: tensors[name] for name in objective.model_weights()}
            with (checks := Checks()).watching():
                outputs = objective.outputs_of(tensors, weights, Substituter(Plan()))
            return name_outputs(checks.kept_by(outputs))

        signature = self._signature.only([*objective.input_names, *objective.model_weights()])
        return self._finish(*self._trace(predict, signature), self.eager.outputs)

    def evaluation(self) -> ir.Model | None:
        """A model's outputs in evaluation mode need not fit its loss."""

        def evaluate(tensors: Tensors) -> Tensors:
            return {step_format.LOSS: self._checked_loss(tensors, Plan())[0].detach()}

        try:
            return self._finish(*self._trace(evaluate, self._signature), self.eager.loss)
        except L2NormError as error:
            self.notes.append(f"Trainer.evaluate will not work, since in evaluation mode {error}")
            return None

    def _finish(
        self,
        trace: Trace,
        outputs: list[str],
        eager: agreement.Reference,
        begin: Callable[[str], None] = lambda stage: None,
    ) -> ir.Model:
        refusals.refuse_baked_weights(trace.graph, self._changing)
        reference: agreement.Reference | None = eager
        if agreement.draws_random_numbers(trace.graph):
            self.notes.append("The step draws random numbers, so it was not compared with PyTorch.")
            reference = None
        elif SEED in trace.inputs and trace.inputs[SEED].users:
            reference = agreement.of_trace(trace.graph, outputs)
        model = finishing.checked_model(trace, outputs, is_step=step_format.LOSS in outputs)
        begin("Comparing the step with PyTorch")
        finishing.compare(model, trace, reference, is_pytorch=reference is eager)
        self.notes += [f"The model's code fixes the size {name!r}." for name in trace.fixed]
        self.notes += [
            f"The example picks {count} elements{place}, and every batch must pick as many."
            for count, place in trace.data.fixed
        ]
        return model


def _drop_unchanged(trace: Trace, outputs: list[str]) -> list[str]:
    """A frozen weight needs no copy at each step. Returns the names of the outputs that stay."""
    before = {step_format.NEXT + name: node for name, node in trace.inputs.items()}
    results = zip(outputs, trace.results, strict=True)
    kept = {name: node for name, node in results if node is not before.get(name)}
    for name in sorted(kept.keys() & before.keys()):
        old, new = (node.meta["val"] for node in (before[name], kept[name]))
        if (old.dtype, str(old.shape)) != (new.dtype, str(new.shape)):
            weight = name.removeprefix(step_format.NEXT)
            raise L2NormError(
                f"the model changes the shape or type of {weight!r}: give it its final ones "
                "before the export"
            )
    trace.results = list(kept.values())
    return list(kept)
