"""Loading an engine, and running it on NumPy arrays."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from l2norm import spec
from l2norm.errors import L2NormError, needs_extra
from l2norm.native import cuda
from l2norm.trt.installation import is_rtx, tensorrt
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
    """Polygraphy's runner, with bfloat16 added. For checks and timings, not for serving."""

    def __init__(self, engine: Any) -> None:
        with needs_extra("tensorrt"):
            from polygraphy import config
        config.USE_TENSORRT_RTX = is_rtx()  # Its back end reads this when it is first imported.
        from polygraphy.backend.trt import TrtRunner

        self.engine, self._runner = engine, TrtRunner(engine)
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self.inputs = [name for name in names if engine.get_tensor_mode(name).name == "INPUT"]
        with _failing("TensorRT cannot run the engine"):
            self._runner.activate()
        weakref.finalize(self, _release, self._runner)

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
        from polygraphy.common import FormattedArray

        if missing := [name for name in self.inputs if name not in feeds]:
            raise L2NormError(f"the engine needs the inputs {missing}")
        # As bytes, since Polygraphy has no NumPy bfloat16. TensorRT may point into them later.
        arrays = {name: np.array(feeds[name], self._dtype(name), order="C") for name in self.inputs}
        self._feeds = {
            name: FormattedArray(array.reshape(-1).view(np.uint8), array.shape)
            for name, array in arrays.items()
        }
        with _failing("the engine cannot run on these inputs"):
            outputs = self._runner.infer(self._feeds, check_inputs=False, return_raw_buffers=True)
        return {
            name: output.array.view(self._dtype(name)).reshape(output.shape).copy()
            for name, output in outputs.items()
        }

    def bind(self, feeds: Feeds) -> Callable[[], None]:
        """Run once. Until the next run, the result runs again on the inputs that are on the GPU."""
        self.run(feeds)
        return self._execute

    def _execute(self) -> None:
        with checking("TensorRT cannot run the engine") as checked:
            checked(self._runner.context.execute_async_v3(self._runner.stream.ptr))
        self._runner.stream.synchronize()

    def _dtype(self, name: str) -> np.dtype:
        trt, dtype = tensorrt(), self.engine.get_tensor_dtype(name)
        return np.dtype(ml_dtypes.bfloat16 if dtype == trt.bfloat16 else trt.nptype(dtype))


@contextmanager
def _failing(failure: str) -> Iterator[None]:
    """Polygraphy prints its errors unless it is silenced, and raises OSError without libcudart."""
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    with checking(failure) as checked, G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        try:
            yield
        except (PolygraphyException, OSError) as error:
            logger().log(tensorrt().ILogger.ERROR, str(error))
            checked(None)


def _release(runner: Any) -> None:
    for buffer in runner.output_allocator.buffers.values():  # `deactivate` leaves these.
        buffer.free()
    runner.deactivate()
