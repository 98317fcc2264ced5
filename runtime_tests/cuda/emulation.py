"""Builds the emulated CUDA library, and runs functions in a process that can load it."""

import fcntl
import functools
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from l2norm.native import cuda
from runtime_tests import builds

BUILD = builds.ROOT / "build" / "emulator"
ONNXRUNTIME_GPU = os.environ.get("ONNXRUNTIME_GPU_DIR", "")


class Gpu(NamedTuple):
    capability: int = 90
    driver_age: int = 0
    shared_kilobytes: int = 227
    cluster_blocks: int = 8


H100 = Gpu()
T4 = Gpu(75, shared_kilobytes=64, cluster_blocks=1)
# No real GPU is like it. It takes small tensors the way that others take very long rows.
NO_STAGING = Gpu(shared_kilobytes=0, cluster_blocks=1)


def unavailable():
    return None if shutil.which("nvcc") else "nvcc, which has CUDA's headers, is not on PATH"


@contextmanager
def locked(folder):
    """Test processes that run side by side share each build."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def build():
    if reason := unavailable():
        pytest.skip(reason)
    with locked(BUILD):
        headers = ONNXRUNTIME_GPU and builds.onnx_runtime_headers(BUILD / "headers")
        builds.cmake_build(
            Path(__file__).parent / "emulator", BUILD, ONNXRUNTIME_INCLUDE_DIR=headers
        )
    return BUILD


class Process:
    """One whose every allocation, NumPy's too, AddressSanitizer guards. It starts when first used.

    It looks for Python's packages and for libraries in these folders first.
    """

    def __init__(self, packages=(), libraries=()):
        self._packages, self._libraries = [*map(str, packages)], [*map(str, libraries)]
        self._worker = None

    def run(self, function, *arguments):
        self._worker = self._worker or self._start()
        try:
            return self._worker.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._worker = None
            raise AssertionError("a sanitizer or the emulator ended it: see stderr") from None

    def _start(self):
        libraries = filter(None, [*self._libraries, os.environ.get("LD_LIBRARY_PATH")])
        environment = {
            "LD_PRELOAD": ":".join((build() / "preload.txt").read_text().split()),
            "LD_LIBRARY_PATH": ":".join(libraries),
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        }
        path = mock.patch.object(sys, "path", self._packages + sys.path)
        with mock.patch.dict(os.environ, environment), path:
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            worker.submit(int).result()
        return worker


run = Process().run


@functools.cache
def _load():
    return cuda.load(BUILD / "libemulated.so")


def library(gpu=H100):
    """Only for functions given to `run`."""
    _load().emulator_pretend(*gpu)
    return _load()
