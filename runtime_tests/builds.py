"""Builds of the native code other than the installed one."""

import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    """The command's output. A failure shows all that it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def configure_command(source, build, **definitions):
    definitions = {"Python_EXECUTABLE": sys.executable, "L2NORM_CUDA": "OFF", **definitions}
    flags = [f"-D{name}={value}" for name, value in definitions.items()]
    return ["cmake", "-S", source, "-B", build, "-G", "Ninja", "--no-warn-unused-cli", *flags]


def cmake_build(source, build, **definitions):
    run(*configure_command(source, build, **definitions))
    run("cmake", "--build", build, "--parallel", os.cpu_count())
    return build


def onnx_runtime_headers(folder):
    """Where our own build, configured in `folder`, finds or fetches them."""
    printed = run(*configure_command(ROOT, folder), "-L")
    return re.search("ONNXRUNTIME_INCLUDE_DIR:PATH=(.*)", printed)[1]


def wheel(platform):
    """The one that `nox -s wheels` made."""
    return ROOT / "dist" / f"l2norm-{metadata.version('l2norm')}-py3-none-{platform}.whl"


def unpacked_wheel(platform, folder):
    """The package's folder."""
    with zipfile.ZipFile(wheel(platform)) as archive:
        archive.extractall(folder)
    return folder / "l2norm"
