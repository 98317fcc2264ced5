"""Run the model, to find what PyTorch's training does and a forward graph cannot show."""

from typing import Any

import torch

from l2norm.exporter.state import preserved
from l2norm.exporter.training import detach, embeddings
from l2norm.exporter.training.backward import HookWatcher, refuse_custom_backward
from l2norm.exporter.training.changes import ChangeWatcher
from l2norm.exporter.training.losses import LossWatcher
from l2norm.exporter.training.watching import float_tensors
from l2norm.torch.internals import tree_map_only


def try_forward(model: Any, args: Any, kwargs: dict[str, Any] | None) -> dict[str, int]:
    """Raise if training would differ from PyTorch's. Returns the embeddings' padding rows."""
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

    def forward() -> list[torch.Tensor]:
        positional, named = tree_map_only(torch.Tensor, _tracked_copy, (args, kwargs or {}))
        with HookWatcher(), LossWatcher(), changes, lookups, cuts:
            return float_tensors(model(*positional, **named))

    with preserved(model), torch.enable_grad():
        changes, lookups = ChangeWatcher(model), embeddings.LookupWatcher(model)
        cuts = detach.CutWatcher()
        outputs = forward()
        refuse_custom_backward(model, outputs)
        cuts.refuse_any_before(outputs, model)
        del outputs  # They hold every activation.
        changes.refuse_changes_by(forward)
    return lookups.padding_rows()


def _tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point()).clone()
