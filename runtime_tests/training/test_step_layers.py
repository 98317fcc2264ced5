"""The translations of layers give autograd's values and gradients."""

import copy
from functools import partial

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from l2norm.training import Trainer, export_step, step_format
from runtime_tests.training.models import Branches, gradients_of, operators_in
from runtime_tests.training.routes import run_bare

pytestmark = pytest.mark.every_onnxruntime


def export(model, x, folder, **options):
    defaults = {"loss": torch.sum, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}
    export_step(model, x, folder, **{**defaults, **options})
    return operators_in(folder / step_format.GRADIENT_MODEL)


def assert_autograds(model, x, folder):
    """With no library of ours, as ONNX Runtime alone would run the file."""
    twin = copy.deepcopy(model)
    gradients = gradients_of(twin, loss := twin(x).sum())
    expected = {step_format.GRADIENT + name: value for name, value in gradients.items()}
    expected |= {step_format.NEXT + name: value.numpy() for name, value in twin.named_buffers()}
    expected[step_format.LOSS] = loss.detach().numpy()
    # The exporter rounds Python's numbers, such as an epsilon, to float32.
    share = 2e-5 if x.dtype == torch.float32 else 2e-7
    # A buffer that the step leaves alone has no output.
    actual = {step_format.NEXT + name: value for name, value in Trainer(folder).state.items()}
    actual |= run_bare(folder / step_format.GRADIENT_MODEL, input_0=x)
    for name, value in expected.items():
        limit = share * np.abs(value).max()
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=limit, err_msg=name)


class Squared(Branches):
    """ONNX Runtime 1.19.2 has no float64 Cos for the gradient of a sine."""

    def forward(self, x):
        ys = (f(x * self.weights[name]) + 1 for name, f in self.functions.items())
        return sum((y * y).mean() for y in ys)


def check_branches(functions, shape, folder, dtype=torch.float32):
    model = (Branches if dtype == torch.float32 else Squared)(shape, functions).to(dtype)
    operators = export(model, torch.randn(3, *shape, dtype=dtype), folder)
    onnx.checker.check_model(folder / step_format.GRADIENT_MODEL, full_check=True)
    for batch in 1, 5:
        assert_autograds(model, torch.randn(batch, *shape, dtype=dtype), folder)
    return operators


@pytest.mark.parametrize(
    ("positions", "dtype"),
    [((71,), None), ((11, 10), None), ((5, 4, 6), None)],
)
def test_convolutions(positions, dtype, tmp_path):
    rank = len(positions)
    plain, transposed = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose"))
    plain, transposed = partial(plain, 16), partial(transposed, 16)
    functions = {
        "pointwise": plain(5, 1),
        "pointwise_with_stride_and_padding": plain(5, 1, 2, 1, bias=False),
        "winograd": plain(17, 3, padding=1),
        "dilated": plain(16, (3, 2, 1)[:rank], padding=(2, 0, 1)[:rank], dilation=(2, 1, 1)[:rank]),
        "winograd_on_one_axis": plain(16, (3, 1, 1)[:rank], padding=3),
        "strided": plain(6, (3, 2, 3)[:rank], (2, 3, 1)[:rank], 1),
        "grouped": plain(12, 2, 1, 1, 2, 4),
        "depthwise": plain(16, 3, padding=1, groups=16),
        "depthwise_with_stride": plain(16, (3, 4, 1)[:rank], (2, 3, 2)[:rank], 1, groups=16),
        "depthwise_with_all_options": plain(16, 3, 2, 3, 2, 16),
        "depthwise_to_one_position": plain(16, positions, groups=16),
        "two_filters_per_channel": plain(32, 3, groups=16),
        "transposed": transposed(6, 3, 2, 1, 1, groups=2),
        "transposed_winograd": transposed(16, 3),
    }
    check_branches(functions, (16, *positions), tmp_path, dtype or torch.float32)


def test_pools_slices_and_activations_between_convolutions(tmp_path):
    def after_convolution(*layers):
        return nn.Sequential(nn.Conv2d(4, 4, 1), *layers)

    class Gated(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y * y.mean((2, 3), keepdim=True).sigmoid() + y.sum((0, 2, 3))[:, None, None] / 99

    frozen = nn.BatchNorm2d(4).eval()
    frozen.running_mean.normal_()
    functions = {
        "overlapping_pool": after_convolution(nn.MaxPool2d(3, 2, 1)),
        "ragged_pool": nn.MaxPool2d((2, 3), dilation=(2, 1), ceil_mode=True),
        "large_pool": nn.MaxPool2d(6),
        "tied_pool": lambda x: F.max_pool2d(x - x.detach() + x.detach().round(), 3, 1),
        "pool_1d": lambda x: F.max_pool1d(x[:, 0], 2),
        "pool_3d": lambda x: F.max_pool3d(x[:, None], 2),
        "batch_norm": after_convolution(nn.LeakyReLU(0.3), nn.BatchNorm2d(4), nn.ReLU()),
        "bare_batch_norm": nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        "frozen_batch_norm": after_convolution(frozen, nn.Hardtanh(-0.5, 0.2)),
        "gated": Gated(4, 3, 3),
        "hard": lambda x: F.hardswish(3 * x) + F.hardsigmoid(3 * x) + F.relu6(5 * x),
        "infinite_slope_where_masked": lambda x: (x.relu() * (x.detach() > 0.5) + x.relu()).sqrt(),
        "slices": lambda x: x[:, -1, 2:-1, -20:4].sum() + x[1:, 1:, -3:, 5:99].sum() / 9,
        "strided_slice": lambda x: x[..., 1::3],
    }
    check_branches(functions, (4, 7, 8), tmp_path)


def test_a_convolution_of_zeros_beside_other_values_is_exactly_zero(tmp_path):
    """Else the ReLU would pass a gradient to the bias there."""
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())
    nn.init.zeros_(model[0].bias)
    x = F.pad(torch.randn(2, 16, 3, 3), (5, 4, 6, 3))
    export(model, x, tmp_path)
    assert_autograds(model, x, tmp_path)


def test_a_large_filter_keeps_onnxs_convolution(tmp_path):
    assert check_branches({"large": nn.Conv2d(2, 1, 7, padding=3)}, (2, 9, 9), tmp_path)["Conv"]


def test_a_map_whose_size_varies_keeps_onnxs_convolution(tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 4, 3, 2), nn.MaxPool1d(2), nn.Conv1d(4, 3, 2), nn.Tanh())
    axes = {"input_0": {0: "batch", 2: "length"}}
    assert export(model, torch.randn(3, 2, 21), tmp_path, dynamic_axes=axes)["Conv"]
    assert_autograds(model, torch.randn(2, 2, 30), tmp_path)
