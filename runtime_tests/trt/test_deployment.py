"""The C++ plugin in TensorRT-RTX, which takes the headers of TensorRT 11, and finding headers."""

import _ctypes
import ctypes
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from l2norm import spec
from l2norm.trt import building, installation, log
from l2norm.trt.profiles import Profile
from runtime_tests import builds
from runtime_tests.cuda.building import built
from runtime_tests.trt import hosts


def _registered(registry):
    return [c.name for c in registry.all_creators if c.plugin_namespace == spec.DOMAIN]


def _open_then_load_then_embed(library, folder):
    import onnx

    from l2norm.bench.models import operator_model

    trt = installation.tensorrt()
    registry, builder = trt.get_plugin_registry(), trt.Builder(log.logger())
    # As --dynamicPlugins does. That must not reach the global registry.
    assert builder.get_plugin_registry().load_library(shutil.copy(library, folder))
    assert sorted(_registered(builder.get_plugin_registry())) == sorted(spec.CUDA_OPERATORS)
    assert not _registered(registry)

    ctypes.CDLL(library)
    assert sorted(_registered(registry)) == sorted(spec.CUDA_OPERATORS)
    model = operator_model(spec.FORWARD, "float16", (2, 16, 3, 3), spec.Attributes((1,)))
    onnx.save(model, path := folder / "node.onnx")
    with mock.patch("l2norm.trt.building.library_path", return_value=library):
        for step in ("opened", "loaded", "embedded"):
            if step == "loaded":
                assert registry.load_library(library)
            with mock.patch("l2norm.trt.building.library_fits", return_value=True):
                result = building.build(path, Profile({}, {}, {}), True, step == "embedded")
            assert [attempt.kernels for attempt in result.attempts] == [1, 3], result.reason
            assert result.plugin_layers == 1
            assert (b"l2norm_trt_major_version" in result.engine.data) == (step == "embedded")
    assert registry.get_creator(spec.FORWARD, "1", spec.DOMAIN).api_language.name == "CPP"


@pytest.mark.skipif(not hosts.HEADERS, reason=hosts.NO_HEADERS)
def test_opening_the_library_registers_it_and_it_can_still_be_loaded_and_embedded(tmp_path):
    library = str(built() / "libl2norm_trt.so")
    major = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).l2norm_trt_major_version())"
    if builds.run(sys.executable, "-c", major, library).strip() != "11":
        pytest.skip("TensorRT-RTX needs the headers of TensorRT 11")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_open_then_load_then_embed, library, tmp_path).result()


def _has_creators(library):
    """Loads it from memory and closes it, as TensorRT may do with an embedded plugin."""
    with os.fdopen(os.memfd_create("plugin"), "wb", buffering=0) as file:
        file.write(library.read_bytes())
        loaded = ctypes.CDLL(name := f"/proc/self/fd/{file.fileno()}")
        answer = name, hasattr(loaded, "getCreators")
        _ctypes.dlclose(loaded._handle)
    return answer


@pytest.mark.skipif(not hosts.HEADERS, reason=hosts.NO_HEADERS)
def test_a_later_library_of_the_same_name_is_not_taken_for_ours():
    libraries = built() / "libl2norm_trt.so", built() / "libl2norm_cuda.so"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        (name, first), (same_name, second) = process.map(_has_creators, libraries)
    assert (name, first, second) == (same_name, True, False)


@pytest.mark.parametrize(
    ("folder", "text", "is_found"),
    [
        ("usr/include/aarch64-linux-gnu", "class IPluginV3", True),
        ("usr/local/tensorrt/include", "class IPluginV3", True),
        ("usr/include/aarch64-linux-gnu", "class IPluginV2", False),
    ],
)
def test_cmake_finds_the_headers_where_jetpack_and_containers_put_them(
    tmp_path, folder, text, is_found
):
    (headers := tmp_path / folder).mkdir(parents=True)
    (headers / "NvInferRuntime.h").write_text(text)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(finding LANGUAGES NONE)
        set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)
        set(CMAKE_FIND_ROOT_PATH "{tmp_path}")
        set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
        include("{builds.ROOT}/cmake/TensorRTHeaders.cmake")
        l2norm_find_tensorrt(headers)
        message(STATUS "Headers: ${{headers}}")
    """)
    command = builds.configure_command(tmp_path, tmp_path / "build")
    said = builds.run(*command, env=os.environ | {"TENSORRT_INCLUDE_DIR": ""})
    assert (f"Headers: {headers}" in said) == is_found
