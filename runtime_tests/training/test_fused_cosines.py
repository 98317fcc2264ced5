"""A file that was fused for inference trains, though its cosine nodes have no gradient."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn.functional import mse_loss, normalize

import l2norm
from l2norm import spec
from runtime_tests.graph.support import op_types, parse
from runtime_tests.training.routes import ApiTrainer
from runtime_tests.training.test_artifacts import generate

pytestmark = pytest.mark.training_api

UNITS = "h = Mul(x, g4) u = LpNormalization(h) v = LpNormalization(x)"
FORMS = {
    spec.PAIRWISE: ("r = Transpose(v) y = MatMul(u, r)", "3, 3", lambda u, v: u @ v.T),
    spec.COSINE: (
        "p = Mul(u, v) y = ReduceSum(p, last)",
        "3, 1",
        lambda u, v: (u * v).sum(1, True),
    ),
}


@pytest.mark.parametrize("op", FORMS)
def test_the_gradient_is_pytorchs(op, tmp_path):
    body, shape, product = FORMS[op]
    fused, _ = l2norm.fuse(parse(f"{UNITS} {body}", "float[3, 4] x", f"float[{shape}] y"))
    assert op in op_types(fused.graph)
    generate(fused, requires_grad=["g4"], artifact_directory=tmp_path)
    assert spec.GRADIENT in op_types(onnx.load(tmp_path / "training_model.onnx").graph)

    x = torch.tensor([[1.0, 0, 2, 3], [4, -1, 0, 2], [1, 1, -5, 0]])
    gain = torch.tensor([2.0, -3, 5, 7], requires_grad=True)
    scores = product(normalize(x * gain), normalize(x))
    mse_loss(scores, target := torch.zeros_like(scores)).backward()
    np.testing.assert_allclose(
        ApiTrainer(tmp_path).gradients(x, target)["g4"], gain.grad, 1e-4, 1e-7
    )
