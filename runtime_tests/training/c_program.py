"""The program in examples/c/training, through which the tests drive the C trainer."""

import re
import shutil
import subprocess

import numpy as np

from runtime_tests import builds

SOURCE = builds.ROOT / "examples" / "c" / "training"
WARNINGS = "-Wall -Wextra -Wconversion -pedantic -Werror"


class Program:
    def __init__(self, *command):
        self.command = command

    def using(self, *options):
        return Program(*self.command, *options)

    def _losses(self, *arguments):
        printed = builds.run(*self.command, *arguments)
        return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]

    def train(self, *arguments):
        return self._losses("train", *arguments)

    def evaluate(self, *arguments):
        return self._losses("evaluate", *arguments)

    def predict(self, folder, checkpoint, inputs):
        outputs = checkpoint.with_name("outputs.npz")
        builds.run(*self.command, "predict", folder, checkpoint, inputs, outputs)
        with np.load(outputs) as archive:
            return [archive[f"output_{index}"] for index in range(len(archive))]

    def error(self, *arguments, **options):
        command = list(map(str, (*self.command, *arguments)))
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
        assert done.returncode == 1, done.stderr
        assert not re.search("Sanitizer|runtime error", done.stderr), done.stderr
        return done.stderr


def build_example(folder, headers, library, flags="", **definitions):
    return builds.cmake_build(
        SOURCE,
        folder / "example",
        ONNXRUNTIME_INCLUDE_DIR=headers,
        ONNXRUNTIME_LIBRARY=shutil.copy(library, folder / "libonnxruntime.so.1"),
        CMAKE_C_FLAGS=f"{WARNINGS} {flags}",
        **definitions,
    ).joinpath("on_device")


def saved(path, arrays):
    np.savez(path, **arrays)
    return path
