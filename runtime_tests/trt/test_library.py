"""The C++ plugin in the registry of a real TensorRT, in a process of its own.

It needs TENSORRT_INCLUDE_DIR, and `tensorrt_lean` of the headers' major version.
"""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from unittest import mock

import pytest

from l2norm import spec, trt
from l2norm.trt import installation
from runtime_tests.cuda import building
from runtime_tests.trt import hosts
from runtime_tests.trt.test_plugins import field, stored_with

pytestmark = [
    pytest.mark.skipif(not hosts.HEADERS, reason=hosts.NO_HEADERS),
    pytest.mark.skipif(not find_spec("tensorrt_lean"), reason="tensorrt_lean is not installed"),
]


def _load_and_create(library):
    import tensorrt_lean as lean

    with (
        mock.patch.object(installation, "find_library", return_value=library),
        mock.patch.object(installation, "require_library", return_value=library),
    ):
        trt.register()
        trt.register()
    # The bindings cannot read a C++ plugin's fields, so host.cc does, from the same registry.
    core = ctypes.CDLL(f"libnvinfer_lean.so.{lean.__version__.partition('.')[0]}")
    core.getPluginRegistry.restype = ctypes.c_void_p
    host = hosts.CppHost(emulated=False)
    host.host.host_use_registry(ctypes.c_void_p(core.getPluginRegistry()))

    creators = [
        lean.get_plugin_registry().get_creator(op, "1", spec.DOMAIN) for op in spec.CUDA_OPERATORS
    ]
    bad = hosts.to_collection(lean, fields := [field("min_norm", "FLOAT32", -1)])
    refused = [creator.create_plugin("site", bad, lean.TensorRTPhase.BUILD) for creator in creators]
    fields = [field("axes", "INT32", 1, 2), field("min_norm", "FLOAT32", 0.5)]
    return {
        creator.name: (
            creator.api_language.name,
            [declared.name for declared in creator.field_names],
            host.create(creator.name, fields),
            plugin,
        )
        for creator, plugin in zip(creators, refused, strict=True)
    }


def test_the_registry_loads_the_library_and_its_fields_read_back(capfd):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        results = process.submit(_load_and_create, building.built() / "libl2norm_trt.so").result()
    assert results == {
        op: (
            "CPP",
            ["axes", *spec.EPSILONS],
            stored_with(axes=[1, 2], min_norm=[0.5]),
            None,
        )
        for op in spec.CUDA_OPERATORS
    }
    logged = capfd.readouterr().err
    for op in spec.CUDA_OPERATORS:
        assert f"{op} layer 'site': min_norm must be finite" in logged
