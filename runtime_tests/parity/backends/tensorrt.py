"""TensorRT: the two plugins called directly, and whole engines on a GPU."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from l2norm import spec, trt
from runtime_tests.cuda import calls, emulation
from runtime_tests.parity.backends.c_abi import poisoned_like
from runtime_tests.parity.backends.cuda import Cuda, why_no_gpu
from runtime_tests.trt import hosts

TYPES = ("float32", "float16", "bfloat16")


def operands_of(dy, x, scale):
    """The operator that takes these arrays, and its inputs by name."""
    inputs = {name: a for name, a in {"dY": dy, "X": x, "S": scale}.items() if a is not None}
    return next(op for op, row in spec.OPERATORS.items() if row.inputs == (*inputs,)), inputs


def as_result(outputs):
    return outputs["Y"] if "Y" in outputs else (outputs["dX"], outputs.get("dS"))


def _enqueue(host_type, emulated, x_format, case, dy, x, scale):
    host, memory = host_type(emulated), calls.HostMemory() if emulated else calls.GpuMemory()
    op, inputs = operands_of(dy, x, scale)
    host.create(op, hosts.fields_of(case.attributes))
    shapes = [array.shape for array in inputs.values()]
    formats = ["LINEAR" if name == "S" else x_format for name in inputs]
    workspace = memory.workspace(host.configure(case.type, shapes, formats))

    def move(name, array, *axes):
        """Between the order of the shape and the order in memory."""
        is_linear = x_format == "LINEAR" or name in ("S", "dS")
        return array if is_linear else np.ascontiguousarray(np.moveaxis(array, *axes))

    row = spec.OPERATORS[op]
    outputs = zip(row.outputs, row.output_shapes(shapes, case.attributes), strict=True)
    likes = {name: move(name, np.empty(shape, x.dtype), 1, -1) for name, shape in outputs}
    sources = [memory.put(move(name, array, 1, -1)) for name, array in inputs.items()]
    targets = {name: memory.put(poisoned_like(like)) for name, like in likes.items()}
    addresses = memory.addresses(*sources), memory.addresses(*targets.values())
    host.enqueue(*addresses, *memory.addresses(workspace), memory.stream)
    return as_result(
        {name: move(name, memory.get(targets[name], like), -1, 1) for name, like in likes.items()}
    )


class Enqueue(Cuda):
    types = TYPES
    case_count = 6

    def __init__(self, host_type, emulated, x_format="LINEAR"):
        self.host_type, self.emulated, self.x_format = host_type, emulated, x_format
        language = "C++" if host_type is hosts.CppHost else "Python"
        self.name = f"TensorRT {language} plugin, {'emulated' if emulated else 'called directly'}"
        self.markers = () if emulated else ("gpu",)

    def unavailable(self):
        if self.host_type is hosts.CppHost and not hosts.HEADERS:
            return hosts.NO_HEADERS
        if (
            self.host_type is hosts.PythonHost
            and not find_spec("tensorrt_rtx")
            and not find_spec("tensorrt")
        ):
            return "TensorRT is not installed"
        return emulation.unavailable() if self.emulated else why_no_gpu()

    def run(self, function, *arguments):
        """Calls function(host_type, emulated, *arguments) where the kernels can be loaded."""
        if reason := self.unavailable():
            pytest.skip(reason)
        arguments = self.host_type, self.emulated, *arguments
        return emulation.run(function, *arguments) if self.emulated else function(*arguments)

    def call(self, *operands):
        return self.run(_enqueue, self.x_format, *operands)


class Engine(Cuda):
    types = TYPES
    case_count = 3

    def __init__(self, plugin):
        self.name = f"TensorRT engine, {'plugin' if plugin else 'standard layers'}"
        self.is_kernel, self.runners = plugin, {}

    def unavailable(self):
        return trt.why_unavailable()

    def call(self, case, dy, x, scale):
        import onnx

        from l2norm.bench.models import operator_model

        op, inputs = operands_of(dy, x, scale)
        if (case, op) not in self.runners:
            model = operator_model(op, case.type, case.shape, case.attributes, case.scale_shape)
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(model, path := Path(folder, "site.onnx"))
                self.runners = {(case, op): trt.runner_for(path, inputs, plugin=self.is_kernel)}
        return as_result(self.runners[case, op].run(inputs))


EMULATED = [Enqueue(host_type, True) for host_type in (hosts.PythonHost, hosts.CppHost)]
BACKENDS = [
    *EMULATED,
    *(Enqueue(each.host_type, False) for each in EMULATED),
    *map(Engine, (True, False)),
]
