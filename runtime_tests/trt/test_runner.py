"""The runner's bookkeeping, on stand-ins for the engine and for GPU memory."""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from l2norm import L2NormError, trt
from l2norm.trt import memory
from l2norm.trt.installation import tensorrt

SUCCESS = memory.runtime.cudaError_t.cudaSuccess


@pytest.fixture(autouse=True)
def allocations(monkeypatch):
    live = {}

    def malloc(size):
        block = np.empty(size, np.uint8)
        live[block.ctypes.data] = block
        return SUCCESS, block.ctypes.data

    functions = {
        "cudaMalloc": malloc,
        "cudaFree": live.pop,
        "cudaMemcpy": lambda to, source, size, kind: (
            ctypes.memmove(to, source, size) and SUCCESS,
        ),
        "cudaStreamCreate": lambda: (SUCCESS, 7),
        "cudaStreamSynchronize": lambda stream: (SUCCESS,),
        "cudaStreamDestroy": lambda stream: (SUCCESS,),
    }
    for name, function in functions.items():
        monkeypatch.setattr(memory.runtime, name, function)
    return live


@pytest.fixture
def runner():
    """Of an engine that copies up to four rows of bfloat16."""
    module, shapes, addresses = tensorrt(), {}, {}
    context = SimpleNamespace()
    context.set_input_shape = lambda name, shape: shapes.update(X=shape) or shape[0] <= 4
    context.get_tensor_shape = lambda name: shapes["X"]
    context.set_tensor_address = addresses.__setitem__
    context.execute_async_v3 = lambda stream: bool(
        ctypes.memmove(addresses["Y"], addresses["X"], 2 * int(np.prod(shapes["X"])))
    )
    engine = SimpleNamespace(
        num_io_tensors=2,
        get_tensor_name="XY".__getitem__,
        get_tensor_mode={"X": module.TensorIOMode.INPUT, "Y": module.TensorIOMode.OUTPUT}.get,
        get_tensor_dtype=lambda name: module.bfloat16,
        get_tensor_location=lambda name: module.TensorLocation.DEVICE,
        create_execution_context=lambda: context,
    )
    return trt.Runner(engine)


def test_arrays_of_any_layout_go_in_and_come_back_and_buffers_are_freed(runner, allocations):
    for rows in (2, 4):
        x = np.arange(3 * rows).reshape(3, rows).T.astype(ml_dtypes.bfloat16)
        np.testing.assert_array_equal(runner.run({"X": x})["Y"], x, strict=True)
        assert len(allocations) == 2


def test_inputs_that_do_not_fit_are_refused(runner):
    with pytest.raises(L2NormError, match=r"needs the inputs \['X'\]"):
        runner.run({})
    with pytest.raises(L2NormError, match="do not fit the engine"):
        runner.run({"X": np.ones((5, 3))})


def test_an_example_for_timing_runs(runner):
    runner.engine.is_shape_inference_io = lambda name: False
    y = runner.run(runner.example({"X": [4, 3]}))["Y"]
    assert y.shape == (4, 3)
    assert y.any(axis=1).all()
