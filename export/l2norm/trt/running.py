"""Loading an engine, and running it on NumPy arrays."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.native import cuda
from l2norm.trt.installation import tensorrt
from l2norm.trt.log import checking, logger
from l2norm.trt.registration import register, register_standard_plugins

Feeds = Mapping[str, np.ndarray]


def load_engine(engine: bytes | str | os.PathLike[str], *, allow_host_code: bool = False) -> Any:
    """An `ICudaEngine`, with the plugin registered first if the engine uses it.

    An engine with an embedded plugin runs code from the file, and so needs `allow_host_code`.
    """
    data = engine if isinstance(engine, bytes) else Path(engine).read_bytes()
    is_embedded = b"l2norm_trt_major_version" in data
    if is_embedded and not allow_host_code:
        raise L2NormError(
            "the engine carries l2norm's plugin as code: pass allow_host_code=True if you trust it"
        )
    if spec.DOMAIN.encode() in data and not is_embedded:
        try:
            register()
        except L2NormError as error:
            raise L2NormError(
                f"the engine has {spec.DOMAIN} plugin layers, so libl2norm_trt or the Python "
                f"plugin must be loaded first, but {error}"
            ) from error
    register_standard_plugins()
    if not cuda.devices():  # A runtime made without one crashes the process when it is freed.
        raise L2NormError(f"cannot load the engine: {cuda.NO_GPU}")
    with checking("TensorRT cannot load the engine") as checked:
        runtime = tensorrt().Runtime(logger())
        runtime.engine_host_code_allowed = allow_host_code
        return checked(runtime.deserialize_cuda_engine(data))


class Runner:
    """Runs an engine on one stream. For checks and timings, not for serving."""

    def __init__(self, engine: Any) -> None:
        from l2norm.trt.memory import Stream

        self.engine, self.stream = engine, Stream()
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        modes = {name: engine.get_tensor_mode(name).name for name in names}
        self.inputs = [name for name, mode in modes.items() if mode == "INPUT"]
        self.outputs = [name for name, mode in modes.items() if mode == "OUTPUT"]
        with checking("TensorRT cannot run the engine") as checked:
            self.context = checked(engine.create_execution_context())
        self.storage: dict[str, Any] = {}

    def example(self, usual: Mapping[str, Sequence[int]]) -> Feeds:
        """Inputs to time it on, from each one's shape, or its values if it holds a shape."""
        generator, feeds = np.random.default_rng(0), {}
        for name in self.inputs:
            if self.engine.is_shape_inference_io(name):
                feeds[name] = np.reshape(usual[name], tuple(self.engine.get_tensor_shape(name)))
            elif self._dtype(name).kind in "biu":  # A mask of ones hides nothing.
                feeds[name] = np.ones(usual[name], self._dtype(name))
            else:
                feeds[name] = generator.random(tuple(usual[name]), np.float32)
        return feeds

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """The outputs by name."""
        self.bind(feeds)()
        results = {}
        for name in self.outputs:
            results[name] = np.empty(tuple(self.context.get_tensor_shape(name)), self._dtype(name))
            self.storage[name].read_into(results[name])
        return results

    def bind(self, feeds: Feeds) -> Callable[[], None]:
        """Copy the inputs to the GPU. Until the next `bind`, the result runs the engine on them."""
        if missing := [name for name in self.inputs if name not in feeds]:
            raise L2NormError(f"the engine needs the inputs {missing}")
        with checking("the inputs do not fit the engine") as checked:
            for name in self.inputs:
                array = np.array(feeds[name], self._dtype(name), order="C")
                checked(self.context.set_input_shape(name, array.shape))
                if self.engine.get_tensor_location(name).name == "HOST":
                    self.storage[name] = array
                    self.context.set_tensor_address(name, array.ctypes.data)
                else:
                    self._allocate(name, array.nbytes).write(array)
            for name in self.outputs:
                shape = tuple(self.context.get_tensor_shape(name))
                if min(shape, default=0) < 0:
                    raise L2NormError(f"the shape of the output {name!r} depends on the data")
                self._allocate(name, math.prod(shape) * self._dtype(name).itemsize)
        return self._execute

    def _execute(self) -> None:
        with checking("TensorRT cannot run the engine") as checked:
            checked(self.context.execute_async_v3(self.stream.handle))
        self.stream.synchronize()

    def _allocate(self, name: str, size: int) -> Any:
        from l2norm.trt.memory import Buffer

        self.storage[name] = buffer = Buffer(size)
        self.context.set_tensor_address(name, buffer.address)
        return buffer

    def _dtype(self, name: str) -> np.dtype:
        trt, dtype = tensorrt(), self.engine.get_tensor_dtype(name)
        return np.dtype(ml_dtypes.bfloat16 if dtype == trt.bfloat16 else trt.nptype(dtype))
