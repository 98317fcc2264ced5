"""Exporting a model that is quantised already moves none of its layers into 8 bits."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

import l2norm


class Quantised(nn.Module):
    """On x86 without VNNI, an 8-bit kernel would saturate on these weights."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(
            torch.tensor([[127, 127], [127, -127], [127, 127], [127, -20]]) / 100
        )

    def forward(self, x):
        def int8(tensor, step):
            return torch.fake_quantize_per_tensor_affine(tensor, step, 0, -128, 127)

        return nn.functional.normalize(int8(int8(x, 0.01) @ int8(self.weight, 0.01), 0.06))


def test_the_product_runs_as_in_the_stock_export(dynamo, path):
    model, x = Quantised().eval(), torch.ones(1, 4)

    def run_after(export):
        export(model, (x,), path, dynamo=dynamo, input_names=["x"])
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(optimised := path.with_name("optimised.onnx"))
        (y,) = l2norm.ort.session(path, options).run(None, {"x": x.numpy()})
        return y, [
            node.op_type for node in onnx.load(optimised).graph.node if "MatMul" in node.op_type
        ]

    (ours, our_products), (stock, stock_products) = map(
        run_after, (l2norm.export, torch.onnx.export)
    )
    assert our_products == stock_products == ["MatMul"]
    np.testing.assert_allclose(ours, stock, rtol=1e-6)
