"""Run the model, to find what PyTorch's training does and a forward graph cannot show."""

from typing import Any

import torch

from l2norm.exporter.shared_memory import refuse_shared_memory
from l2norm.exporter.state import preserved, same_random_numbers
from l2norm.exporter.training import detach, embeddings, losses, repeats
from l2norm.exporter.training.changes import ChangeWatcher
from l2norm.exporter.training.hooks import HookWatcher, refuse_custom_backward
from l2norm.exporter.training.watching import float_tensors
from l2norm.torch.internals import tree_map_only


def try_forward(
    model: Any, args: Any, kwargs: dict[str, Any] | None, dynamo: bool
) -> dict[str, int]:
    """Raise if training would differ from PyTorch's. Returns the embeddings' padding rows."""
    if isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        weights = {t: name for name, t in (*model.named_parameters(), *model.named_buffers())}
        trained = {name for weight, name in weights.items() if weight.requires_grad}
        refuse_shared_memory({name: weight for weight, name in weights.items()}, trained)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        detach.refuse_scripted(model.inlined_graph)
        embeddings.refuse_scripted(model.inlined_graph)
        losses.refuse_scripted(model.inlined_graph)
        return {}
    if isinstance(model, torch.export.ExportedProgram):
        (args, kwargs), model = model.example_inputs or (args, kwargs), model.module()
    else:  # As torch.onnx.export reads them.
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        if args and isinstance(args[-1], dict) and not kwargs:
            args, kwargs = args[:-1], args[-1]

    def run(is_other: bool) -> list[torch.Tensor]:
        batch = args, kwargs or {}
        batch = tree_map_only(torch.Tensor, repeats.changed, batch) if is_other else batch
        positional, named = tree_map_only(torch.Tensor, _tracked_copy, batch)
        options, cuts = losses.LossWatcher(dynamo), detach.CutWatcher()
        with same_random_numbers(), HookWatcher(), options, changes, lookups, cuts:
            outputs = float_tensors(model(*positional, **named))
        refuse_custom_backward(model, outputs)
        cuts.refuse_any_before(outputs, model)
        return [output.detach() for output in outputs]  # They held every activation.

    changes, lookups = ChangeWatcher(model), embeddings.LookupWatcher(model)
    with preserved(model), torch.enable_grad():
        changes.refuse_changes_by(run)
    return lookups.padding_rows()


def _tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()
