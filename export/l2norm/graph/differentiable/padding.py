"""An embedding's `padding_idx`. ONNX has no such thing, so the model's metadata carries it."""

import json
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from l2norm.graph.nodes import Inserter

_KEY = "l2norm.padding_rows"


def note_padding_rows(model: ir.Model, rows: Mapping[str, int]) -> None:
    """`rows` maps the name of a table to the row that its lookups pass no gradient to."""
    if rows:
        model.metadata_props[_KEY] = json.dumps(rows)


def padded_lookups(model: ir.Model) -> dict[ir.Node, int]:
    rows = json.loads(model.metadata_props.get(_KEY, "{}"))
    tables = {node: node.inputs[0] for node in model.graph if node.op_type == "Gather"}
    return {node: rows[t.name] for node, t in tables.items() if t and t.name in rows}


def skip_padding(gather_gradient: ir.Node, row: int) -> None:
    """Zero what a GatherGrad would add to the row. A tied output layer still trains it."""
    op, (_, indices, incoming) = Inserter(gather_gradient), gather_gradient.inputs
    is_padding = op("Unsqueeze", op("Equal", indices, row), [-1])
    masked = op("Where", is_padding, np.zeros((), np.float32), incoming)
    gather_gradient.replace_input_with(2, masked)
