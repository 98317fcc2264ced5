"""The translations of layers give autograd's values and gradients."""

import copy
from functools import partial

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from l2norm import L2NormError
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
    # A buffer that the step leaves alone has no output.
    actual = {step_format.NEXT + name: value for name, value in Trainer(folder).state.items()}
    actual |= run_bare(folder / step_format.GRADIENT_MODEL, input_0=x)
    for name, value in expected.items():
        limit = 2e-5 * np.abs(value).max()
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=limit, err_msg=name)


def check_branches(functions, shape, folder):
    model = Branches(shape, functions)
    export(model, torch.randn(3, *shape), folder)
    onnx.checker.check_model(folder / step_format.GRADIENT_MODEL, full_check=True)
    for batch in 1, 5:
        assert_autograds(model, torch.randn(batch, *shape), folder)


@pytest.mark.parametrize("positions", [(71,), (11, 10), (5, 4, 6)])
def test_convolutions(positions, tmp_path):
    rank = len(positions)
    plain, transposed = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose"))
    plain, transposed = partial(plain, 16), partial(transposed, 16)
    functions = {
        "pointwise_with_stride_and_padding": plain(5, 1, 2, 1, bias=False),
        "dilated": plain(16, (3, 2, 1)[:rank], padding=(2, 0, 1)[:rank], dilation=(2, 1, 1)[:rank]),
        "strided": plain(6, (3, 2, 3)[:rank], (2, 3, 1)[:rank], 1),
        "grouped": plain(12, 2, 1, 1, 2, 4),
        "depthwise_with_all_options": plain(16, 3, 2, 3, 2, 16),
        "transposed": transposed(6, 3, 2, 1, 1, groups=2),
    }
    check_branches(functions, (16, *positions), tmp_path)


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
        # ONNX Runtime 1.19's own AveragePool would count the overhang as padding.
        "average_3d": lambda x: F.avg_pool3d(x[:, None], 2, 2, 0, True, count_include_pad=False),
        "tied_pool": lambda x: F.max_pool2d(x - x.detach() + x.detach().round(), 3, 1),
        "pool_1d": lambda x: F.max_pool1d(x[:, 0], 2),
        "pool_3d": lambda x: F.max_pool3d(x[:, None], 2),
        "batch_norm": after_convolution(nn.LeakyReLU(0.3), nn.BatchNorm2d(4), nn.ReLU()),
        "bare_batch_norm": nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        "frozen_batch_norm": after_convolution(frozen, nn.Hardtanh(-0.5, 0.2)),
        "gated": Gated(4, 3, 3),
        "hard": lambda x: F.hardswish(3 * x) + F.hardsigmoid(3 * x) + F.relu6(5 * x),
        "slices": lambda x: x[:, -1, 2:-1, -20:4].sum() + x[1:, 1:, -3:, 5:99].sum() / 9,
        "strided_slice": lambda x: x[..., 1::3],
    }
    check_branches(functions, (4, 7, 8), tmp_path)


def test_an_infinite_slope_that_an_activation_masks_stays_out_of_the_weights(tmp_path):
    functions = {
        "pooled": lambda h: F.avg_pool2d(h.relu() ** 2, 2).sqrt(),
        "angle": lambda h: F.hardtanh(h).acos(),
        "dead_row": lambda h: (h.relu() @ torch.ones(4, 2)).sqrt(),
    }
    model, x = Branches((1, 4, 4), functions), 2 * torch.randn(2, 1, 4, 4)
    x[0, 0, :2] = -3
    export(model, x, tmp_path, dynamic_axes={})
    assert all(np.isfinite(g).all() for g in gradients_of(model, model(x)).values())
    assert_autograds(model, x, tmp_path)


def test_adam_finds_no_noise_where_a_gradient_is_zero(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(20, 32, 3), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Tanh())
    x = F.one_hot(torch.randint(20, (4, 30)), 20).mT.float().contiguous()
    export(model, x, tmp_path, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
    (trainer := Trainer(tmp_path)).step(x)
    assert (gradients_of(model, model(x).sum())["0.weight"] == 0).mean() > 0.5
    optimizer.step()
    np.testing.assert_allclose(trainer.state["0.weight"], model[0].weight.detach(), 0, 2e-6)


def test_a_convolution_that_onnx_runtime_cannot_run_is_refused(tmp_path):
    with pytest.raises(L2NormError, match=r"cannot run the call in Conv2d.* in float32"):
        export(nn.Conv2d(1, 2, 3).double(), torch.randn(2, 1, 5, 5).double(), tmp_path)


def test_a_transposed_convolution_may_add_more_than_its_stride(tmp_path):
    model = nn.Sequential(nn.ConvTranspose1d(3, 4, 3, dilation=2, output_padding=1), nn.Tanh())
    export(model, torch.randn(2, 3, 5), tmp_path)
    assert_autograds(model, x := torch.randn(3, 3, 5), tmp_path)
    np.testing.assert_allclose(Trainer(tmp_path).predict(x)[0], model(x).detach(), atol=1e-6)


def test_pythons_numbers_keep_their_digits_in_float64(tmp_path):
    time = 1700000001.5

    class Recent(nn.Linear):
        def forward(self, x):
            floored = x.clamp(min=time).masked_fill(x > time + 1, time - 2) - time
            filled = torch.where(x < time, time, x) - torch.full_like(x, time)
            return super().forward((x - time) * 0.1 + floored / 3 + filled).square()

    model, x = Recent(2, 1).double(), time + torch.linspace(-2, 2, 8).double().view(4, 2)
    export(model, x, tmp_path)
    trainer = Trainer(tmp_path)
    np.testing.assert_allclose(trainer.predict(x)[0], model(x).detach(), 1e-12)
    expected = gradients_of(model, model(x).sum())["weight"]
    np.testing.assert_allclose(trainer.gradients(x)["weight"], expected, 1e-12)


def test_the_cosine_of_a_row_that_is_shorter_than_its_epsilon(tmp_path):
    other = torch.tensor([[1.0, 0.0]])
    model, x = nn.Conv1d(2, 2, 1, groups=2, bias=False), torch.tensor([[[3e-7], [4e-7]]])
    nn.init.ones_(model.weight)
    export(model, x, tmp_path, loss=lambda y: F.cosine_similarity(y[..., 0], other, eps=1e-6).sum())
    gradient = Trainer(tmp_path).gradients(x)["weight"]
    np.testing.assert_allclose(gradient.ravel(), [0.246, -0.096], 1e-5)


def test_a_frozen_backbone_keeps_the_operators_of_a_stock_export(tmp_path):
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(3, 5), nn.GELU(), nn.LayerNorm(5)
    model = nn.Sequential(nn.Sequential(*layers).requires_grad_(False).eval(), nn.Linear(5, 2))
    operators = export(model, torch.randn(3, 2, 5), tmp_path)
    whole = "Conv", "BatchNormalization", "Gelu", "LayerNormalization"
    assert [operators[name] for name in whole] == [1] * len(whole)
