"""The wheel as users get it. `nox` builds it."""

import json
import os
import shutil
import sys
import venv
from importlib import metadata, resources
from pathlib import Path

import onnxruntime
import pytest

from runtime_tests import arm64, builds
from runtime_tests.phones.building import SMALLEST
from runtime_tests.stored.test_stored_model import FUSED

pytestmark = pytest.mark.packaging

# Only the kernel gets the first row right: its squares overflow float32.
SERVE = """
import sys, numpy, l2norm
x = numpy.float32([[3e30, 4e30], [0, 0]])
print(*(f"{value:g}" for value in l2norm.ort.session(sys.argv[1]).run(["y"], {"x": x})[0].flat))
"""
SERVED = "0.6 0.8 0 0\n"


def test_the_wheel_serves_a_model_without_torch_or_a_compiler(tmp_path):
    wheel = builds.wheel("manylinux_2_28_x86_64")
    venv.create(tmp_path)
    python = tmp_path / "bin" / "python"
    install = ["install", "--no-compile", "--only-binary=:all:", f"{wheel}[cpu]"]
    builds.run(sys.executable, "-m", "pip", "--python", python, *install)
    assert not list(tmp_path.glob("lib/*/site-packages/torch"))
    bare = {"env": {"PATH": str(python.parent)}, "cwd": tmp_path}
    assert builds.run(python, "-c", SERVE, FUSED, **bare) == SERVED
    builds.run(python.with_name("l2norm"), "verify", FUSED, **bare)


def test_the_sdist_installs_and_its_demo_runs(tmp_path):
    sdist = builds.ROOT / "dist" / f"l2norm-{metadata.version('l2norm')}.tar.gz"
    # The wheels show that the rest compiles.
    quick = {"L2NORM_CUDA": "OFF", **SMALLEST}
    options = [f"-Ccmake.define.{name}={value}" for name, value in quick.items()]
    options += ["--no-deps", "--no-cache-dir", f"--target={tmp_path / 'site'}"]
    builds.run(sys.executable, "-m", "pip", "install", *options, sdist)
    there = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    found = "import l2norm; print(l2norm.ort.library_path())"
    assert builds.run(sys.executable, "-c", found, **there).startswith(str(tmp_path))
    demo = json.loads(builds.run(tmp_path / "site" / "bin" / "l2norm", "demo", "--json", **there))
    assert demo["sites"]
    assert max(route["error"] for route in demo["routes"]) < 1e-6


def test_importing_the_package_loads_no_framework():
    loaded = builds.run(sys.executable, "-c", "import sys, l2norm; print(*sys.modules)").split()
    assert not {"torch", "onnx", "onnxruntime", "numpy"} & set(loaded)


def build_examples(folder, package, runtime, **definitions):
    return builds.cmake_build(
        builds.ROOT / "examples" / "c",
        folder / "build",
        CMAKE_PREFIX_PATH=package,
        ONNXRUNTIME_INCLUDE_DIR=builds.onnx_runtime_headers(folder / "headers"),
        ONNXRUNTIME_LIBRARY=shutil.copy(runtime, folder / "libonnxruntime.so.1"),
        **definitions,
    )


def test_c_programs_build_against_the_installed_cmake_package(tmp_path):
    [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    build = build_examples(tmp_path, Path(str(resources.files("l2norm") / "lib")).parent, runtime)
    assert builds.run(build / "run_fused_model", FUSED) == SERVED
    assert builds.run(build / "call_kernel") == SERVED


@pytest.mark.arm
def test_the_arm64_wheel_serves_a_model_in_onnx_runtime(tmp_path):
    package = builds.unpacked_wheel(arm64.PLATFORM, tmp_path)
    build = build_examples(tmp_path, package, arm64.onnx_runtime(tmp_path), **arm64.GCC)
    assert builds.run(*arm64.emulator(tmp_path), build / "run_fused_model", FUSED) == SERVED


@pytest.mark.parametrize(
    ("definitions", "cause"),
    [
        ({"HIGHWAY_INCLUDE_DIR": "/nowhere"}, "has no hwy/highway.h"),
        ({"CMAKE_DISABLE_FIND_PACKAGE_Python": "ON"}, "Python was not found"),
    ],
)
def test_a_build_without_a_dependency_says_how_to_supply_it(tmp_path, definitions, cause):
    hidden = {"CMAKE_FIND_ROOT_PATH": tmp_path, "CMAKE_FIND_ROOT_PATH_MODE_INCLUDE": "ONLY"}
    with pytest.raises(AssertionError) as failure:
        builds.run(*builds.configure_command(builds.ROOT, tmp_path, **hidden, **definitions))
    message = " ".join(str(failure.value).split())
    assert cause in message
    assert "cmake.define.HIGHWAY_INCLUDE_DIR=FOLDER" in message


@pytest.mark.parametrize("platform", ["win-64", "osx-arm64"])
def test_the_headers_are_fetched_on_other_systems_too(tmp_path, monkeypatch, platform):
    pretence = f"from rattler import Platform\nPlatform.current = lambda: Platform({platform!r})\n"
    (tmp_path / "sitecustomize.py").write_text(pretence)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hidden = {"CMAKE_FIND_ROOT_PATH": tmp_path, "CMAKE_FIND_ROOT_PATH_MODE_INCLUDE": "ONLY"}
    printed = builds.run(*builds.configure_command(builds.ROOT, tmp_path / "build", **hidden))
    assert printed.count("from conda-forge") == 2
