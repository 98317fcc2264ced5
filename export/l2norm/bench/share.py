"""How much of a run is normalisation, by ONNX Runtime's profiler."""

import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import median

import onnx_ir as ir

from l2norm import spec
from l2norm.bench.sessions import cpu_session
from l2norm.graph import fuse_model
from l2norm.graph.nodes import all_nodes
from l2norm.inputs import Feeds

_MARK = "marked as normalisation "
# ONNX Runtime keeps a node's name within the new one when it inlines or merges the node. It
# names the nodes of a function after that function.
_MARKED = (_MARK, *(f"_inlfunc_{op}_" for op in spec.OPERATORS))
_CONTROL_FLOW = ("If", "Loop", "Scan")  # whose times include those of their bodies
_RUNS = 5


def mark_normalisations(model: ir.Model, twin: ir.Model) -> None:
    """Name the nodes that are ours, or that `fuse` replaces. `twin` is a copy, and is used up."""
    for copy in (model, twin):
        for number, node in enumerate(all_nodes(copy)):
            node.name = f"node{number}"
    fuse_model(twin)
    kept = {(node.name, node.op_type) for node in all_nodes(twin) if node.domain != spec.DOMAIN}
    for node in all_nodes(model):
        if (node.name, node.op_type) not in kept:
            node.name = f"{_MARK}{node.name}"


def marked_share(model: Path, feeds: Feeds, threads: int, with_library: bool) -> float:
    """The marked nodes' part of the time that all nodes take. It writes beside the model."""
    session = cpu_session(model, threads, with_library, profile=model.with_suffix(""))
    for _ in range(_RUNS):
        session.run(None, feeds)
    durations = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text("utf-8", errors="replace")):
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTROL_FLOW:
            durations[event["name"]].append(event["dur"])
    times = {name: median(values) * len(values) for name, values in durations.items()}
    marked = sum(time for name, time in times.items() if any(mark in name for mark in _MARKED))
    return marked / total if (total := sum(times.values())) else math.nan
