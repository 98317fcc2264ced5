"""The real onnxruntime-gpu on a machine with no GPU, over stand-ins for NVIDIA's libraries.

Our CUDA libraries are the emulated ones. ONNX Runtime's own GPU kernels compute nothing.
"""

import functools
import re
import shutil
import tempfile
from importlib import resources
from pathlib import Path

import pytest

from runtime_tests import builds
from runtime_tests.cuda import emulation

NO_WHEEL = "ONNXRUNTIME_GPU_DIR does not name a folder with onnxruntime-gpu: see docs/gpu.md"

_NVIDIA_LIBRARY = re.compile(r"NEEDED.*\[(lib(?:cu|nv).*)\]")
_NVIDIA_FUNCTION = re.compile(r"^(?:(?:__)?cu|nv|create\w+_INTERNAL)\w*", re.MULTILINE)
_EMULATED = {"libl2norm_cuda.so": "libemulated.so", "libl2norm_ort_cuda.so": "libemulated_ort.so"}


def link(folder, libraries, functions):
    """One file under each of these names, in which the functions that lack a stand-in succeed."""
    folder.mkdir()
    stubs = (f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in functions)
    (source := folder / "stubs.c").write_text("".join(stubs))
    # Programs ask for a version that is named after the library, and then take any function.
    (versions := folder / "versions").write_text("".join(f"{name} {{}};" for name in libraries))
    archive = f"-Wl,--whole-archive,{emulation.build() / 'libstand_ins.a'},--no-whole-archive"
    options = "-shared", "-fPIC", f"-Wl,-Bsymbolic,--version-script={versions}"
    builds.run("cc", *options, source, archive, "-o", folder / "stand_ins")
    for name in libraries:
        (folder / name).symlink_to("stand_ins")
    return folder


def _link_for(provider, folder):
    """The stand-ins that this provider of ONNX Runtime needs, and the driver that we ask."""
    capi = Path(emulation.ONNXRUNTIME_GPU, "onnxruntime", "capi")
    files = [capi / f"libonnxruntime_providers_{name}.so" for name in {"cuda", provider}]
    libraries = _NVIDIA_LIBRARY.findall(builds.run("readelf", "--dynamic", *files))
    imports = builds.run("nm", "--dynamic", "--undefined-only", "--format=just-symbols", *files)
    functions = {"cuInit", "cuDeviceGet", *_NVIDIA_FUNCTION.findall(imports)}
    return link(folder, {"libcuda.so.1", *libraries}, functions)


def _install_emulated(folder):
    """The installed package, but for its CUDA libraries."""
    shutil.copytree(
        resources.files("l2norm"),
        folder / "l2norm",
        ignore=shutil.ignore_patterns(*_EMULATED),
        copy_function=lambda source, target: Path(target).symlink_to(source),
    )
    for name, emulated in _EMULATED.items():
        (folder / "l2norm" / "lib" / name).symlink_to(emulation.build() / emulated)
    return folder


@functools.cache
def machine(provider):
    """A process on a machine that has "cuda", or "tensorrt" as well."""
    if not emulation.ONNXRUNTIME_GPU:
        pytest.skip(NO_WHEEL)
    kept = tempfile.TemporaryDirectory()
    packages = _install_emulated(Path(kept.name)), Path(emulation.ONNXRUNTIME_GPU).absolute()
    process = emulation.Process(packages, [_link_for(provider, Path(kept.name, "libraries"))])
    process.folder = kept
    return process
