"""Capture with PyTorch's default exporter."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass

from l2norm.torch.onnx_translations import TRANSLATIONS


def capture(model: Any, args: Any, options: dict[str, Any]) -> ir.Model:
    """The unoptimised graph, in which each scalar is still a float32 constant behind a Cast."""
    table = {**TRANSLATIONS, **(options.get("custom_translation_table") or {})}
    options = {**options, "custom_translation_table": table, "optimize": False}
    program = torch.onnx.export(model, args, **options)
    assert program is not None
    if options.get("input_names") or options.get("output_names"):
        # A name such as "embedding" may already belong to a value inside the graph.
        NameFixPass()(program.model)
    return program.model
