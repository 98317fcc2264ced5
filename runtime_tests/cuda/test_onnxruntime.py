"""Registering our library must never pull a node off an accelerator."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest

from l2norm import L2NormError, native, ort, spec, trt
from l2norm.bench.models import operator_model
from l2norm.native import cuda
from l2norm.ort import providers
from l2norm.ort.providers import CPU, CPU_LIBRARY, CUDA, CUDA_LIBRARY
from runtime_tests import builds
from runtime_tests.native.test_onnxruntime_library import cosine_model

TENSORRT, DML, COREML, AZURE, WEBGPU, RTX = (
    f"{name}ExecutionProvider"
    for name in ("Tensorrt", "Dml", "CoreML", "Azure", "WebGpu", "NvTensorRTRTX")
)
GPU_WHEEL = [TENSORRT, CUDA, CPU]
MODEL = operator_model(spec.FORWARD, "float32", (1, 2), spec.Attributes())
# The function overflows on this row, so only a kernel gets it right.
HUGE = {"X": np.array([[3e30, 4e30]], np.float32)}


def pretend(monkeypatch, gpu=True, built=True, obstacle=None):
    monkeypatch.setattr(
        cuda, "why_unavailable_to_a_child", lambda: obstacle if gpu else cuda.NO_GPU
    )
    monkeypatch.setattr(providers, "find_library", lambda name: built)


@pytest.mark.parametrize(
    ("asked", "available", "machine", "library"),
    [
        (None, [AZURE, CPU], {}, CPU_LIBRARY),
        (None, [COREML, AZURE, CPU], {}, CPU_LIBRARY),
        (None, GPU_WHEEL, {}, CUDA_LIBRARY),
        (None, GPU_WHEEL, {"gpu": False}, CPU_LIBRARY),
        (None, [DML, CPU], {}, None),
        (None, [AZURE, CPU, WEBGPU], {}, None),
        (None, [*GPU_WHEEL, RTX], {}, None),
        ([WEBGPU], [AZURE, CPU, WEBGPU], {}, None),
        ([CPU], [AZURE, CPU, WEBGPU], {}, CPU_LIBRARY),
        ([CUDA], [*GPU_WHEEL, RTX], {}, CUDA_LIBRARY),
        ([CPU, CUDA], GPU_WHEEL, {}, CPU_LIBRARY),
        ([(CUDA, {"device_id": 1}), CPU], GPU_WHEEL, {}, CUDA_LIBRARY),
        ([CUDA, CPU], [AZURE, CPU], {}, CPU_LIBRARY),
        ([CUDA, CPU], GPU_WHEEL, {"built": False}, None),
        ([CUDA, CPU], GPU_WHEEL, {"obstacle": "the driver is too old"}, None),
        ([TENSORRT, CUDA], GPU_WHEEL, {}, None),
        ([COREML, CPU], [COREML, CPU], {}, None),
    ],
)
def test_the_library_suits_the_providers(monkeypatch, asked, available, machine, library):
    pretend(monkeypatch, **machine)
    assert providers.library_for(asked, available) == library


def assert_runs_the_kernel(session):
    np.testing.assert_allclose(session.run(None, HUGE), [[[0.6, 0.8]]], 1e-6)


@pytest.mark.every_onnxruntime
def test_options_serve_several_sessions_and_so_do_those_that_a_session_hands_back():
    options = ort.register(ort.register(onnxruntime.SessionOptions()))
    for each in (options, ort.session(MODEL, options).get_session_options()):
        assert_runs_the_kernel(ort.session(MODEL, each))


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(L2NormError, match="ModelProto, got tuple"):
        ort.session((MODEL, "the report that fuse also returns"))
    with pytest.raises(L2NormError, match="SessionOptions, got list"):
        ort.session(MODEL, [CPU])


def by_hand(options):
    options.register_custom_ops_library(ort.library_path())


@pytest.mark.every_onnxruntime
@pytest.mark.parametrize("first", [by_hand, ort.register])
@pytest.mark.parametrize("second", [by_hand, ort.register])
def test_registering_twice_is_harmless(first, second):
    first(options := onnxruntime.SessionOptions())
    second(options)
    assert_runs_the_kernel(ort.session(MODEL, options))


def test_options_with_cpu_kernels_get_a_warning_for_an_accelerator(monkeypatch):
    options = ort.register(onnxruntime.SessionOptions(), [CPU])
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [DML, CPU])
    with pytest.warns(UserWarning, match="use new options"):
        ort.register(options, [DML])


@pytest.mark.parametrize("provider", [TENSORRT, RTX])
def test_register_says_how_a_fused_file_opens_on_tensorrt(monkeypatch, provider):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider, CUDA, CPU])
    with pytest.warns(UserWarning, match="l2norm unfuse --tensorrt"):
        ort.register(onnxruntime.SessionOptions(), [provider])


def test_tensorrt_rtx_gets_standard_layers(monkeypatch):
    """It is a plugin that no test can load, so this stops short of ONNX Runtime."""
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: [SimpleNamespace(ep_name=RTX)])
    monkeypatch.setattr(onnxruntime, "InferenceSession", opener := Mock())
    opener.return_value.get_providers.return_value = [RTX, CPU]
    ort.session(MODEL, providers=[RTX])
    [call] = opener.call_args_list
    assert onnx.load_from_string(call.args[0]) == trt.with_standard_layers(MODEL)


def test_a_plugin_that_is_only_among_the_devices_keeps_its_nodes(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: [SimpleNamespace(ep_name=WEBGPU)])
    options = onnxruntime.SessionOptions()
    options.set_provider_selection_policy(onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    del model.functions[:]
    with pytest.raises(Exception, match="not a registered function/op"):
        ort.session(model, options)


DRIVER_WITHOUT_A_GPU = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuInit(unsigned flags) {
  FILE* log = fopen(getenv("INITIALISED_IN"), "a");
  fprintf(log, "%d\\n", getpid());
  fclose(log);
  return 100;
}
"""
REGISTER_FOR_CUDA = f"""
import os, onnxruntime, l2norm
onnxruntime.get_available_providers = lambda: {GPU_WHEEL}
for providers in (None, ["{CUDA}"]):
    l2norm.ort.register(onnxruntime.SessionOptions(), providers)
print(os.getpid())
"""


