"""An embedding's options for training, all of which PyTorch's exporters drop."""

from collections import defaultdict
from typing import Any

import torch

from l2norm.exporter.places import here
from l2norm.exporter.training.watching import Watcher, cannot_keep

_OTHER_LOOKUPS = {"__getitem__", "index", "index_select", "select"}
_NO_SUCH_OPTION = "ONNX's lookup has no such option"


class LookupWatcher(Watcher):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._names: dict[torch.Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._rows: dict[str, set[int | None]] = defaultdict(set)

    def see(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in _OTHER_LOOKUPS and args and args[0] in self._names:
            self._rows[self._names[args[0]]].add(None)
        if name not in ("embedding", "embedding_bag"):
            return
        if "max_norm" in kwargs:  # torch.nn.functional passes on each option by name.
            table, options = args[1], kwargs
        elif name == "embedding":  # The ATen operator, in which -1 means no padding.
            table = args[0]
            options = dict(zip(("padding_idx", "scale_grad_by_freq"), args[2:], strict=False))
            options.update(kwargs)
            if options.get("padding_idx") == -1:
                del options["padding_idx"]
        else:
            return
        self._see_lookup(table, options, is_bag=name == "embedding_bag")

    def _see_lookup(self, table: torch.Tensor, options: dict[str, Any], is_bag: bool) -> None:
        if options.get("max_norm") is not None:
            raise cannot_keep(f"the embedding's max_norm{here()}", _NO_SUCH_OPTION)
        if not table.requires_grad:
            return
        if options.get("scale_grad_by_freq"):
            raise cannot_keep(f"the embedding's scale_grad_by_freq{here()}", _NO_SUCH_OPTION)
        row = options.get("padding_idx")
        if table in self._names and not is_bag:
            self._rows[self._names[table]].add(None if row is None else row % len(table))
        elif row is not None:
            raise cannot_keep(
                f"the padding_idx{here()}",
                "it is kept only for a plain embedding whose table is a parameter",
            )

    def padding_rows(self) -> dict[str, int]:
        for name, rows in self._rows.items():
            if len(rows) > 1:
                raise cannot_keep(
                    f"the padding_idx of {name!r}", "not every lookup in that table has the same"
                )
        return {name: row for name, (row,) in self._rows.items() if row is not None}


def refuse_scripted(graph: Any) -> None:
    for node in graph.findAllNodes("aten::embedding"):
        _, _, padding, scaled, _ = node.inputs()
        if padding.toIValue() != -1 or scaled.toIValue():
            raise cannot_keep(
                "an embedding's padding_idx or scale_grad_by_freq in a scripted model",
                "export the module itself",
            )
    if graph.findAllNodes("aten::embedding_renorm_"):
        raise cannot_keep("an embedding's max_norm", _NO_SUCH_OPTION)
