"""A serving process: many runs, and many loads of the library."""

import gc
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

import l2norm
from l2norm import spec
from runtime_tests.native.test_onnxruntime_library import X, bare_model

pytestmark = pytest.mark.every_onnxruntime


def growth_in_bytes(step, count):
    for _ in range(count // 10):
        step()
    before = psutil.Process().memory_info().rss
    for _ in range(count):
        step()
    return psutil.Process().memory_info().rss - before


def test_memory_does_not_grow_over_100_000_runs():
    session = l2norm.ort.session(bare_model(spec.SCALED_GRADIENT))
    feeds = {"dY": X, "X": X, "S": X[0, 0]}
    # The smallest leak, one allocation a run, would be 3 MB.
    assert growth_in_bytes(lambda: session.run(None, feeds), 100_000) < 1 << 20


def test_the_library_registers_again_and_again_and_stays_loaded(tmp_path):
    """ONNX Runtime's Java binding closes it with the options, while a session may still use it."""
    library = shutil.copy(l2norm.ort.library_path(), tmp_path)
    for _ in range(30):
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(library)
        session = onnxruntime.InferenceSession(bare_model(), options)
        np.testing.assert_allclose(np.linalg.norm(session.run(None, {"X": X})[0], axis=-1), 1, 1e-6)
        del session, options
    gc.collect()
    assert library in Path("/proc/self/maps").read_text()