def test_register_leaves_cuda_uninitialised_for_forked_workers(tmp_path, monkeypatch):
    (source := tmp_path / "driver.c").write_text(DRIVER_WITHOUT_A_GPU)
    builds.run("cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("INITIALISED_IN", str(log := tmp_path / "log"))
    process = builds.run(sys.executable, "-c", REGISTER_FOR_CUDA).split()[-1]
    (asked,) = log.read_text().split()
    assert asked != process


def test_a_cpu_session_never_asks_for_cuda(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: GPU_WHEEL)
    monkeypatch.setattr(
        cuda, "why_unavailable_to_a_child", lambda: pytest.fail("the driver was loaded")
    )
    assert_runs_the_kernel(ort.session(MODEL))
    assert "cuda" not in builds.run("nm", "--dynamic", ort.library_path()).lower()


@pytest.mark.skipif(not native.find_library(CUDA_LIBRARY), reason="built without nvcc")
def test_the_cuda_library_also_serves_the_cpu_provider():
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(ort.library_path(cuda=True))
    assert_runs_the_kernel(onnxruntime.InferenceSession(MODEL.SerializeToString(), options, [CPU]))


@pytest.mark.skipif(not native.find_library(CUDA_LIBRARY), reason="built without nvcc")
@pytest.mark.every_onnxruntime
@pytest.mark.parametrize("order", [(False, True, False, True), (True, False)])
def test_the_cpu_and_cuda_libraries_may_both_be_registered(order):
    options = onnxruntime.SessionOptions()
    for is_cuda in order:
        options.register_custom_ops_library(ort.library_path(cuda=is_cuda))
    assert_runs_the_kernel(onnxruntime.InferenceSession(MODEL.SerializeToString(), options, [CPU]))
    # The last registration that added anything ends with the number of devices that have kernels.
    last = options.get_session_config_entry(f"ai.l2norm.registration.{int(not order[0])}")
    assert last.endswith(" 2")


@pytest.mark.skipif(not native.find_library(CUDA_LIBRARY), reason="built without nvcc")
@pytest.mark.parametrize("op", spec.COSINES)
def test_the_cuda_library_leaves_a_cosine_to_its_function(op):
    """This model has no function, so it loads only where the operator is registered."""
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(ort.library_path(cuda=True))
    with pytest.raises(Exception, match=r"CosineSimilarity.* is not a registered"):
        onnxruntime.InferenceSession(cosine_model(op=op), options, [CPU])
