"""Find what a forward pass changes. The graph would keep it at its present value."""

from collections.abc import Callable
from typing import Any

import torch

from l2norm.exporter.training.watching import Watcher, cannot_keep, float_tensors, place
from l2norm.torch.internals import tree_leaves

_REASON = (
    "the training API changes only trained parameters and batch normalisation's statistics. "
    "l2norm.training.export_step keeps such changes"
)
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


class ChangeWatcher(Watcher):
    """Stops a change of a parameter before it is made: a trial run has no copies of those."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._model = model
        self._parameters = {p.untyped_storage(): name for name, p in model.named_parameters()}
        self._statistics: set[torch.Tensor] = set()

    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if "batch_norm" in name:
            self._statistics.update(t for t in float_tensors((args[1:], kwargs)) if t.dim() == 1)
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        written = args[:1] if in_place and name != "requires_grad_" else kwargs.get("out")
        for tensor in tree_leaves(written):
            is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
            if is_dense and (parameter := self._parameters.get(tensor.untyped_storage())):
                raise cannot_keep(f"the change of {parameter!r} {place()}", _REASON)

    def refuse_changes_by(self, forward: Callable[[], object]) -> None:
        """Call this after a first pass, which is free to fill a cache."""
        before = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        forward()
        for name, buffer in self._model.named_buffers():
            if buffer in self._statistics or self._is_idle_count(name):
                continue
            if name not in before or not _same(before[name], buffer):
                raise cannot_keep(f"the change of the buffer {name!r} in each call", _REASON)

    def _is_idle_count(self, name: str) -> bool:
        """Batch normalisation reads its count only if its momentum is None."""
        owner, _, own_name = name.rpartition(".")
        momentum = getattr(self._model.get_submodule(owner), "momentum", 0)
        return own_name == "num_batches_tracked" and momentum is not None


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
