"""Finding, fusing and unfusing L2 normalisations in ONNX models. Needs only onnx and onnx-ir."""

from l2norm.graph.files import load_model, save_model
from l2norm.graph.functions import add_functions
from l2norm.graph.fusion import FusePass, fuse, fuse_model
from l2norm.graph.nodes import node_attributes, our_nodes, read_attributes
from l2norm.graph.protos import from_proto, to_proto
from l2norm.graph.report import DroppedEpsilon, Refusal, Report, Site
from l2norm.graph.unfusion import unfuse, unfuse_model

__all__ = [
    "DroppedEpsilon",
    "FusePass",
    "Refusal",
    "Report",
    "Site",
    "add_functions",
    "from_proto",
    "fuse",
    "fuse_model",
    "load_model",
    "node_attributes",
    "our_nodes",
    "read_attributes",
    "save_model",
    "to_proto",
    "unfuse",
    "unfuse_model",
]
