"""`export_step`: a step's first half from PyTorch, its second from the optimizer's options."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from l2norm.errors import L2NormError
from l2norm.exporter.training.hooks import refuse_hooks_after_backward
from l2norm.graph import Report
from l2norm.graph.nodes import Builder
from l2norm.staging import staged
from l2norm.training import step_format
from l2norm.training.step import progress, refusals, updates
from l2norm.training.step.folder import remove_earlier_files, write_files
from l2norm.training.step.graphs import SEED, export_graphs
from l2norm.training.step.objective import Objective
from l2norm.training.step.optimizers import members_of
from l2norm.training.step.signature import Tensors

_SEED_STRIDE = 15_485_863  # a prime, and more steps than a device will take


def export_step(
    model: nn.Module,
    args: Tensor | Sequence[Tensor],
    directory: str | os.PathLike[str],
    *,
    loss: Callable[..., Tensor],
    optimizer: torch.optim.Optimizer,
    targets: Tensor | Sequence[Tensor] = (),
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    max_grad_norm: float | None = None,
) -> Report:
    """Write what `Trainer` needs to minimise `loss(model(*args), *targets)` with `optimizer`.

    `args` and `targets` are an example batch, whose tensors are named input_0, ... and
    target_0, ... By default the first axis, the batch size, may vary; `dynamic_axes` names those
    that do instead, as in {"input_0": {0: "batch", 1: "length"}}. The model is traced in the mode
    that it is in, and neither it nor the optimizer changes. `max_grad_norm` clips the gradients
    before each update, as `clip_grad_norm_` does. The report lists the step's nodes.
    """
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise L2NormError(f"max_grad_norm must be above 0, or None; got {max_grad_norm}")
    inputs, labels = _named("input", args), _named("target", targets)
    objective = Objective(model, loss, list(inputs), list(labels))
    members = members_of(optimizer, objective.parameters_by_name())
    weights = {name: _stored(name, weight) for name, weight in objective.weights().items()}
    refuse_hooks_after_backward(objective.parameters_by_name(), optimizer)
    notes = refusals.notes_on_schedulers(optimizer)

    with staged(Path(directory)) as scratch, progress.stages() as begin:
        trained = [member.name for member in members]
        graphs = export_graphs(objective, inputs | labels, trained, dynamic_axes, begin)
        begin("Writing the folder")
        outputs = {value.name for value in graphs.gradients.graph.outputs}
        members = [member for member in members if step_format.GRADIENT + member.name in outputs]
        state = {
            name: weights.pop(name)
            for name in list(weights)
            if {step_format.GRADIENT + name, step_format.NEXT + name} & outputs
        }
        state[step_format.STEPS] = state[step_format.HELD_BATCHES] = np.array(0, np.int64)
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        state[step_format.LEARNING_RATES] = np.array(rates)
        for member in members:
            state |= {name: _stored(name, slot) for name, slot in member.state().items()}
        models = {
            step_format.GRADIENT_MODEL: _seeded(graphs.gradients),
            step_format.SUM_MODEL: updates.sum_model(members, state),
            step_format.UPDATE_MODEL: updates.update_model(members, state, max_grad_norm),
            step_format.EVAL_MODEL: graphs.prediction,
        }
        if graphs.evaluation is not None:
            models[step_format.LOSS_MODEL] = _seeded(graphs.evaluation)
        write_files(scratch, models, state, frozen=weights)
        written = [file.name for file in scratch.iterdir()]
    remove_earlier_files(Path(directory), written)
    graphs.report.notes.extend(notes)
    return graphs.report


def _seeded(model: ir.Model) -> ir.Model:
    """Each batch of each step gets its own dropout masks, and a resumed run gets the same."""
    graph, op = model.graph, Builder()
    [seed] = (value for value in graph.inputs if value.name == SEED)
    steps, held = (
        ir.val(name, ir.DataType.INT64, [])
        for name in (step_format.STEPS, step_format.HELD_BATCHES)
    )
    number = op("Mod", op("Add", steps, op("Mul", held, _SEED_STRIDE)), 2**31)
    graph.inputs.extend([steps, held])
    if seed.uses():
        for index, node in enumerate(op.nodes):
            node.name = node.outputs[0].name = f"{SEED}/{index}"
        graph.insert_before(graph[0], op.nodes)
        seed.replace_all_uses_with(number)
    graph.inputs.remove(seed)
    return model


def _named(stem: str, tensors: Tensor | Sequence[Tensor]) -> Tensors:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise L2NormError(f"each {stem} must be a tensor")
    return {f"{stem}_{index}": tensor for index, tensor in enumerate(tensors)}


def _stored(name: str, tensor: Tensor) -> np.ndarray:
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    if is_narrow or tensor.is_complex() or not tensor.is_cpu:
        raise L2NormError(
            f"{name!r} is {tensor.dtype} on {tensor.device}, and a step is exported in float32 or "
            'float64 from the CPU: call model.to("cpu", torch.float32) first'
        )
    return tensor.detach().contiguous().numpy()
