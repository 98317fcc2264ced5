"""Both plugins behind one small interface, called as TensorRT would but with no engine.

A field is (name, name of its PluginFieldType, array). A refusal raises `RefusedError` with the log.
"""

import ctypes
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np

from l2norm import L2NormError, spec
from l2norm.native import cuda
from l2norm.trt import log
from l2norm.trt.installation import tensorrt
from runtime_tests import builds
from runtime_tests.cuda import emulation
from runtime_tests.cuda.building import BUILD, HEADERS, built

NO_HEADERS = "TENSORRT_INCLUDE_DIR does not name TensorRT's headers"

# The numbers of nvinfer1::PluginFieldType, DataType and TensorFormat.
FIELD_TYPES = {"FLOAT16": 0, "FLOAT32": 1, "FLOAT64": 2, "INT8": 3, "INT32": 5, "INT64": 10}
_DATA_TYPES = {"float32": 0, "float16": 1, "int32": 3, "bfloat16": 7}
FORMATS = {"LINEAR": 0, "CHW2": 1, "HWC8": 2, "DHWC8": 6, "HWC": 8, "HWC16": 11, "DHWC": 12}


class RefusedError(Exception):
    pass


def fields_of(attributes):
    """As the ONNX parser passes them."""
    epsilons = zip(spec.EPSILONS, attributes.epsilons, strict=True)
    return [
        ("axes", "INT32", np.array(attributes.axes, np.int32)),
        *((name, "FLOAT32", np.array([value], np.float32)) for name, value in epsilons),
    ]


def to_collection(trt, fields):
    """The fields must outlive it."""
    return trt.PluginFieldCollection(
        [
            trt.PluginField(name, data, getattr(trt.PluginFieldType, kind))
            for name, kind, data in fields
        ]
    )


def from_collection(collection):
    return [(field.name, field.type.name, field.data.tolist()) for field in collection]


class PythonHost:
    def __init__(self, emulated):
        self.kernels = emulation.library() if emulated else None

    def create(self, op, fields):
        """The fields that an engine would store."""
        from l2norm.trt.plugin import Creator

        trt, creator = tensorrt(), Creator(op)
        built = self._checked(creator.create_plugin, "site", to_collection(trt, fields), None)
        stored = (clone := built.clone()).get_fields_to_serialize()
        self.plugin = creator.create_plugin(clone.layer, stored, None).attach_to_context(None)
        return from_collection(self.plugin.get_fields_to_serialize())

    def takes(self, shape, formats):
        """Whether it takes these formats for its inputs and then its outputs."""
        tensors = [SimpleNamespace(desc=self._tensor("float16", shape, name)) for name in formats]
        ask, inputs = self.plugin.supports_format_combination, len(self.plugin.input_names)
        return all(ask(position, tensors, inputs) for position in range(len(formats)))

    def _tensor(self, type_name, shape, format_name):
        trt = tensorrt()
        memory_format = getattr(trt.TensorFormat, format_name)
        return SimpleNamespace(dims=shape, type=getattr(trt, type_name), format=memory_format)

    def configure(self, type_name, shapes, formats=None):
        """The workspace's size."""
        dtype = getattr(tensorrt(), type_name)
        self.tensors = [
            self._tensor(type_name, *pair)
            for pair in zip(shapes, formats or ["LINEAR"] * len(shapes), strict=True)
        ]
        inputs = [SimpleNamespace(desc=tensor, max=tensor.dims) for tensor in self.tensors]
        self._checked(self.plugin.get_output_data_types, [dtype] * len(shapes))
        self._checked(lambda: self.plugin.configure_plugin(inputs, []) or True)
        return self._checked(self.plugin.get_workspace_size, inputs, [])

    def enqueue(self, *arguments):
        self._checked(lambda: self.plugin.enqueue(self.tensors, [], *arguments) or True)

    def _checked(self, function, *arguments):
        kernels = self.kernels or cuda.library()
        with mock.patch.object(cuda, "library", return_value=kernels), log.checking("") as checked:
            try:
                result = function(*arguments)
            except L2NormError:
                result = None
            try:
                return checked(result)
            except L2NormError as logged:
                raise RefusedError(str(logged)) from None


class Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )

    def read(self):
        kind = next(name for name, number in FIELD_TYPES.items() if number == self.type)
        data = ctypes.string_at(self.data, self.length * np.dtype(kind.lower()).itemsize)
        return self.name.decode(), kind, np.frombuffer(data, kind.lower()).tolist()


class _Collection(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(Field)))


class _Dims(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int32), ("sizes", ctypes.c_int64 * 8))


def _formats(names):
    return (ctypes.c_int32 * len(names))(*map(FORMATS.get, names))


@functools.cache
def _host_for_gpu():
    host, plugin = BUILD / "libhost.so", built() / "libl2norm_trt.so"
    source = builds.ROOT / "runtime_tests" / "trt" / "host.cc"
    options = "-shared", "-Xcompiler=-fPIC", "-isystem", HEADERS, f"-Xlinker=-rpath={plugin.parent}"
    with emulation.locked(BUILD):
        builds.run("nvcc", *options, source, plugin, "-o", host)
    return host


class CppHost:
    def __init__(self, emulated):
        path = emulation.BUILD / "libemulated_trt.so" if emulated else _host_for_gpu()
        self.host = ctypes.CDLL(str(path))
        self.host.host_log.restype = ctypes.c_char_p
        self.host.host_create.restype = ctypes.POINTER(_Collection)
        self.host.host_configure.restype = ctypes.c_int64
        self.host.host_takes.restype = ctypes.c_bool
        self.host.host_enqueue.argtypes = [ctypes.c_void_p] * 4

    def create(self, op, fields):
        raw = [
            Field(name.encode(), data.ctypes.data, FIELD_TYPES[kind], data.size)
            for name, kind, data in fields
        ]
        return self.create_raw(op, (Field * len(raw))(*raw), len(raw))

    def create_raw(self, op, fields, count):
        stored = self.host.host_create(spec.CUDA_OPERATORS.index(op), fields, count)
        self._check(bool(stored))
        return [field.read() for field in stored.contents.fields[: stored.contents.count]]

    def takes(self, shape, formats):
        dims = ctypes.byref(_Dims(len(shape), tuple(shape)))
        return self.host.host_takes(dims, _formats(formats), len(formats))

    def configure(self, type_name, shapes, formats=None):
        formats = _formats(formats or ["LINEAR"] * len(shapes))
        dims = (_Dims * len(shapes))(*((len(shape), tuple(shape)) for shape in shapes))
        size = self.host.host_configure(_DATA_TYPES[type_name], dims, formats, len(shapes))
        self._check(size >= 0)
        return size

    def enqueue(self, inputs, outputs, workspace, stream):
        arrays = [(ctypes.c_void_p * len(side))(*side) for side in (inputs, outputs)]
        self._check(self.host.host_enqueue(*arrays, workspace, stream) == 0)

    def _check(self, succeeded):
        if not succeeded:
            raise RefusedError(self.host.host_log().decode(errors="replace"))
