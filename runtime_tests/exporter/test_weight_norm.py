"""`weight_norm`, which both of PyTorch's exporters get wrong for a 1-D weight."""

import numpy as np
import pytest
import torch
from torch import nn

import l2norm

FORMS = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm
DIMS = {(3,): (0, -1, None), (3, 2): (0, 1, -1, -2, None), (3, 2, 4): (0, 1, 2, -2, -3, None)}


class Weighted(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.weight * x


class EveryForm(nn.Module):
    def __init__(self):
        super().__init__()
        cases = ((form, shape, dim) for form in FORMS for shape in DIMS for dim in DIMS[shape])
        self.parts = nn.ModuleList(form(Weighted(shape), dim=dim) for form, shape, dim in cases)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return [part(x) for part in self.parts]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trainable", [False, True])
def test_every_form_rank_and_dim(path, dynamo, trainable):
    torch.manual_seed(0)
    model, x = EveryForm().eval(), torch.tensor([2.0])
    l2norm.export(model, (x,), path, dynamo=dynamo, trainable=trainable, input_names=["x"])
    outputs = l2norm.ort.session(path).run(None, {"x": x.numpy()})
    for actual, expected in zip(outputs, model(x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-5)


def test_a_program_that_was_captured_beforehand(path):
    model, x = nn.utils.parametrizations.weight_norm(nn.PReLU(2)), -torch.ones(1, 2)
    weights = model.parametrizations.weight
    weights.original0.data, weights.original1.data = torch.ones(2), torch.tensor([3.0, 4.0])
    l2norm.export(torch.export.export(model, (x,)), (), path, input_names=["x"])
    np.testing.assert_allclose(l2norm.ort.session(path).run(None, {"x": x.numpy()}), [[[-1, -1]]])
