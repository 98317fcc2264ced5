"""Our node and its peers inside ONNX Runtime."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from l2norm import ort, spec
from l2norm.bench import models
from l2norm.bench.peer import CHAIN, FALLBACK, KERNEL, Peer
from l2norm.bench.workload import Buffers, Workload


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


def _bound(
    model: onnx.ModelProto,
    options: onnxruntime.SessionOptions,
    inputs: Mapping[str, np.ndarray],
    out: np.ndarray,
) -> Callable[[], object]:
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    # Only recent releases take ONNX's type numbers, and only NumPy's bfloat16 needs them.
    kind = onnx.TensorProto.BFLOAT16 if out.dtype.name == "bfloat16" else out.dtype
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, kind, array.shape, array.ctypes.data)
    binding.bind_output(model.graph.output[0].name, "cpu", 0, kind, out.shape, out.ctypes.data)
    return functools.partial(session.run_with_iobinding, binding)


def _standard_models(workload: Workload, x: np.ndarray) -> Iterator[tuple[str, onnx.ModelProto]]:
    span = spec.axis_span(workload.axes, x.ndim)
    yield CHAIN, models.exported_chain(x, workload.attributes)
    if len(span) == 1:
        yield "LpNormalization", models.lp_normalization(x, span.start)
    if workload.is_last_axis:
        yield "RMSNormalization", models.rms_normalization(x, span.start)


def peers(workload: Workload, buffers: Buffers) -> Iterator[Peer]:
    options, tensors = session_options(workload.threads), (buffers.inputs, buffers.out)
    op = spec.GRADIENT if workload.gradient else spec.FORWARD
    ours = models.operator_model(op, workload.type, workload.shape, workload.attributes)
    with_kernel = ort.register(session_options(workload.threads))
    yield Peer(KERNEL, "ours", _bound(ours, with_kernel, *tensors))
    yield Peer(FALLBACK, "fallback", _bound(ours, options, *tensors))
    if not workload.gradient:
        for name, model in _standard_models(workload, buffers.inputs["X"]):
            try:
                yield Peer(name, "peer", _bound(model, options, *tensors))
            except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):
                continue  # this release lacks that operator, or lacks it for this type
    inputs, out = buffers.as_float32()
    floor = models.plain_pass([*inputs], out.size)
    yield Peer("floor, ONNX Runtime", "floor", _bound(floor, options, inputs, out))
