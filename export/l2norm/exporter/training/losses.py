"""Parts of a loss inside the model that PyTorch's exporters change without a word."""

from typing import Any

from l2norm.exporter.places import here
from l2norm.exporter.training.watching import Watcher, cannot_keep, float_tensors

_DISTANCES = {"cdist", "pairwise_distance", "triplet_margin_loss"}  # by TorchScript's exporter
_NAN_AT_ZERO = (
    "its ONNX form has a gradient of NaN where two rows are equal. Write the distance as "
    "(a - b).norm(dim=-1), or use l2norm.training.export_step"
)


class LossWatcher(Watcher):
    def __init__(self, dynamo: bool) -> None:
        super().__init__()
        self._distances = {"cdist"} if dynamo else _DISTANCES

    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name == "triplet_margin_with_distance_loss" and not kwargs.get("distance_function"):
            name = "pairwise_distance"
        if name in self._distances and any(x.requires_grad for x in float_tensors((args, kwargs))):
            raise cannot_keep(f"the {name}{here()}", _NAN_AT_ZERO)
        by_position = args[5:] if name == "cross_entropy_loss" else ()  # the ATen operator
        if name.startswith("cross_entropy") and (kwargs.get("label_smoothing") or any(by_position)):
            raise cannot_keep(
                f"the label_smoothing{here()}",
                "ONNX's cross-entropy has no such option. Use l2norm.training.export_step",
            )


def refuse_scripted(graph: Any) -> None:
    for name in _DISTANCES:
        if graph.findAllNodes(f"aten::{name}"):
            raise cannot_keep(f"the {name} in the scripted model", _NAN_AT_ZERO)
