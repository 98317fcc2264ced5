"""What `trainable=True` must choose before PyTorch exports, and note before it optimises."""

import onnx_ir as ir
import torch

from l2norm.errors import L2NormError
from l2norm.graph.differentiable.forward_mends import TRAINING_MOMENTUM
from l2norm.ort.oldest import MAX_OPSET

# The oldest that the default exporter writes. From 20 on GELU is one node, whose gradient
# ignores the `approximate` attribute.
_DEFAULT_OPSET = 18
_OLDEST_OPSET = 14  # The first in which BatchNormalization has a training mode.


def choose_opset(requested: int | None, *, dynamo: bool) -> int:
    if requested and requested > MAX_OPSET:
        raise L2NormError(
            f"trainable=True needs opset_version <= {MAX_OPSET}, the newest that "
            f"ONNX Runtime training loads; got {requested}"
        )
    return max(requested or _DEFAULT_OPSET, _DEFAULT_OPSET if dynamo else _OLDEST_OPSET)


def note_batch_statistics(model: ir.Model) -> None:
    """Remember which BatchNorms train: the default exporter and the optimiser both drop that."""
    for node in model.graph.all_nodes():
        if node.op_type != "BatchNormalization":
            continue
        source = node.meta.get("node")
        if source and source.target == torch.ops.aten._native_batch_norm_legit_functional.default:
            *_, is_training, momentum, _ = source.args
            if is_training:
                node.meta[TRAINING_MOMENTUM] = 1 - momentum
        elif node.attributes.get_int("training_mode"):
            node.meta[TRAINING_MOMENTUM] = node.attributes.get_float("momentum", 0.9)
