"""The training API gives PyTorch's result on unusual batches, or raises an error."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm
from runtime_tests.training import models
from runtime_tests.training.routes import ApiTrainer

pytestmark = pytest.mark.training_api

LOGITS = torch.tensor([-100, -88.5, -60, -18, -5, -1, 0, 0.5, 2, 15, 18, 60, 100])


def api_trainer(model, example, folder, loss=None, **options):
    """`loss` is a block, or the name of a built-in one. Without it, the output is the loss."""
    from onnxruntime.training.artifacts import LossType, OptimType

    l2norm.export(model, example, folder / "model.onnx", trainable=True, **options)
    l2norm.training.generate_artifacts(
        folder / "model.onnx",
        [name for name, value in model.named_parameters() if value.requires_grad],
        loss=LossType[loss] if isinstance(loss, str) else loss,
        optimizer=OptimType.SGD,
        artifact_directory=folder,
    )
    return ApiTrainer(folder)


def assert_pytorchs(trainer, batch, model, loss):
    assert trainer.evaluate(*batch) == pytest.approx(loss.item(), rel=1e-5)
    models.assert_pytorchs_gradients(trainer, batch, model, loss)


class Shift(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return x + self.shift


@pytest.mark.parametrize(
    ("name", "function", "targets"),
    [
        ("BCEWithLogitsLoss", F.binary_cross_entropy_with_logits, [[0.0], [1.0], [0.3]]),
        ("CrossEntropyLoss", F.cross_entropy, [0, 5, 10]),
        ("L1Loss", F.l1_loss, [[0.0], [1.0], [-100.0]]),
        ("MSELoss", F.mse_loss, [[0.0], [1.0], [-100.0]]),
    ],
)
def test_built_in_losses_far_from_zero(name, function, targets, tmp_path):
    model, x, targets = Shift(3, len(LOGITS)), LOGITS.repeat(3, 1), torch.tensor(targets)
    targets = targets.expand_as(x).contiguous() if targets.dim() == 2 else targets
    trainer, loss = api_trainer(model, (x,), tmp_path, name), function(model(x), targets)
    assert trainer.evaluate(x, targets) == pytest.approx(loss.item(), rel=1e-6)
    expected = models.gradients_of(model, loss)["shift"]
    np.testing.assert_allclose(trainer.gradients(x, targets)["shift"], expected, 1e-6, 1e-7)


def _with_target(function, target):
    return lambda x: function(x, torch.full_like(x, target), reduction="none")


FUNCTIONS = {
    **{
        f.__name__: f
        for f in (F.celu, F.elu, F.gelu, F.hardsigmoid, F.hardswish, F.leaky_relu, F.logsigmoid)
    },
    **{f.__name__: f for f in (F.mish, F.relu, F.selu, F.silu, F.softplus, F.softsign)},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "prelu": lambda x: F.prelu(x, x[3:4] / 10),
    "relu6": lambda x: F.relu6(x - 0.25),
    "softmax": lambda x: F.softmax(x / 50, 0) * x,
    "log_softmax": lambda x: F.log_softmax(x, 0),
    "logaddexp": lambda x: torch.logaddexp(x, -x),
    "logsumexp": lambda x: x.logsumexp(0).expand_as(x),
    "bce_with_logits": _with_target(F.binary_cross_entropy_with_logits, 0.3),
    "bce_of_ones": lambda x: _with_target(F.binary_cross_entropy, 1.0)(x.sigmoid()),
    "bce_of_zeros": lambda x: _with_target(F.binary_cross_entropy, 0.0)(x.sigmoid()),
}


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.shifts = nn.ModuleDict({name: Shift(len(LOGITS)) for name in FUNCTIONS})

    def forward(self, x):
        values = torch.stack([f(self.shifts[name](x)) for name, f in FUNCTIONS.items()])
        return values.sum(), values


def test_activations_far_from_zero(tmp_path):
    model = Functions()
    trainer, (total, values) = api_trainer(model, (LOGITS,), tmp_path), model(LOGITS)
    expected, actual = models.gradients_of(model, total), trainer.gradients(LOGITS)
    in_training = trainer.module.train()(LOGITS.numpy())[1]
    for row, name in enumerate(FUNCTIONS):
        for result in in_training, trainer.evaluate(LOGITS)[1]:
            np.testing.assert_allclose(result[row], values[row].detach(), 1e-5, 1e-5, err_msg=name)
        key = f"shifts.{name}.shift"
        np.testing.assert_allclose(actual[key], expected[key], 1e-5, 2e-5, err_msg=name)


class Tagger(nn.Module):
    """The output layer is tied to the table, and so does train the padding row."""

    def __init__(self, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(6, 4, padding_idx=0), nn.Embedding(6, 4, -1)
        self.norm, self.output = nn.LayerNorm(4, elementwise_affine=False), nn.Linear(4, 6)
        self.unbiased_norm = nn.LayerNorm(4, bias=False)
        if is_tied:
            self.output.weight = self.words.weight

    def forward(self, ids):
        return self.output(
            self.unbiased_norm(self.norm(self.words(ids)) + self.places(ids)).mean(1)
        )


IDS, LABELS = torch.tensor([[1, 0, 5], [2, 2, 0], [5, 3, 4]]), torch.tensor([5, -100, 0])


@pytest.mark.filterwarnings("ignore:.*padding_idx")
@pytest.mark.parametrize(("is_tied", "dynamo"), [(False, True), (True, True), (False, False)])
def test_padding_ignored_labels_and_bare_layer_norms(is_tied, dynamo, tmp_path):
    model = Tagger(is_tied)
    trainer = api_trainer(model, (IDS,), tmp_path, "CrossEntropyLoss", dynamo=dynamo)
    assert_pytorchs(trainer, (IDS, LABELS), model, F.cross_entropy(model(IDS), LABELS))
    assert trainer.gradients(IDS, LABELS)["words.weight"][0].any() == is_tied
    assert not any(g.any() for g in trainer.gradients(IDS, torch.full([3], -100)).values())


def test_a_bad_label_or_token_is_an_error_and_training_goes_on(tmp_path):
    model = Tagger()
    trainer = api_trainer(model, (IDS,), tmp_path, "CrossEntropyLoss")
    for run in trainer.step, trainer.evaluate:
        for bad in -1, -6, 6, 10**7, -(2**63), 2**63 - 1:
            with pytest.raises(RuntimeError, match="a label is negative or too large"):
                run(IDS, torch.tensor([0, bad, 1]))
            with pytest.raises(RuntimeError, match=r"index into \S+ is negative or too large"):
                run(IDS.where(IDS != 3, bad), LABELS)
    assert_pytorchs(trainer, (IDS, LABELS), model, F.cross_entropy(model(IDS), LABELS))


def test_a_bad_label_leaves_the_running_statistics(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 6)), torch.randn(3, 4)
    shapes = ({0: "batch"},)
    trainer = api_trainer(model, (x,), tmp_path, "CrossEntropyLoss", dynamic_shapes=shapes)
    with pytest.raises(RuntimeError, match="a label is negative"):
        trainer.step(x, torch.tensor([0, 6, 1]))
    assert not trainer.state.parameters["1.running_mean"].data.any()
    models.assert_pytorchs_gradients(trainer, (x, LABELS), model, F.cross_entropy(model(x), LABELS))
    moved = trainer.state.parameters["1.running_mean"].data
    np.testing.assert_allclose(moved, model[1].running_mean, rtol=1e-5)


def test_another_ignored_label(tmp_path):
    from onnxruntime.training.onnxblock.loss import CrossEntropyLoss

    model, x, labels = Shift(3, 6), torch.randn(3, 6), LABELS.clamp(min=1)
    trainer = api_trainer(model, (x,), tmp_path, CrossEntropyLoss(ignore_index=5))
    assert_pytorchs(
        trainer, (x, labels), model, F.cross_entropy(x + model.shift, labels, None, None, 5)
    )
    with pytest.raises(RuntimeError, match="a label is negative"):
        trainer.step(x, LABELS)


class Indexed(Shift):
    """Each of these reads its own row of the indices."""

    def forward(self, x, indices):
        x = super().forward(x)
        loss, picked, selected, scattered, subscript = indices
        return (
            F.nll_loss(x.log_softmax(1), loss)
            + x.gather(1, picked[:, None]).sum()
            + x.index_select(1, selected).mean()
            + (x * torch.zeros_like(x).scatter(1, scattered[:, None], 1.0)).sum()
            + x.T[subscript].mean()
            + x[:, -1].sum()
        )


def test_indices_inside_the_model(tmp_path):
    model, x, indices = Indexed(3, 6), torch.randn(3, 6), torch.tensor([[5, 1, 0]] * 5)
    trainer = api_trainer(model, (x, indices), tmp_path)
    for row, bad in [*((row, bad) for row in range(4) for bad in (-1, 10**7)), (4, 10**7)]:
        (changed := indices.clone())[row, 1] = bad
        with pytest.raises(RuntimeError, match=r"too large|invalid index"):
            trainer.step(x, changed)
    indices[0, 1], indices[4, 1] = -100, -2  # PyTorch counts a subscript from the end.
    assert_pytorchs(trainer, (x, indices), model, model(x, indices))
