"""Our node and its peers inside ONNX Runtime."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from l2norm import spec
from l2norm.bench import models
from l2norm.bench.peer import CHAIN, FALLBACK, KERNEL, Peer
from l2norm.bench.sessions import cpu_session
from l2norm.bench.workload import Buffers, Workload


def _in_place(array: np.ndarray) -> tuple[object, ...]:
    # Only recent releases take ONNX's type numbers, and only NumPy's bfloat16 needs them.
    kind = onnx.TensorProto.BFLOAT16 if array.dtype.name == "bfloat16" else array.dtype
    return "cpu", 0, kind, array.shape, array.ctypes.data


def _bound(
    model: onnx.ModelProto,
    threads: int,
    inputs: Mapping[str, np.ndarray],
    out: np.ndarray,
    with_library: bool = False,
) -> Callable[[], object]:
    session = cpu_session(model.SerializeToString(), threads, with_library)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, *_in_place(array))
    binding.bind_output(model.graph.output[0].name, *_in_place(out))
    return functools.partial(session.run_with_iobinding, binding)


def _standard_models(workload: Workload, buffers: Buffers) -> Iterator[tuple[str, onnx.ModelProto]]:
    if workload.op in spec.COSINES:
        yield CHAIN, models.exported_cosine(buffers.inputs, workload.dtype, workload.attributes)
    if workload.op != spec.FORWARD:
        return
    x = buffers.inputs["X"]
    span = spec.axis_span(workload.axes, x.ndim)
    yield CHAIN, models.exported_chain(x, workload.attributes)
    if len(span) == 1:
        yield "LpNormalization", models.lp_normalization(x, span.start)
    if workload.is_last_axis:
        yield "RMSNormalization", models.rms_normalization(x, span.start)


def peers(workload: Workload, buffers: Buffers) -> Iterator[Peer]:
    threads, tensors = workload.threads, (buffers.inputs, buffers.out)
    shapes, types = zip(*workload.inputs.values(), strict=True)
    ours = models.operator_model(
        workload.op, workload.type, shapes[0], workload.attributes, None, shapes[-1], types
    )
    yield Peer(KERNEL, "ours", _bound(ours, threads, *tensors, with_library=True))
    yield Peer(FALLBACK, "fallback", _bound(ours, threads, *tensors))
    for name, model in _standard_models(workload, buffers):
        try:
            yield Peer(name, "peer", _bound(model, threads, *tensors))
        except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):
            continue  # this release lacks that operator, or lacks it for this type
    inputs, out = buffers.as_float32()
    if workload.op in spec.COSINES:
        session = cpu_session(models.plain_read(inputs).SerializeToString(), threads, False)
        yield Peer(
            "plain read, ONNX Runtime", "floor", functools.partial(session.run, None, inputs)
        )
    else:
        plain = models.plain_pass([*inputs], out.size)
        yield Peer("plain copy, ONNX Runtime", "floor", _bound(plain, threads, inputs, out))
