"""What the tests of the GPU providers do in the process that has onnxruntime-gpu."""

import ctypes
import functools
import gc
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from l2norm import ort
from l2norm.ort.providers import CUDA

_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


class Opened(NamedTuple):
    providers: dict[str, dict[str, str]]  # with their options
    nodes: list[str]  # the operators that are left once ONNX Runtime has placed them
    parsed: list[onnx.ModelProto]  # what TensorRT's parser was asked about, with the weights
    parsed_paths: set[Path]


def open_model(model, providers, folder, *, plain=False, in_options=False, **arguments):
    """With `plain`, as a program does that knows nothing of us."""
    parsed, paths = [], set()

    @_LISTENER
    def listen(data, size, path):
        paths.add(path := Path(path.decode()))
        proto = onnx.load_from_string(ctypes.string_at(data, size))
        onnx.load_external_data_for_model(proto, str(path.parent))
        parsed.append(proto)

    stand_ins = ctypes.CDLL("libcuda.so.1")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "placed.onnx")
    options.log_severity_level = 3
    if in_options:
        for name in providers:
            options.add_provider(name, {})
    opener = onnxruntime.InferenceSession if plain else ort.session
    stand_ins.stand_in_listen(listen)
    try:
        session = opener(model, options, None if in_options else providers, **arguments)
    except Exception as error:  # ONNX Runtime's own cannot be pickled.
        raise RuntimeError(str(error)) from None
    finally:
        stand_ins.stand_in_listen(None)
    placed = onnx.load(folder / "placed.onnx", load_external_data=False)
    settings = session.get_provider_options()
    in_use = {name: settings[name] for name in session.get_providers()}
    return Opened(in_use, [node.op_type for node in placed.graph.node], parsed, paths)


@functools.lru_cache(1)
def _session_on_the_gpu(model, device):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.session(model, options, [(CUDA, {"device_id": device})])


def run_on_the_gpu(model, feeds, device=0):
    """Through bound buffers, which may hold bfloat16. Outputs have the first input's type."""
    session, dtype = _session_on_the_gpu(model, device), next(iter(feeds.values())).dtype
    binding, element = session.io_binding(), onnx.helper.np_dtype_to_tensor_dtype(dtype)
    inputs = {name: np.array(x, order="C") for name, x in feeds.items()}
    outputs = {value.name: np.empty(value.shape, dtype) for value in session.get_outputs()}
    for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, array in arrays.items():
            bind(name, "cpu", 0, element, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    return list(outputs.values())


def change_providers(model, first, second):
    """Returns the file that the session read, once the session is gone."""
    session = ort.session(model, providers=first)
    gc.collect()
    session.set_providers(second)
    path = Path(session._model_path)
    del session
    gc.collect()
    return path
