"""v1/fused.onnx is a file of operator version 1, as a user would have stored it. Never rewrite it.

Its outputs are F.normalize(x), [2, 3] * x / (‖x‖ + 1) and x * rsqrt(sum(x²) + 11).
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import l2norm

pytestmark = pytest.mark.every_onnxruntime

FUSED = Path(__file__).parent / "v1" / "fused.onnx"
X = np.float32([[3, 4], [0, 0]])
EXPECTED = [[[0.6, 0.8], [0, 0]], [[1, 2], [0, 0]], [[1 / 2, 2 / 3], [0, 0]]]


def stock(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(
    "open_session",
    [
        l2norm.ort.session,
        stock,
        lambda model: stock(l2norm.unfuse(model)),
        lambda model: l2norm.ort.session(l2norm.fuse(model)[0]),
    ],
    ids=["kernel", "fallback", "unfused", "fused again"],
)
def test_a_version_1_file_runs(open_session):
    outputs = open_session(onnx.load(FUSED)).run(None, {"x": X})
    np.testing.assert_allclose(outputs, EXPECTED, rtol=3e-7)
