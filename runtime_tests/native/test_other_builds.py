"""The kernel tests again, under the sanitizers and for ARM64."""

import os
import sys

import pytest

from l2norm import spec
from l2norm.native import cpu
from runtime_tests import builds
from runtime_tests.native import runner, shapes
from runtime_tests.parity import cases
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept


def build_sanitized(folder, sanitizers, **definitions):
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -Og -g1"
    flags += " -fno-sanitize-address-use-after-scope"  # its checks double the compile time
    return builds.cmake_build(
        runner.SOURCE, folder, CMAKE_BUILD_TYPE="None", CMAKE_CXX_FLAGS=flags, **definitions
    )


def check_kernels(*command, everything=True):
    with runner.started(*command) as backend:
        for type_name in spec.TYPES:
            for direction in DIRECTIONS:
                threaded = shapes.threaded(type_name)[direction == "forward" :: 2]
                assert_promise_kept(backend, threaded, direction, ["zero rows"])
                if everything:
                    assert_promise_kept(backend, cases.sample(type_name, 21), direction)
                    tails = shapes.every_tail(type_name)
                    assert_promise_kept(backend, tails, direction, ["zero rows"])
    # Only aligned outputs stream, and a runner's first call is aligned.
    for case in shapes.streamed("float32")[1::3]:
        with runner.started(*command) as backend:
            assert_promise_kept(backend, [case], "forward", ["ordinary"])


@pytest.mark.sanitizers
def test_address_and_undefined_behaviour_sanitizers(tmp_path):
    build = build_sanitized(tmp_path, "address,undefined")
    for name in cpu.instruction_sets():
        check_kernels(build / "runner", name)

    # The adapter's tests, in a Python that has the sanitizer's runtime loaded first.
    runtimes = [
        builds.run("c++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(path.strip() for path in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python itself frees little at exit
        "L2NORM_TESTED_ORT_LIBRARY": str(build / "l2norm/plugin/onnxruntime/libl2norm_ort.so"),
    }
    tests = "runtime_tests/native/test_onnxruntime_library.py"
    builds.run(sys.executable, "-m", "pytest", "-sx", tests, env=environment, cwd=builds.ROOT)


@pytest.mark.sanitizers
def test_thread_sanitizer(tmp_path):
    build = build_sanitized(tmp_path, "thread", L2NORM_ONNXRUNTIME="OFF")
    # ThreadSanitizer cannot start under the wide address randomisation of recent kernels.
    check_kernels("setarch", "-R", build / "runner", cpu.instruction_sets()[0], everything=False)


@pytest.mark.arm
def test_arm64_under_emulation(tmp_path):
    build = builds.cmake_build(
        runner.SOURCE,
        tmp_path,
        CMAKE_BUILD_TYPE="Release",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
    )
    assembly = builds.run(
        "aarch64-linux-gnu-objdump", "-d", build / "l2norm/plugin/cpu/libl2norm.so"
    )
    assert "fmla\tv" in assembly, "the build is not NEON"
    check_kernels("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", build / "runner", "baseline")
