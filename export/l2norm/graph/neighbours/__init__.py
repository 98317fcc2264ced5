"""Keeps ONNX Runtime's treatment of the nodes around ours what it was around the chain."""

import onnx_ir as ir

from l2norm.graph.match.facts import Facts
from l2norm.graph.neighbours.clips import bound_float16_clips
from l2norm.graph.neighbours.quantised import keep_out_of_8_bits, second_readers
from l2norm.graph.neighbours.transposes import let_transposes_cancel
from l2norm.graph.nodes import Names

__all__ = ["keep_neighbours", "keep_out_of_8_bits", "second_readers"]


def keep_neighbours(model: ir.Model, facts: Facts) -> bool:
    """True if the model changed. A second call changes nothing."""
    names = Names(model)
    changes = [
        *let_transposes_cancel(model, facts, names),
        *bound_float16_clips(model, facts, names),
        *keep_out_of_8_bits(model, names),
    ]
    return bool(changes)
