"""Builds of the native code other than the installed one."""

import os
import subprocess
import sys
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
