"""Options of a loss inside the model that PyTorch's exporter drops without a word."""

from typing import Any

from l2norm.exporter.places import here
from l2norm.exporter.training.watching import Watcher, cannot_keep


class LossWatcher(Watcher):
    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        by_position = args[5:] if name == "cross_entropy_loss" else ()  # the ATen operator
        if name.startswith("cross_entropy") and (kwargs.get("label_smoothing") or any(by_position)):
            raise cannot_keep(
                f"the label_smoothing{here()}",
                "ONNX's cross-entropy has no such option. Use l2norm.training.export_step",
            )
