"""Whether a site's squares leave float32's range, where the kernel is right and a chain is not."""

import numpy as np
import onnx_ir as ir

from l2norm.verify.sites import forward_nodes

PEAKS = "l2norm.peaks"
_SAFE_MAGNITUDE = 1e17


def watched(model: ir.Model) -> ir.Model:
    """The same model, with one more output: the largest magnitude that each site is given."""
    graph = model.graph
    peaks: list[ir.Value] = []
    for node, site in forward_nodes(model).items():
        if node.graph is graph and site.dtype == "float32":
            magnitudes = ir.node("Abs", node.inputs[:1])
            peak = ir.node("ReduceMax", magnitudes.outputs)
            graph.extend([magnitudes, peak])
            peaks += peak.outputs
    if peaks:
        output = ir.val(PEAKS, type=ir.SequenceType(ir.TensorType(ir.DataType.FLOAT)))
        graph.append(ir.node("SequenceConstruct", peaks, outputs=[output]))
        graph.outputs.append(output)
    return model


def squares_fit(peaks: list[np.ndarray]) -> bool:
    return all(1 / _SAFE_MAGNITUDE < peak.item() < _SAFE_MAGNITUDE for peak in peaks)
