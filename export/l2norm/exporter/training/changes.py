"""Find what a forward pass changes. The graph would keep it at its present value."""

from collections.abc import Callable
from typing import Any

import torch

from l2norm.exporter.places import here
from l2norm.exporter.python_state import Snapshot
from l2norm.exporter.training.watching import Watcher, cannot_keep, float_tensors
from l2norm.torch.internals import tree_leaves

_REASON = (
    "the training API changes only trained parameters and batch normalisation's statistics. "
    "l2norm.training.export_step keeps such changes"
)
_REPEATS = "the graph would repeat one call. Take the state out of the forward pass"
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
                raise cannot_keep(f"the change of {parameter!r}{here()}", _REASON)

    def snapshot(self) -> Snapshot:
        weights = *self._model.parameters(), *self._model.buffers()
        return Snapshot({"model": self._model}, weights)

    def refuse_changes_by(
        self, forward: Callable[[], list[torch.Tensor]], first_outputs: list[torch.Tensor]
    ) -> None:
        """Call this after a first pass, which is free to fill a cache."""
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        python_state, outputs = self.snapshot(), forward()
        for name, buffer in self._model.named_buffers():
            if buffer in self._statistics or self._is_idle_count(name):
                continue
            if name not in buffers or not _same(buffers[name], buffer, tolerance=0):
                raise cannot_keep(f"the change of the buffer {name!r} in each call", _REASON)
        if culprit := python_state.first_difference(self.snapshot()):
            raise cannot_keep(f"the change of {culprit!r} in each call", _REPEATS)
        refuse_other_outputs(first_outputs, outputs, "the state")

    def _is_idle_count(self, name: str) -> bool:
        """Batch normalisation reads its count only if its momentum is None."""
        owner, _, own_name = name.rpartition(".")
        momentum = getattr(self._model.get_submodule(owner), "momentum", 0)
        return own_name == "num_batches_tracked" and momentum is not None


def refuse_other_outputs(first: list[torch.Tensor], later: list[torch.Tensor], state: str) -> None:
    if len(first) != len(later) or not all(map(_same, first, later)):
        raise cannot_keep(f"{state} that makes a second call's outputs differ", _REPEATS)


def _same(first: torch.Tensor, second: torch.Tensor, tolerance: float = 1e-4) -> bool:
    """By default, up to the rounding of kernels that do not sum in a fixed order."""
    first, second = first.to_dense(), second.to_dense()
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and first.allclose(second, tolerance, tolerance / 100, equal_nan=True)
