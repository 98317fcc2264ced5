"""The operators that losses are made of, and libraries' losses as they are, on any batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses, reducers
from torch import nn

from l2norm import L2NormError
from l2norm.training import Trainer
from runtime_tests.training.models import Branches, assert_follows, gradients_of
from runtime_tests.training.routes import export_summed

CLASSES, WIDTH = 4, 6


def with_diagonal_zeroed(x):
    (products := x @ x.T).diagonal().zero_()
    return products


def test_ordinary_operators(tmp_path):
    functions = {
        "cdist": lambda x: torch.cdist(x, x),
        "manhattan": lambda x: torch.cdist(x, x, 1),
        "pdist": F.pdist,
        "diag": lambda x: (x @ x.T).diag() / 9,
        "beside_infinities": lambda x: (
            (x @ x.T / 9).where(torch.eye(len(x)) > 0, -np.inf).diagonal()
        ),
        "zeroed": lambda x: with_diagonal_zeroed(x) / 9,
        "spread": lambda x: x.var(0) + x.std(0),
        "clamp": lambda x: x.clamp(1e-9, 1),
    }
    model = Branches((4,), functions)
    assert not export_summed(model, torch.randn(6, 4), tmp_path).notes
    trainer = Trainer(tmp_path)
    for rows in 3, 25:
        x = torch.randn(rows, 4)
        x[-1] = x[0]
        assert_follows(trainer, model, x)
    # Above 25 rows, PyTorch's own cdist has rounding noise where the distance is 0.
    x = torch.randn(40, 4)
    expected = gradients_of(model.double(), model(x.double()))
    for name, gradient in trainer.gradients(x).items():
        np.testing.assert_allclose(gradient, expected[name], atol=2e-6, err_msg=name)


def sentence_transformers(name):
    def build():
        from sentence_transformers.sentence_transformer import losses

        loss = getattr(losses, name)(nn.Identity())
        if name == "MultipleNegativesRankingLoss":
            return lambda y, _: loss.compute_loss_from_embeddings(list(y.chunk(2, 1)), None)
        return lambda y, labels: loss.compute_loss_from_embeddings([y], labels)

    return build


LOSSES = {
    "Triplet": losses.TripletMarginLoss,
    "Contrastive": losses.ContrastiveLoss,
    "NTXent": losses.NTXentLoss,
    "SupCon": losses.SupConLoss,
    "MultiSimilarity": losses.MultiSimilarityLoss,
    "Circle": losses.CircleLoss,
    "ProxyAnchor": lambda: losses.ProxyAnchorLoss(CLASSES, WIDTH),
    "ArcFace": lambda: losses.ArcFaceLoss(CLASSES, WIDTH),
    "CosFace": lambda: losses.CosFaceLoss(CLASSES, WIDTH),
    "NormalizedSoftmax": lambda: losses.NormalizedSoftmaxLoss(CLASSES, WIDTH),
    "BatchHardTriplet": sentence_transformers("BatchHardTripletLoss"),
    "BatchAllTriplet": sentence_transformers("BatchAllTripletLoss"),
    "BatchSemiHardTriplet": sentence_transformers("BatchSemiHardTripletLoss"),
    "MultipleNegativesRanking": sentence_transformers("MultipleNegativesRankingLoss"),
}
EXAMPLE = [0, 1, 2, 0, 1, 2, 0, 1]
OTHERS = [3, 3, 0, 1, 1], [0, 0, 0, 0, 1, 2, 3, 3, 2, 2, 0, 1, 3], [2, 1, 2]
WITHOUT_A_PAIR = [0, 1, 2, 3]


class Scaled(nn.Module):
    """Equal rows stay equal, which PyTorch's matrix product does not promise."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = map(nn.Parameter, torch.randn(2, WIDTH).unbind())

    def forward(self, x):
        return x * self.scale + self.shift


def exported(loss, folder):
    """With all that is trained, by the names that the step gives it."""
    model = Scaled()
    trained = dict(model.named_parameters())
    if isinstance(loss, nn.Module):
        trained |= {f"loss/{name}": weight for name, weight in loss.named_parameters()}
    x, labels = torch.randn(len(EXAMPLE), WIDTH), torch.tensor(EXAMPLE)
    optimizer = torch.optim.SGD(trained.values())
    report = export_summed(model, x, folder, loss=loss, targets=labels, optimizer=optimizer)
    assert not report.notes
    trainer = Trainer(folder)

    def assert_pytorchs(x, labels):
        actual, value = trainer.gradients(x, labels), loss(model(x), labels)
        assert trainer.evaluate(x, labels) == pytest.approx(value.item(), rel=1e-4, abs=1e-6)
        expected = torch.autograd.grad(value, list(trained.values()), materialize_grads=True)
        limit = 1e-4 * max(gradient.abs().max().item() for gradient in expected) + 1e-7
        for name, gradient in zip(trained, expected, strict=True):
            np.testing.assert_allclose(actual[name], gradient, rtol=0, atol=limit, err_msg=name)

    return model, assert_pytorchs


@pytest.mark.parametrize("name", LOSSES)
def test_a_librarys_loss_gives_pytorchs_gradients(name, tmp_path):
    torch.manual_seed(0)
    _, assert_pytorchs = exported(LOSSES[name](), tmp_path)
    for labels in OTHERS:
        x = torch.randn(len(labels), WIDTH)
        x[1], x[4:6] = x[0], x[2]  # Equal rows, of one class and of two.
        assert_pytorchs(x, torch.tensor(labels))
    try:
        assert_pytorchs(torch.randn(4, WIDTH), torch.tensor(WITHOUT_A_PAIR))
    except L2NormError as error:
        assert name in ("Triplet", "Contrastive", "NTXent", "SupCon", "MultiSimilarity", "Circle")
        assert "take a branch at" in str(error)  # noqa: PT017


def test_with_a_plain_mean_a_batch_may_meet_every_margin(tmp_path):
    """The default reducer averages the terms that are not zero, and has an `if` for none."""
    torch.manual_seed(0)
    loss = losses.TripletMarginLoss(reducer=reducers.MeanReducer())
    model, assert_pytorchs = exported(loss, tmp_path)
    labels = torch.tensor([0, 0, 1, 1])
    x = (labels[:, None] - 0.5) * torch.full((WIDTH,), 20.0)
    assert loss(model(x), labels) == 0
    assert_pytorchs(x, labels)
