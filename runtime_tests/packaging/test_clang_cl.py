"""The flags that clang-cl gets. Microsoft's headers are not at hand, so they compile a stand-in."""

import json
import shlex
import sys

import pytest

from runtime_tests import builds

pytestmark = pytest.mark.packaging


def test_it_accepts_every_flag_and_optimises_without_fusing(tmp_path):
    compiler = tmp_path / "clang-cl"
    clang = shlex.join([sys.executable, "-m", "ziglang", "clang", "--driver-mode=cl"])
    compiler.write_text(f'#!/bin/sh\nexec {clang} --target=x86_64-pc-windows-msvc "$@"\n')
    compiler.chmod(0o755)
    definitions = {
        "CMAKE_SYSTEM_NAME": "Windows",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CXX_COMPILER_FORCED": "ON",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "L2NORM_ONNXRUNTIME": "OFF",
        **dict.fromkeys(["CMAKE_AR", "CMAKE_LINKER", "CMAKE_MT", "CMAKE_RC_COMPILER"], "true"),
    }
    builds.run(*builds.configure_command(builds.ROOT, tmp_path, **definitions))
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    [entry] = [entry for entry in entries if "avx512.dir/simd/kernel" in entry["output"]]
    source = tmp_path / "stand_in.cc"
    source.write_text("void Loop(float* x) { for (int i = 0; i < 64; ++i) x[i] = x[i] * 3 + 5; }")
    *command, separator, _ = shlex.split(entry["command"])
    builds.run(*command, "/FA", "/Fastand_in.asm", separator, source, cwd=tmp_path)
    assembly = (tmp_path / "stand_in.asm").read_text()
    assert "vmulps\tzmm" in assembly
    assert "vfmadd" not in assembly
