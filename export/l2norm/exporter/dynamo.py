"""Capture with PyTorch's default exporter."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from onnxscript import opset18

from l2norm.torch.onnx_translations import TRANSLATIONS


def capture(model: Any, args: Any, options: dict[str, Any]) -> ir.Model:
    """The unoptimised graph, in which each scalar is still a float32 constant behind a Cast."""
    table = {**TRANSLATIONS, torch.ops.aten._weight_norm.default: _weight_norm}
    table.update(options.get("custom_translation_table") or {})
    options = {**options, "custom_translation_table": table, "optimize": False}
    program = torch.onnx.export(model, args, **options)
    assert program is not None
    if options.get("input_names") or options.get("output_names"):
        # A name such as "embedding" may already belong to a value inside the graph.
        NameFixPass()(program.model)
    return program.model


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    """PyTorch's own translation takes the norm of a whole 1-D weight, not of each element."""
    op: Any = opset18
    rank = len(v.shape)
    axes = [axis for axis in range(rank) if dim == -1 or axis != dim % rank]  # -1 stands for None
    if not axes:
        norm = op.Abs(v)
    elif v.dtype == ir.DataType.BFLOAT16:
        norm = op.Cast(op.ReduceL2(op.Cast(v, to=ir.DataType.FLOAT), axes), to=v.dtype)
    else:
        norm = op.ReduceL2(v, axes)
    return op.Mul(v, op.Div(g, norm))
