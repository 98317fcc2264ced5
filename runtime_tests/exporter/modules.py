"""Small PyTorch modules, and running what they export to."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import l2norm
from l2norm import spec

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone from this PyTorch")


class Function(nn.Module):
    """forward(x) = function(x, *weights), with seeded weights between 0.5 and 1.5."""

    def __init__(self, function, *weight_shapes):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.function = function
        self.weights = nn.ParameterList(
            torch.rand(shape, generator=generator) + 0.5 for shape in weight_shapes
        )
        self.eval()

    def forward(self, x):
        return self.function(x, *self.weights)


def norm(x, dim=-1):
    return x.norm(dim=dim, keepdim=True)


def squares(x, dim=-1):
    return x.pow(2).sum(dim, keepdim=True)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def nodes(path):
    return list(onnx.load(path, load_external_data=False).graph.node)


def fused_nodes(path):
    return [node for node in nodes(path) if node.domain == spec.DOMAIN]


def results(path, *inputs):
    """The outputs with the library, then without it."""
    for open_session in (l2norm.ort.session, onnxruntime.InferenceSession):
        session = open_session(str(path))
        names = [value.name for value in session.get_inputs()]
        yield session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})


def assert_matches(path, model, *inputs, tolerance=1e-5):
    """Wherever PyTorch's own result is finite."""
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model(*inputs))
    for outputs in results(path, *inputs):
        for actual, wanted in zip(outputs, expected, strict=True):
            finite = wanted.isfinite().numpy()
            np.testing.assert_allclose(
                actual[finite], wanted.numpy()[finite], rtol=tolerance, atol=tolerance
            )
