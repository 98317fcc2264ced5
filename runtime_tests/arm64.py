"""Building for Linux on ARM64, and running the result under qemu."""

import os
import sys
from importlib import metadata

from runtime_tests import builds

PLATFORM = "manylinux_2_28_aarch64"
GCC = {
    "CMAKE_SYSTEM_NAME": "Linux",
    "CMAKE_SYSTEM_PROCESSOR": "aarch64",
    "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
    "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
}


def onnx_runtime(folder):
    """The library of the installed version, out of its wheel for ARM64."""
    wheel = [f"--platform={PLATFORM}", "--only-binary=:all:", "--no-deps", "--no-compile"]
    wheel += [f"--target={folder / 'wheel'}", f"onnxruntime=={metadata.version('onnxruntime')}"]
    builds.run(sys.executable, "-m", "pip", "install", *wheel)
    [library] = folder.glob("wheel/onnxruntime/capi/libonnxruntime.so.*")
    return library


def emulator(folder):
    """The command that runs a program on a Cortex-A72."""
    # ONNX Runtime crashes on the x86 host's /proc/cpuinfo. qemu looks for a file in `root` first.
    root = folder / "root"
    core = "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    core += "CPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n"
    (root / "proc").mkdir(parents=True)
    cores = (f"processor\t: {index}\n{core}" for index in range(os.cpu_count()))
    (root / "proc" / "cpuinfo").write_text("".join(cores))
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return "qemu-aarch64", "-cpu", "cortex-a72", "-L", root
