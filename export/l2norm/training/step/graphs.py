"""A model and its loss as ONNX graphs whose weights are inputs, each tried against PyTorch."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from l2norm.errors import L2NormError
from l2norm.exporter.optimise import optimise
from l2norm.exporter.shared_memory import refuse_shared_memory
from l2norm.graph import Report, Site, fuse_model, our_nodes
from l2norm.training import step_format
from l2norm.training.step import (
    accurate,
    agreement,
    decompositions,
    refusals,
    substitution,
    translation,
)
from l2norm.training.step.batch_checks import Checks
from l2norm.training.step.objective import Objective
from l2norm.training.step.signature import Axes, Signature, Tensors

SEED = "step/seed"  # Dropout's masks are a hash of this input.


@dataclass(frozen=True)
class Graphs:
    gradients: ir.Model  # (batch, weights, seed) -> (loss, what the model overwrites, gradients)
    prediction: ir.Model  # (inputs, the model's weights) -> its outputs in evaluation mode
    evaluation: ir.Model  # (batch, weights, seed) -> the loss in evaluation mode
    report: Report


def export_graphs(
    objective: Objective,
    batch: Tensors,
    trained: Collection[str],
    dynamic_axes: Axes | None,
    begin: Callable[[str], None],
    update: Any = None,
) -> Graphs:
    """`trained` names the weights that need a gradient, and `begin` is told of each stage."""
    axes = _batch_axes(batch) if dynamic_axes is None else dynamic_axes
    for name, variable in axes.items():
        if name not in batch or not set(variable) <= set(range(batch[name].dim())):
            raise L2NormError(f"dynamic_axes has {name!r}: {variable}, which is not in the batch")
    refusals.refuse_cumulative_averages(objective.model)
    weights, notes = objective.weights(), []
    state = {**weights, **(update.state if update else {SEED: torch.tensor(0)})}
    examples = batch | {name: tensor.detach().contiguous() for name, tensor in state.items()}

    with _no_garbage_collection(), _no_fused_transformers():
        begin("Running the example batch")
        eager, roots = agreement.Eager(objective, trained), substitution.RootFinder()
        expected = eager.first_run(examples, roots)
        signature = Signature(examples, axes)
        begin("Finding the normalisations")
        plan = _find_normalisations(objective, signature) if roots.found else substitution.Plan()
        begin("Tracing the step")
        graph, outputs = _trace_step(objective, trained, update, signature, plan)
        changing = {
            name: weight
            for name, weight in weights.items()
            if name in trained or step_format.NEXT + name in outputs
        }
        refuse_shared_memory(weights, changing)
        refusals.refuse_baked_weights(graph, changing)
        reference: agreement.Reference = eager
        if left_to_chance := agreement.draws_random_numbers(graph):
            notes.append("The step draws random numbers, so it was not compared with PyTorch.")
        elif eager.has_drawn:
            reference = agreement.of_trace(graph, outputs)
            expected = reference(examples)
        begin("Translating the step to ONNX")
        step = _translated(graph, signature, list(examples), outputs)
        translation.tidy(step)
        begin("Comparing the step with PyTorch")
        actual = agreement.run(step, examples, outputs)
        if not left_to_chance:
            agreement.compare(actual, expected, reference, examples)
        begin("Exporting the model for prediction")
        prediction = _prediction(objective, signature, changing)
        evaluation = step if update else _evaluation(objective, signature)
    notes += [f"The model's code fixes the size {name!r}." for name in signature.fixed]
    report = Report(list(map(Site.of, our_nodes(step))), plan.refusals, plan.notes + notes)
    return Graphs(step, prediction, evaluation, report)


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


def _find_normalisations(objective: Objective, signature: Signature) -> substitution.Plan:
    recorder = substitution.Recorder()

    def every_tensor(tensors: Tensors) -> list[Tensor]:
        weights = objective.weights_among(tensors)
        return [objective.loss_of(tensors, weights, recorder), *recorder.copies]

    with objective.restored():
        graph = signature.trace(every_tensor, signature.examples, {})
    try:
        return recorder.plan(translation.translate(graph))
    except translation.UntranslatableError:
        # Exporting the step fails too and names the operator, unless it is one that we decompose.
        return substitution.Plan(notes=["Only calls of normalize() got the gradient node."])


def _trace_step(
    objective: Objective,
    trained: Collection[str],
    update: Any,
    signature: Signature,
    plan: substitution.Plan,
) -> tuple[GraphModule, list[str]]:
    traced: Tensors = {}
    outputs: Tensors = {}

    def step(tensors: Tensors) -> list[Tensor]:
        traced.update(tensors)
        weights = objective.weights_among(tensors)
        checks = Checks()
        checks.compare_sizes(tensors, signature.axes)
        with checks.watching():
            loss = objective.loss_of(tensors, weights, substitution.Substituter(plan))
        checks.keep_to(signature.branches)
        loss = checks.after_all(loss)
        if not (trained and loss.requires_grad):
            raise L2NormError("the loss depends on none of the optimizer's parameters")
        derivatives = torch.autograd.grad(
            loss, [weights[name] for name in trained], allow_unused=True
        )
        named = zip(trained, derivatives, strict=True)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        with torch.no_grad():
            changed = weights | (update.apply({**tensors, **weights}, gradients) if update else {})
        outputs[step_format.LOSS] = loss.detach().reshape(())
        for prefix, group in (step_format.NEXT, changed), (step_format.GRADIENT, gradients):
            outputs.update((prefix + name, tensor) for name, tensor in group.items())
        return list(outputs.values())

    table = (
        decompositions.table(lambda: traced[step_format.STEPS if update else SEED]) | accurate.FORMS
    )
    with objective.restored():
        graph = signature.trace(step, signature.examples, table)
    return graph, _drop_unchanged(graph, list(signature.examples), list(outputs))


def _results(graph: GraphModule) -> list[Node]:
    return cast(list[Node], graph.graph.output_node().args[0])


def _drop_unchanged(graph: GraphModule, inputs: list[str], outputs: list[str]) -> list[str]:
    """A frozen weight needs no copy at each step. Returns the names of the outputs that stay."""
    before = {
        step_format.NEXT + name: node
        for name, node in zip(inputs, graph.graph.find_nodes(op="placeholder"), strict=True)
    }
    results = zip(outputs, _results(graph), strict=True)
    kept = {name: node for name, node in results if node is not before.get(name)}
    for name in kept.keys() & before.keys():
        old, new = (node.meta["val"] for node in (before[name], kept[name]))
        if (old.dtype, str(old.shape)) != (new.dtype, str(new.shape)):
            weight = name.removeprefix(step_format.NEXT)
            raise L2NormError(f"the model changes the shape or type of {weight!r}")
    graph.graph.output_node().args = (list(kept.values()),)
    return list(kept)


def _evaluation(objective: Objective, signature: Signature) -> ir.Model:
    traced: Tensors = {}

    def evaluate(tensors: Tensors) -> list[Tensor]:
        traced.update(tensors)
        checks, mode = Checks(), substitution.Substituter(substitution.Plan())
        checks.compare_sizes(tensors, signature.axes)
        with checks.watching():
            loss = objective.loss_of(tensors, objective.weights_among(tensors), mode)
        checks.keep_to(signature.branches)
        return [checks.after_all(loss).detach().reshape(())]

    table = decompositions.table(lambda: traced[SEED]) | accurate.FORMS
    with objective.restored():
        objective.eval()
        graph = signature.trace(evaluate, signature.examples, table)
    model = _translated(graph, signature, list(signature.examples), [step_format.LOSS])
    translation.tidy(model)
    return model


def _prediction(objective: Objective, signature: Signature, changing: Tensors) -> ir.Model:
    inputs = [*objective.input_names, *objective.model_weights()]

    def predict(tensors: Tensors) -> list[Tensor]:
        with (checks := Checks()).watching():
            outputs = objective.outputs_of(tensors, substitution.Substituter(substitution.Plan()))
        checks.keep_to(signature.branches)
        return checks.kept_by(outputs)

    with objective.restored():
        objective.eval()
        graph = signature.trace(predict, inputs, decompositions.FORWARD | accurate.FORMS)
    refusals.refuse_baked_weights(graph, changing)
    outputs = _results(graph)
    model = _translated(
        graph, signature, inputs, [f"output_{index}" for index in range(len(outputs))]
    )
    optimise(model)
    return model


def _translated(
    graph: GraphModule, signature: Signature, inputs: list[str], outputs: list[str]
) -> ir.Model:
    model = translation.translate(graph)
    translation.name(model, inputs, outputs, signature.symbols)
    fuse_model(model)
    return model
