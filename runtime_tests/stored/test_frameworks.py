"""Cosines as Keras (through tf2onnx), JAX and Paddle really export them. See frameworks/make.py."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from l2norm import spec
from runtime_tests.graph.support import fuse_checked, op_types, run
from runtime_tests.stored.frameworks.make import GALLERY

FILES = sorted((Path(__file__).parent / "frameworks").glob("*.onnx"))
# Keras's loss is the negative of the cosine, and its Dot layer wants a batch.
AROUND = {"Neg", "Slice", "Squeeze", "Unsqueeze"}


def test_the_files_are_there():
    assert {path.stem.partition("_")[0] for path in FILES} == {"jax", "keras", "paddle"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_becomes_one_node(path):
    model, is_one_query = onnx.load(path), "one_query" in path.stem
    queries = np.float32(np.random.default_rng(0).standard_normal((1 if is_one_query else 3, 8)))
    feeds = {value.name: x for value, x in zip(model.graph.input, (queries, GALLERY), strict=False)}
    fused, report = fuse_checked(model, feeds)
    ops = [op for op in op_types(fused.graph) if op not in AROUND]
    assert (ops, report.refusals) == ([spec.COSINE if is_one_query else spec.PAIRWISE], [])
    q, table = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, GALLERY))
    (scores,) = run(fused, feeds, kernel=True)
    np.testing.assert_allclose(scores.reshape(len(q), -1), q @ table.T, atol=1e-6)
