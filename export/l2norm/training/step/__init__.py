"""One training step (loss, gradients, update) as a plain ONNX graph. PyTorch differentiates."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from l2norm.errors import L2NormError, needs_extra
from l2norm.graph import Report
from l2norm.staging import staged
from l2norm.training import step_format

with needs_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.fx import GraphModule

    from l2norm.exporter import dynamo, export
    from l2norm.exporter.state import preserved
    from l2norm.training.step import check, decompositions, sites
    from l2norm.training.step.objective import Objective
    from l2norm.training.step.optimizers import Update
    from l2norm.training.step.tracing import Signature, Tensors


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

    with staged(Path(directory)) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "# The axis name")  # when two tensors share a size
        signature = Signature({**batch, **state}, axes)
        report = _write_step(objective, update, signature, scratch / step_format.STEP_MODEL)
        eval_signature = Signature({**inputs, **objective.model_weights()}, axes)
        eval_signature.fixed = signature.fixed
        _write_eval(objective, eval_signature, scratch / step_format.EVAL_MODEL)
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        step_format.write_state(arrays, scratch / step_format.INITIAL_STATE)
    report.notes += [f"The model's code fixes the size {name!r}." for name in signature.fixed]
    return report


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


def _find_sites(objective: Objective, signature: Signature) -> sites.Plan:
    recorder = sites.Recorder()

    def every_tensor(tensors: Tensors) -> list[Tensor]:
        weights = objective.copies(tensors)
        return [objective.loss_of(tensors, weights, recorder), *recorder.copies]

    with preserved(objective):
        graph = signature.trace(every_tensor, {})
    try:
        return recorder.plan(dynamo.capture(*signature.export_arguments(graph)))
    except torch.onnx.OnnxExporterError:
        # Exporting the step fails too and names the operator, unless it is one that we decompose.
        return sites.Plan(notes=["Only calls of normalize() got the gradient node."])


def _write_step(objective: Objective, update: Update, signature: Signature, path: Path) -> Report:
    plan, parameters = _find_sites(objective, signature), objective.parameters_by_name()
    traced: Tensors = {}
    outputs: Tensors = {}

    def step(tensors: Tensors) -> list[Tensor]:
        traced.update(tensors)
        weights = objective.copies(tensors)
        versions = {name: weight._version for name, weight in weights.items()}
        loss = objective.loss_of(tensors, weights, sites.Substituter(plan))
        if not (update.members and loss.requires_grad):
            raise L2NormError("the loss depends on none of the optimizer's parameters")
        derivatives = torch.autograd.grad(
            loss, [weights[name] for name in update.members], allow_unused=True
        )
        named = zip(update.members, derivatives, strict=True)
        gradients = {name: gradient for name, gradient in named if gradient is not None}
        changed = {
            name: weight.detach()
            for name, weight in weights.items()
            if name not in parameters or weight._version != versions[name]
        }
        changed.update(
            update.apply({**tensors, **{n: w.detach() for n, w in weights.items()}}, gradients)
        )
        outputs[step_format.LOSS] = loss.detach().reshape(())
        for prefix, group in (step_format.NEXT, changed), (step_format.GRADIENT, gradients):
            outputs.update((prefix + name, tensor.clone()) for name, tensor in group.items())
        return list(outputs.values())

    with preserved(objective):
        graph = signature.trace(step, decompositions.table(lambda: traced[step_format.STEPS]))
    check.refuse_baked_weights(graph, parameters)
    report = _export(graph, signature, list(outputs), path)
    check.refuse_hidden_state(objective, signature.examples)
    check.check_step(path, graph, signature.examples, list(outputs))
    return Report(report.sites, plan.refusals, plan.notes)


def _write_eval(objective: Objective, signature: Signature, path: Path) -> None:
    def predict(tensors: Tensors) -> list[Tensor]:
        return objective.outputs_of(tensors, sites.Substituter(sites.Plan()))

    with preserved(objective):
        objective.eval()
        graph = signature.trace(predict, decompositions.FORWARD)
    check.refuse_baked_weights(graph, objective.parameters_by_name())
    outputs = graph.graph.output_node().all_input_nodes
    _export(graph, signature, [f"output_{index}" for index in range(len(outputs))], path)


def _export(graph: GraphModule, signature: Signature, outputs: list[str], path: Path) -> Report:
    module, blanks, options = signature.export_arguments(graph)
    return export(module, blanks, path, output_names=outputs, external_data=False, **options)
