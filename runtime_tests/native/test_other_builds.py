"""The kernel tests again, under the sanitizers and on emulated processors."""

import os
import re
import sys

import pytest

from l2norm import native, spec
from l2norm.native import cpu
from runtime_tests import builds
from runtime_tests.native import cosines, runner, shapes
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
            pairs = cosines.threaded(type_name)[::3]
            if everything:
                pairs += (
                    cosines.every_tail(type_name)[::3] + cosines.every_broadcast(type_name)[::3]
                )
            cosines.assert_contract(backend.cosine, pairs, ["zero rows"])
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
    # Little is inlined in this build, so the instruction sets share many functions.
    assert_avx_stays_in_its_namespaces(build / "l2norm/plugin/cpu/libl2norm.so")
    # ThreadSanitizer cannot start under the wide address randomisation of recent kernels.
    check_kernels("setarch", "-R", build / "runner", cpu.instruction_sets()[0], everything=False)


@pytest.mark.arm
@pytest.mark.parametrize(
    ("processor", "widest", "too_wide"),
    [("qemu64", "baseline", "avx2"), ("Haswell", "avx2", "avx512")],
)
def test_the_installed_library_on_an_older_x86(tmp_path, processor, widest, too_wide):
    """qemu64 has no AVX, and the emulator ends a program that uses what its processor lacks."""
    library, plugin = native.require_library("l2norm"), builds.ROOT / "plugin"
    sources = runner.SOURCE / "runner.cc", plugin / "core/problem.cc"
    flags = (
        "-std=c++17",
        "-pthread",
        f"-I{plugin}",
        f"-I{plugin}/core",
        f"-Wl,-rpath,{library.parent}",
    )
    builds.run("c++", *flags, *sources, library, "-o", tmp_path / "runner")
    command = "qemu-x86_64", "-cpu", processor, tmp_path / "runner"
    builds.run(*command, widest, input="")
    with pytest.raises(AssertionError, match="cannot run that instruction set"):
        builds.run(*command, too_wide, input="")
    with runner.started(*command) as backend:
        for type_name in spec.TYPES:
            pairs = cosines.every_broadcast(type_name)[::5]
            cosines.assert_contract(backend.cosine, pairs, ["zero rows", "any magnitude"])
            for direction in DIRECTIONS:
                chosen = [*cases.sample(type_name, 6), *shapes.threaded(type_name)[4::7]]
                assert_promise_kept(backend, chosen, direction, ["zero rows", "any magnitude"])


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
