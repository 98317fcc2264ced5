"""Ordinary activations and losses in a step, in value and gradient, out to logits of ±100."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from l2norm.training import Trainer
from runtime_tests.training.random_models import ACTIVATIONS, LOSSES
from runtime_tests.training.routes import export_summed

SIZES = torch.tensor([1e-4, 0.3, 2.0, 4.0, 9.5, 15.0, 18.0, 30.0, 60.0, 100.0])
LOGITS = torch.stack([SIZES, -SIZES, SIZES.flip(0), -SIZES.roll(3)], 1)

# PyTorch keeps every digit of these however small they get, so each element is held to that.
WITH_TAILS = {
    "sigmoid": lambda x: (-x.abs()).sigmoid(),
    "silu": F.silu,
    "glu": lambda x: F.glu(torch.cat([x, -x.abs()], 1)),
    "log sigmoid": F.logsigmoid,
    "softplus": F.softplus,
    "mish": F.mish,
    "log1p": lambda x: (-x.abs()).exp().log1p(),
    "expm1": lambda x: (x / 1000).expm1(),
    "logaddexp": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "bce": lambda x: F.binary_cross_entropy((-x.abs()).sigmoid(), (x > 0) * 1.0, reduction="none"),
    "subnormal bce": lambda x: F.binary_cross_entropy((x / 256 - 88).sigmoid(), torch.ones_like(x)),
}


class Each(nn.Module):
    """Each function has the logits as a parameter of its own."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.layers = nn.ModuleList(f for f in functions.values() if isinstance(f, nn.Module))
        self.logits = nn.ParameterDict({name: LOGITS.clone() for name in functions})

    def forward(self, one):
        return [f(self.logits[name] * one) for name, f in self.functions.items()]


def total(outputs):
    return sum((y * torch.linspace(1, 2, y.numel()).view(y.shape)).sum() for y in outputs)


def activations():
    return {f"{type(layer := build()).__name__}{n}": layer for n, build in enumerate(ACTIVATIONS)}


def losses():
    torch.manual_seed(0)
    return {
        name: lambda y, loss=loss, targets=draw(len(LOGITS)): loss(y, targets)  # noqa: B008
        for name, (loss, draw) in LOSSES.items()
    }


@pytest.mark.parametrize(
    ("functions", "atol"), [(WITH_TAILS.copy, 1e-35), (activations, 3e-6), (losses, 1e-6)]
)
def test_values_and_gradients_are_pytorchs(functions, atol, tmp_path):
    model, one = Each(functions()), torch.tensor(1.0)
    export_summed(model, one, tmp_path, loss=total)
    trainer = Trainer(tmp_path)
    total(expected := model(one)).backward()
    gradients = trainer.gradients(one)
    for name, value, right in zip(model.functions, trainer.predict(one), expected, strict=True):
        floor = 3e-6 if name == "silu" else atol  # A prediction has the stock export's SiLU.
        np.testing.assert_allclose(value, right.detach(), 1e-5, floor, err_msg=name)
        gradient = gradients[f"logits.{name}"]
        np.testing.assert_allclose(gradient, model.logits[name].grad, 1e-5, atol, err_msg=name)


@pytest.mark.parametrize(
    "loss",
    [F.binary_cross_entropy_with_logits, lambda y, target: nn.BCELoss()(y.sigmoid(), target)],
)
def test_a_confidently_wrong_logit_still_learns(loss, tmp_path):
    model, x, target = nn.Linear(1, 1, bias=False), torch.ones(1, 1), torch.ones(1, 1)
    nn.init.constant_(model.weight, -18)
    export_summed(model, x, tmp_path, loss=loss, targets=target)
    trainer = Trainer(tmp_path)
    assert trainer.gradients(x, target)["weight"].item() == pytest.approx(-1)
    assert trainer.step(x, target) == pytest.approx(18)
