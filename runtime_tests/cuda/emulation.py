"""Builds the emulated CUDA library, and runs functions in a process that can load it."""

import functools
import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

from l2norm.native import cuda

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "emulator"


def unavailable():
    return None if shutil.which("nvcc") else "nvcc, which has CUDA's headers, is not on PATH"


def execute(*command, **options):
    """Its output. A failure shows that too."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@functools.cache
def _worker():
    execute("cmake", "-S", Path(__file__).parent / "emulator", "-B", BUILD)
    execute("cmake", "--build", BUILD)
    environment = {
        "LD_PRELOAD": ":".join((BUILD / "preload.txt").read_text().split()),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    with mock.patch.dict(os.environ, environment):
        worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        worker.submit(int).result()
    return worker


def run(function, *arguments):
    """In a process whose every allocation, NumPy's too, AddressSanitizer guards."""
    try:
        return _worker().submit(function, *arguments).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise AssertionError("a sanitizer or the emulator ended the process: see stderr") from None


@functools.cache
def library():
    """Only for functions given to `run`."""
    return cuda.load(BUILD / "libemulated.so")
