"""No package has the Android NDK. Clang and libc++ for ARM64 Linux take its place."""

import os
import re
import sys

import pytest

from runtime_tests import arm64, builds
from runtime_tests.packaging.test_installed_package import SERVED
from runtime_tests.phones import building
from runtime_tests.stored.test_stored_model import FUSED

TOOLCHAIN = f"""set(ZIG_TARGET aarch64-linux-gnu.2.28)
include("{builds.ROOT}/cmake/zig.cmake")
set(ANDROID TRUE)
"""


def test_the_manual_lists_the_presets_that_cmake_reads():
    listed = re.findall(r'"(\S+)"', builds.run("cmake", "--list-presets", cwd=builds.ROOT))
    table = (builds.ROOT / "docs/deploy.md").read_text().split("| Preset |")[1].split("\n\n")[0]
    assert listed == re.findall(r"^\| `(\S+)`", table, re.MULTILINE)


@pytest.mark.arm
def test_the_android_preset_builds_libraries_that_serve_on_arm64(converted, tmp_path):
    toolchain = tmp_path / "ndk/build/cmake/android.toolchain.cmake"
    toolchain.parent.mkdir(parents=True)
    toolchain.write_text(TOOLCHAIN)
    build = tmp_path / "build"
    definitions = {"Python_EXECUTABLE": sys.executable, **building.SMALLEST}
    builds.run(
        *("cmake", "--preset", "android-arm64", "-S", builds.ROOT, "-B", build),
        *(f"-D{name}={value}" for name, value in definitions.items()),
        env={**os.environ, "ANDROID_NDK_HOME": str(tmp_path / "ndk")},
    )
    builds.run("cmake", "--build", build)
    prefix = building.install(build)

    headers = builds.run("readelf", "--wide", "-ld", prefix / "lib/libl2norm_ort.so")
    assert set(re.findall(r"LOAD .* (\S+)", headers)) == {hex(16384)}
    assert "NODELETE" in headers
    assert building.foreign_symbols(prefix / building.ARCHIVE) == []
    assert "std::__1::" in builds.run("nm", "--demangle", prefix / building.ARCHIVE), "not libc++"

    apps = building.build_apps(build, arm64.onnx_runtime(tmp_path), CMAKE_TOOLCHAIN_FILE=toolchain)
    emulator = arm64.emulator(tmp_path)
    for program in ("run_fused_model_static", "run_fused_model"):
        for model in (FUSED, converted):
            assert builds.run(*emulator, apps / "examples" / program, model) == SERVED
