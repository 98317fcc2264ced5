"""The runner and the real Polygraphy, on stand-ins for the engine and for CUDA's runtime."""

import ctypes
import gc
from types import SimpleNamespace
from unittest.mock import NonCallableMock

import ml_dtypes
import numpy as np
import pytest

from l2norm import L2NormError, trt
from l2norm.trt.installation import tensorrt
from runtime_tests.cuda import stand_ins


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda") / "libraries"
    stand_ins.link(folder, ["libcudart.so"], ["cudaStreamSynchronize", "cudaStreamDestroy"])
    return folder / "libcudart.so"


@pytest.fixture(autouse=True)
def allocations(runtime, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(runtime.parent))
    monkeypatch.setattr("polygraphy.cuda.cuda.G_CUDA", None)
    return ctypes.CDLL(str(runtime)).stand_in_allocations


def copying_engine(dtype=ml_dtypes.bfloat16, holds_a_shape=False):
    """It copies X to Y, and takes four rows at most."""
    module, state, addresses = tensorrt(), SimpleNamespace(shape=(-1,), runs=0), {}

    def set_input_shape(name, shape):
        state.shape = tuple(shape)
        return state.shape < (5,)

    def execute(stream):
        size = int(np.prod(state.shape)) * np.dtype(dtype).itemsize
        target = state.allocator.reallocate_output_async("Y", 0, max(size, 1), 256, stream)
        ctypes.memmove(target, addresses["X"], size)
        state.allocator.notify_shape("Y", module.Dims(state.shape))
        state.runs += 1
        return True

    context = SimpleNamespace(
        active_optimization_profile=0,
        set_input_shape=set_input_shape,
        get_tensor_shape=lambda name: module.Dims(state.shape),
        get_tensor_address=addresses.get,
        set_tensor_address=lambda name, address: addresses.update({name: address}) or True,
        set_output_allocator=lambda name, allocator: setattr(state, "allocator", allocator) or True,
        execute_async_v3=execute,
    )
    engine = NonCallableMock(module.ICudaEngine, num_io_tensors=2, state=state)
    engine.get_tensor_name = "XY".__getitem__
    engine.get_tensor_mode = {"X": module.TensorIOMode.INPUT, "Y": module.TensorIOMode.OUTPUT}.get
    engine.get_tensor_dtype.return_value = getattr(module, np.dtype(dtype).name)
    engine.get_tensor_format.return_value = module.TensorFormat.LINEAR
    engine.get_tensor_shape.return_value = module.Dims([2])
    engine.is_shape_inference_io.return_value = holds_a_shape
    engine.create_execution_context.return_value = context
    return engine


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.int64, np.bool_])
def test_arrays_of_any_layout_go_in_and_come_back_and_buffers_are_freed(dtype, allocations):
    gc.collect()
    before, runner = allocations(), trt.Runner(copying_engine(dtype))
    arrays = [np.arange(3 * rows).reshape(3, rows).T.astype(dtype) + dtype(1) for rows in (4, 0, 2)]
    arrays += [np.array(0, dtype)]
    results = [runner.run({"X": x})["Y"] for x in arrays]
    for y, x in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(y, x, strict=True)
    assert allocations() == before + 2
    del runner
    assert allocations() == before


def test_inputs_that_do_not_fit_are_refused_and_nothing_is_printed(capfd):
    runner = trt.Runner(copying_engine())
    with pytest.raises(L2NormError, match=r"needs the inputs \['X'\]"):
        runner.run({})
    with pytest.raises(L2NormError, match=r"cannot run on these inputs.*\(5, 3\)"):
        runner.run({"X": np.ones((5, 3))})
    assert capfd.readouterr() == ("", "")


def test_an_example_for_timing_runs_again_and_again():
    runner = trt.Runner(engine := copying_engine())
    y = runner.run(example := runner.example({"X": [4, 3]}))["Y"]
    assert y.shape == (4, 3)
    assert y.any(axis=1).all()
    run = runner.bind(example)
    engine.state.runs = 0
    run(), run()
    assert engine.state.runs == 2


def test_an_input_that_holds_a_shape_stays_on_the_host(allocations):
    gc.collect()
    before, runner = allocations(), trt.Runner(copying_engine(np.int64, holds_a_shape=True))
    assert runner.run(runner.example({"X": [4, 3]}))["Y"].tolist() == [4, 3]
    assert allocations() == before + 1
