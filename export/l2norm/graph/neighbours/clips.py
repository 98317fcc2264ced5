"""Works around ONNX Runtime 1.19, whose float16 Clip takes a missing bound for 0.

A plain session mostly runs that Clip in float32, but one that has any custom operators does not.
"""

import numpy as np
import onnx_ir as ir

from l2norm.graph.match.facts import Facts
from l2norm.graph.nodes import Inserter, Names, in_order, made_by


def bound_float16_clips(model: ir.Model, facts: Facts, names: Names) -> list[ir.Node]:
    """Write each missing bound as an infinity. Returns the nodes that lacked one."""
    changed = []
    for node in list(in_order(model.graph)):  # In a function, the type would depend on the call.
        is_clip = node.outputs and made_by(node.outputs[0], "Clip")
        if not is_clip or facts[node.outputs[0]].dtype != ir.DataType.FLOAT16:
            continue
        node.resize_inputs(3)
        for position, bound in (1, -np.inf), (2, np.inf):
            if node.inputs[position] is None:
                infinity = Inserter(node, names).constant(np.array(bound, np.float16))
                node.replace_input_with(position, infinity)
                changed.append(node)
    return changed
