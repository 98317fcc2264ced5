"""`export_step`: trace the step and the model, translate them, and try the result."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from l2norm.errors import L2NormError
from l2norm.graph import Report, save_model
from l2norm.staging import staged
from l2norm.training import step_format
from l2norm.training.step import in_place, progress, refusals
from l2norm.training.step.graphs import export_graphs
from l2norm.training.step.objective import Objective
from l2norm.training.step.optimizers import Update
from l2norm.training.step.signature import Tensors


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
    refusals.refuse_hooks(optimizer, objective.parameters_by_name())
    notes = refusals.notes_on_schedulers(optimizer)

    with staged(Path(directory)) as scratch, progress.stages() as begin:
        graphs = export_graphs(objective, batch, update.members, dynamic_axes, begin, update=update)
        in_place.order_writes_last(graphs.gradients)
        save_model(graphs.gradients, scratch / step_format.STEP_MODEL, external_data=False)
        save_model(graphs.prediction, scratch / step_format.EVAL_MODEL, external_data=False)
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        step_format.write_state(arrays, scratch / step_format.INITIAL_STATE)
    graphs.report.notes.extend(notes)
    return graphs.report


def _named(stem: str, tensors: Tensor | Sequence[Tensor]) -> Tensors:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise L2NormError(f"each {stem} must be a tensor")
    return {f"{stem}_{index}": tensor for index, tensor in enumerate(tensors)}


def _stored(name: str, tensor: Tensor) -> Tensor:
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    if is_narrow or tensor.is_complex() or not tensor.is_cpu:
        raise L2NormError(
            f"{name!r} is {tensor.dtype} on {tensor.device}, and a step is exported in float32 or "
            'float64 from the CPU: call model.to("cpu", torch.float32) first'
        )
    return tensor.detach().contiguous()
