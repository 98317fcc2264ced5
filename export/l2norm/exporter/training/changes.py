"""Find what a forward pass changes. The graph would keep it at its present value."""

from collections.abc import Callable
from typing import Any

import torch

from l2norm.exporter.places import here
from l2norm.exporter.python_state import Snapshot
from l2norm.exporter.training import repeats
from l2norm.exporter.training.watching import Watcher, cannot_keep, float_tensors
from l2norm.torch.internals import tree_leaves

_REASON = (
    "the training API changes only trained parameters and batch normalisation's statistics. "
    "l2norm.training.export_step keeps such changes"
)
_REPEATS = "the graph would repeat one call. Take the state out of the forward pass"
_TOLERANCE = 1e-4  # for a GPU's kernels, which do not sum in a fixed order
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

    def refuse_changes_by(self, run: Callable[[bool], list[torch.Tensor]]) -> None:
        """`run` is as for `repeats.first_change`. A first call is free to fill a cache."""
        earlier: dict[str, torch.Tensor] = {}

        def watched(is_other: bool) -> list[torch.Tensor]:
            outputs = run(is_other)
            buffers = {
                name: buffer.clone()
                for name, buffer in self._model.named_buffers()
                if buffer not in self._statistics and not self._is_idle_count(name)
            }
            for name, buffer in buffers.items():
                if name in earlier and not repeats.same(earlier[name], buffer, tolerance=0):
                    raise cannot_keep(f"the change of the buffer {name!r} in each call", _REASON)
            earlier.update(buffers)
            return outputs

        change = repeats.first_change(watched, self.snapshot, _TOLERANCE)
        if change and change.is_endless:
            raise cannot_keep(f"the change of {change.culprit!r} in each call", _REPEATS)
        if change:
            state = repr(change.culprit) if change.culprit else "the state"
            raise cannot_keep(f"{state} that makes a second call's outputs differ", _REPEATS)

    def _is_idle_count(self, name: str) -> bool:
        """Batch normalisation reads its count only if its momentum is None."""
        owner, _, own_name = name.rpartition(".")
        momentum = getattr(self._model.get_submodule(owner), "momentum", 0)
        return own_name == "num_batches_tracked" and momentum is not None
