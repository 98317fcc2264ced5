"""v1/fused.onnx is a file of operator version 1, as a user would have stored it. Never rewrite it.

Its outputs are F.normalize(x), [2, 3] * x / (‖x‖ + 1) and x * rsqrt(sum(x²) + 11).

v1/all_pairs_matmul.onnx is what `fuse` made of v1/all_pairs_original.onnx when it wrote a MatMul.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import l2norm
from l2norm import spec
from l2norm.verify import verify
from runtime_tests.verify.pairs import assert_proven

pytestmark = pytest.mark.every_onnxruntime

FUSED = Path(__file__).parent / "v1" / "fused.onnx"
MATMUL = FUSED.with_name("all_pairs_matmul.onnx")
X = np.float32([[3, 4], [0, 0]])
EXPECTED = [[[0.6, 0.8], [0, 0]], [[1, 2], [0, 0]], [[1 / 2, 2 / 3], [0, 0]]]


def stock(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


every_way = pytest.mark.parametrize(
    "open_session",
    [
        l2norm.ort.session,
        stock,
        lambda model: stock(l2norm.unfuse(model)),
        lambda model: l2norm.ort.session(l2norm.fuse(model)[0]),
    ],
    ids=["kernel", "fallback", "unfused", "fused again"],
)


@every_way
def test_a_version_1_file_runs(open_session):
    outputs = open_session(onnx.load(FUSED)).run(None, {"x": X})
    np.testing.assert_allclose(outputs, EXPECTED, rtol=3e-7)


@every_way
def test_all_pairs_as_a_matmul_run(open_session):
    feeds = {"a": X, "b": np.float32([[4, 3], [-2, 0], [3, 4]])}
    outputs = open_session(onnx.load(MATMUL)).run(None, feeds)
    np.testing.assert_allclose(outputs, [[[0.96, -0.6, 1], [0, 0, 0]]] * 2, rtol=3e-7)


def test_all_pairs_as_a_matmul_verify_and_take_the_operator():
    assert_proven(verify(MATMUL, MATMUL.with_name("all_pairs_original.onnx")))
    assert [site.op for site in l2norm.fuse(onnx.load(MATMUL))[1].sites] == [spec.PAIRWISE] * 2
