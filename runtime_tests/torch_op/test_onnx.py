"""PyTorch's own exporters write the op as one node."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import l2norm
from l2norm import spec
from l2norm.graph import read_attributes
from l2norm.torch import L2Normalization
from l2norm.torch.onnx_translations import TRANSLATIONS


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["dynamo", "torchscript", "program"])
def test_export(route, tmp_path):
    scale = nn.Parameter(torch.arange(1.0, 4.0, dtype=torch.float64))
    model = nn.Sequential(
        L2Normalization((0, 2), 0.5, sum_epsilon=0.25),
        L2Normalization(1, 0.0, norm_epsilon=0.125, scale=scale),
    ).eval()
    x, path = torch.randn(2, 3, 4, dtype=torch.float64), tmp_path / "model.onnx"
    if route == "program":
        program = torch.export.export(model, (x,))
        torch.onnx.export(program, f=path, custom_translation_table=TRANSLATIONS)
    else:
        torch.onnx.export(model, (x,), path, dynamo=route == "dynamo")

    onnx.checker.check_model(path, full_check=True)
    nodes = [node for node in ir.load(path).graph if node.domain == spec.DOMAIN]
    assert [(node.op_type, read_attributes(node)) for node in nodes] == [
        (spec.FORWARD, spec.Attributes((1, 2), 0.25, 0.5, 0.0)),
        (spec.SCALED_FORWARD, spec.Attributes((1,), 0.0, 0.0, 0.125)),
    ]
    assert {node.attributes.get_int("stash_type") for node in nodes} == {ir.DataType.DOUBLE}
    session = l2norm.ort.session(path)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(y, model(x).detach(), rtol=1e-14)
