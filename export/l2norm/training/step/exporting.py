"""`export_step`: trace the step and the model, translate them, and try the result."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from l2norm.errors import L2NormError
from l2norm.exporter.optimise import optimise
from l2norm.exporter.shared_memory import refuse_shared_memory
from l2norm.graph import Report, Site, fuse_model, our_nodes, save_model
from l2norm.staging import staged
from l2norm.training import step_format
from l2norm.training.step import (
    accurate,
    agreement,
    decompositions,
    faster,
    in_place,
    progress,
    refusals,
    substitution,
    translation,
)
from l2norm.training.step.batch_checks import Checks
from l2norm.training.step.objective import Objective
from l2norm.training.step.optimizers import Update
from l2norm.training.step.signature import Signature, Tensors


def export_step(
    model: nn.Module,
    args: Tensor | Sequence[Tensor],
    directory: str | os.PathLike[str],
    *,
    loss: Callable[..., Tensor],
    optimizer: torch.optim.Optimizer,
    targets: Tensor | Sequence[Tensor] = (),
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> Report:
    """Write what `Trainer` needs to minimise `loss(model(*args), *targets)` with `optimizer`.

    `args` and `targets` are an example batch, whose tensors are named input_0, ... and
    target_0, ... By default the first axis, the batch size, may vary; `dynamic_axes` names those
    that do instead, as in {"input_0": {0: "batch", 1: "length"}}. The model is traced in the mode
    that it is in, and neither it nor the optimizer changes. The report lists the step's nodes.
    """
    inputs, labels = _named("input", args), _named("target", targets)
    objective = Objective(model, loss, list(inputs), list(labels))
    update = Update(optimizer, objective.parameters_by_name())
    batch, weights = {**inputs, **labels}, objective.weights()
    state = {name: _stored(name, t) for name, t in {**weights, **update.state}.items()}
    axes = _batch_axes(batch) if dynamic_axes is None else dynamic_axes
    for name, variable in axes.items():
        if name not in batch or not set(variable) <= set(range(batch[name].dim())):
            raise L2NormError(f"dynamic_axes has {name!r}: {variable}, which is not in the batch")

    refusals.refuse_hooks(optimizer, objective.parameters_by_name())
    refusals.refuse_cumulative_averages(model)
    notes = refusals.notes_on_schedulers(optimizer)
    examples = {**batch, **state}

    with (
        staged(Path(directory)) as scratch,
        progress.stages() as begin,
        _no_garbage_collection(),
        _no_fused_transformers(),
    ):
        begin("Running the example batch")
        eager, roots = agreement.Eager(objective, update.members), substitution.RootFinder()
        expected = eager.first_run(examples, roots)
        signature = Signature(examples, axes)
        begin("Finding the normalisations")
        plan = _find_normalisations(objective, signature) if roots.found else substitution.Plan()
        begin("Tracing the step")
        graph, outputs = _trace_step(objective, update, signature, plan)
        changing = {
            name: weight
            for name, weight in weights.items()
            if name in update.members or step_format.NEXT + name in outputs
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
        faster.speed_up(step)
        in_place.order_writes_last(step)
        save_model(step, scratch / step_format.STEP_MODEL, external_data=False)
        begin("Comparing the step with PyTorch")
        actual = agreement.run_file(scratch / step_format.STEP_MODEL, examples, outputs)
        if not left_to_chance:
            agreement.compare(actual, expected, reference, examples)
        begin("Exporting the model for prediction")
        eval_inputs = [*inputs, *objective.model_weights()]
        _write_eval(objective, signature, eval_inputs, changing, scratch / step_format.EVAL_MODEL)
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        step_format.write_state(arrays, scratch / step_format.INITIAL_STATE)
    notes += [f"The model's code fixes the size {name!r}." for name in signature.fixed]
    return Report(list(map(Site.of, our_nodes(step))), plan.refusals, plan.notes + notes)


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


def _named(stem: str, tensors: Tensor | Sequence[Tensor]) -> Tensors:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise L2NormError(f"each {stem} must be a tensor")
    return {f"{stem}_{index}": tensor for index, tensor in enumerate(tensors)}


def _batch_axes(batch: Tensors) -> dict[str, dict[int, str]]:
    sizes = {name: len(tensor) for name, tensor in batch.items() if tensor.dim()}
    return {
        name: {0: "batch"} for name, size in sizes.items() if size == next(iter(sizes.values()))
    }


def _stored(name: str, tensor: Tensor) -> Tensor:
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    if is_narrow or tensor.is_complex() or not tensor.is_cpu:
        raise L2NormError(
            f"{name!r} is {tensor.dtype} on {tensor.device}, and a step is exported in float32 or "
            'float64 from the CPU: call model.to("cpu", torch.float32) first'
        )
    return tensor.detach().contiguous()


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
    objective: Objective, update: Update, signature: Signature, plan: substitution.Plan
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
        if not (update.members and loss.requires_grad):
            raise L2NormError("the loss depends on none of the optimizer's parameters")
        derivatives = torch.autograd.grad(
            loss, [weights[name] for name in update.members], allow_unused=True
        )
        named = zip(update.members, derivatives, strict=True)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        with torch.no_grad():
            changed = weights | update.apply({**tensors, **weights}, gradients)
        outputs[step_format.LOSS] = loss.detach().reshape(())
        for prefix, group in (step_format.NEXT, changed), (step_format.GRADIENT, gradients):
            outputs.update((prefix + name, tensor) for name, tensor in group.items())
        return list(outputs.values())

    table = decompositions.table(lambda: traced[step_format.STEPS]) | accurate.FORMS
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


def _write_eval(
    objective: Objective, signature: Signature, inputs: list[str], changing: Tensors, path: Path
) -> None:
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
    save_model(model, path, external_data=False)


def _translated(
    graph: GraphModule, signature: Signature, inputs: list[str], outputs: list[str]
) -> ir.Model:
    model = translation.translate(graph)
    translation.name(model, inputs, outputs, signature.symbols)
    fuse_model(model)
    return model
