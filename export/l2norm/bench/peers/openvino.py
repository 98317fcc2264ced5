"""OpenVINO's NormalizeL2, in float32."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from l2norm import spec
from l2norm.bench.peer import Peer
from l2norm.bench.workload import Buffers, Workload

# Importing OpenVINO reports usage over the network, unless this package is out of its reach.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
from openvino import opset13  # noqa: E402


def compile_model(model: "openvino.Model | bytes", threads: int) -> openvino.CompiledModel:
    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    return core.compile_model(
        core.read_model(model) if isinstance(model, bytes) else model, "CPU", settings
    )


def peers(workload: Workload, buffers: Buffers) -> Iterator[Peer]:
    if workload.op != spec.FORWARD or workload.type != "float32":
        return
    x = opset13.parameter(workload.shape, np.float32)
    y = opset13.normalize_l2(x, np.array(workload.axes), workload.attributes.min_norm**2, "max")
    request = compile_model(openvino.Model([y], [x]), workload.threads).create_infer_request()
    request.set_input_tensor(openvino.Tensor(buffers.inputs["X"], shared_memory=True))
    request.set_output_tensor(openvino.Tensor(buffers.out, shared_memory=True))
    yield Peer("OpenVINO", "peer", functools.partial(request.infer, share_outputs=True))
