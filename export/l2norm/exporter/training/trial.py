"""Run the model, to find what PyTorch's training does and a forward graph cannot show."""

from collections.abc import Callable
from typing import Any

import torch

from l2norm.exporter.shared_memory import refuse_shared_memory
from l2norm.exporter.state import preserved, same_random_numbers
from l2norm.exporter.training import detach, embeddings
from l2norm.exporter.training.backward import HookWatcher, refuse_custom_backward
from l2norm.exporter.training.changes import ChangeWatcher, refuse_other_outputs
from l2norm.exporter.training.losses import LossWatcher
from l2norm.exporter.training.watching import float_tensors
from l2norm.torch.internals import tree_map_only


def try_forward(model: Any, args: Any, kwargs: dict[str, Any] | None) -> dict[str, int]:
    """Raise if training would differ from PyTorch's. Returns the embeddings' padding rows."""
    if isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        weights = {t: name for name, t in (*model.named_parameters(), *model.named_buffers())}
        trained = {name for weight, name in weights.items() if weight.requires_grad}
        refuse_shared_memory({name: weight for weight, name in weights.items()}, trained)
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        detach.refuse_scripted(model.inlined_graph)
        embeddings.refuse_scripted(model.inlined_graph)
        return {}
    if isinstance(model, torch.export.ExportedProgram):
        (args, kwargs), model = model.example_inputs or (args, kwargs), model.module()
    else:  # As torch.onnx.export reads them.
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        if args and isinstance(args[-1], dict) and not kwargs:
            args, kwargs = args[:-1], args[-1]

    def forward(copy: Callable[..., torch.Tensor] = _tracked_copy) -> list[torch.Tensor]:
        positional, named = tree_map_only(torch.Tensor, copy, (args, kwargs or {}))
        with same_random_numbers(), HookWatcher(), LossWatcher(), changes, lookups, cuts:
            return float_tensors(model(*positional, **named))

    changes, lookups = ChangeWatcher(model), embeddings.LookupWatcher(model)
    cuts = detach.CutWatcher()
    with preserved(model), torch.enable_grad():
        with (before := changes.snapshot()).restored():
            outputs = forward()
            refuse_custom_backward(model, outputs)
            cuts.refuse_any_before(outputs, model)
            outputs = [output.detach() for output in outputs]  # They held every activation.
            changes.refuse_changes_by(forward, outputs)
            kept = before.first_difference(changes.snapshot())
        if kept:  # A cache is harmless, if what another batch leaves there does not count.
            with before.restored():
                forward(_changed_copy)
                refuse_other_outputs(outputs, forward(), repr(kept))
    return lookups.padding_rows()


def _changed_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Probabilities, ids and labels stay valid."""
    return _tracked_copy(tensor * 0.75 if tensor.is_floating_point() else tensor)


def _tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()
