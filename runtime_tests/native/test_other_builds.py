"""The kernel tests again, under the sanitizers and on emulated processors."""

import os
import re
import sys

import pytest

from l2norm import native
from l2norm.native import cpu
from runtime_tests import arm64, builds
from runtime_tests.native import runner
from runtime_tests.native.runner import checks


def build_sanitized(folder, sanitizers, **definitions):
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -Og -g1"
    flags += " -fno-sanitize-address-use-after-scope"  # its checks double the compile time
    return builds.cmake_build(
        runner.SOURCE, folder, CMAKE_BUILD_TYPE="None", CMAKE_CXX_FLAGS=flags, **definitions
    )


def functions_with_avx(library):
    """Their mangled names. The mnemonics of AVX and AVX-512 instructions start with v."""
    listing = builds.run("objdump", "--disassemble", "--no-show-raw-insn", library)
    functions = re.split(r"\n[0-9a-f]+ <(.*)>:\n", listing)[1:]
    return [
        name for name, body in zip(functions[::2], functions[1::2], strict=True) if ":\tv" in body
    ]


def assert_avx_stays_in_its_namespaces(library):
    names = functions_with_avx(library)
    assert names
    assert not [name for name in names if not re.search("avx2|avx512|N_AVX[23]", name)]


@pytest.mark.sanitizers
def test_address_and_undefined_behaviour_sanitizers(tmp_path):
    build = build_sanitized(tmp_path, "address,undefined")
    for name in cpu.instruction_sets():
        checks.check_kernels(build / "runner", name)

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
    # Little is inlined in this build, so the instruction sets share many functions.
    assert_avx_stays_in_its_namespaces(build / "l2norm/plugin/cpu/libl2norm.so")
    # ThreadSanitizer cannot start under the wide address randomisation of recent kernels.
    checks.check_kernels(
        "setarch", "-R", build / "runner", cpu.instruction_sets()[0], everything=False
    )


@pytest.mark.arm
@checks.on_older_x86
def test_the_installed_library_on_an_older_x86(tmp_path, processor):
    program = runner.linked(["c++"], native.require_library("l2norm"), tmp_path / "runner")
    checks.check_older_x86(processor, program)


@pytest.mark.arm
def test_the_arm64_wheel_under_emulation(tmp_path):
    library = builds.unpacked_wheel(arm64.PLATFORM, tmp_path) / "lib" / "libl2norm.so"
    assert "fmla\tv" in builds.run("aarch64-linux-gnu-objdump", "-d", library), "it is not NEON"
    program = runner.linked([arm64.GCC["CMAKE_CXX_COMPILER"]], library, tmp_path / "runner")
    checks.check_kernels(*arm64.emulator(tmp_path), program, "baseline")


@pytest.mark.arm
def test_the_portable_kernels_on_a_processor_that_we_have_no_code_for(tmp_path):
    build = builds.cmake_build(
        runner.SOURCE,
        tmp_path,
        CMAKE_BUILD_TYPE="None",
        CMAKE_CXX_FLAGS="-Og",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_CXX_COMPILER="riscv64-linux-gnu-g++",
        L2NORM_ONNXRUNTIME="OFF",
    )
    checks.check_sample("qemu-riscv64", "-L", "/usr/riscv64-linux-gnu", build / "runner")
