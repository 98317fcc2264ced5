"""Small models, losses and data drawn from ordinary parts. One seed gives one task."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, CLASSES, WORDS, LENGTH, SIDE = 6, 4, 9, 5, 6


class Function(nn.Module):
    def __init__(self, name, function):
        super().__init__()
        self.name, self.function = name, function

    def extra_repr(self):
        return self.name

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y


class AlongTokens(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Recurrent(nn.Sequential):
    def forward(self, x):
        return self[0](x)[0]


ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU),
    *(nn.Mish, nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign, nn.Tanhshrink),
    *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Softshrink, nn.Hardshrink),
    partial(nn.GELU, "tanh"),
    partial(nn.Softplus, 2, 5),
    partial(nn.Threshold, 0.1, -1.0),
    partial(nn.Softmax, -1),
    partial(nn.Softmin, -1),
    partial(nn.LogSoftmax, -1),
]
NORMALISATIONS = [
    lambda: Function("normalize", lambda x: 3 * F.normalize(x, dim=1)),
    lambda: Function("x / norm", lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-3)),
]
ON_VECTORS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    lambda: nn.RMSNorm(WIDTH, eps=1e-5),
    lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(inplace=True)),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: Residual(nn.Linear(WIDTH, WIDTH)),
]
ON_SEQUENCES = [
    lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True),
    lambda: AlongTokens(nn.Conv1d(WIDTH, WIDTH, 3, padding=2, dilation=2)),
    lambda: AlongTokens(nn.BatchNorm1d(WIDTH)),
    lambda: Recurrent(nn.GRU(WIDTH, WIDTH, batch_first=True)),
    lambda: Recurrent(nn.LSTM(WIDTH, WIDTH, batch_first=True)),
]
ON_IMAGES = [
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, stride=2, padding=1, groups=2),
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding="same", bias=False),
    lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 2, stride=2),
    lambda: Residual(nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU(inplace=True), nn.BatchNorm2d(WIDTH)),
    lambda: nn.BatchNorm2d(WIDTH),
    lambda: nn.BatchNorm2d(WIDTH).eval(),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: nn.InstanceNorm2d(WIDTH, affine=True),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.ZeroPad2d(1),
    lambda: nn.Upsample(scale_factor=2),
]


def labels(rows):
    return torch.randint(CLASSES, (rows,))


def some_ignored(rows):
    return labels(rows).index_fill(0, torch.tensor(0), -100)


def numbers(rows):
    return torch.randn(rows, CLASSES)


def bits(rows):
    return (numbers(rows) > 0).float()


def signs(rows):
    return 2 * bits(rows) - 1


def shares(rows):
    return numbers(rows).softmax(1)


_WEIGHTS = [0.5, 1.0, 2.0, 3.0]
# Name -> the loss, and what draws its targets.
LOSSES = {
    "cross entropy": (F.cross_entropy, some_ignored),
    "smoothed": (partial(F.cross_entropy, label_smoothing=0.1), labels),
    "weighted": (lambda y, t: F.cross_entropy(y, t, y.new_tensor(_WEIGHTS)), some_ignored),
    "soft labels": (F.cross_entropy, shares),
    "nll": (lambda y, t: F.nll_loss(y.log_softmax(1), t, reduction="sum"), labels),
    "bce": (lambda y, t: F.binary_cross_entropy(y.sigmoid(), t), bits),
    "bce with logits": (F.binary_cross_entropy_with_logits, bits),
    "pos_weight": (
        lambda y, t: F.binary_cross_entropy_with_logits(y, t, pos_weight=y.new_tensor(_WEIGHTS)),
        shares,
    ),
    "multilabel soft margin": (F.multilabel_soft_margin_loss, bits),
    "soft margin": (lambda y, t: F.soft_margin_loss(y / 2, t), signs),
    "kl": (lambda y, t: F.kl_div(y.log_softmax(1), t, reduction="batchmean"), shares),
    "mse": (F.mse_loss, numbers),
    "l1": (F.l1_loss, numbers),
    "smooth l1": (F.smooth_l1_loss, numbers),
    "huber": (F.huber_loss, numbers),
    "poisson": (lambda y, t: F.poisson_nll_loss(y / 4, t), bits),
    "hinge": (F.hinge_embedding_loss, signs),
    "ranking": (lambda y, t: F.margin_ranking_loss(y[:, 0], y[:, 1], t[:, 0], 1.0), signs),
    "cosine": (lambda y, t: F.cosine_embedding_loss(y, t, t[:, 0]), signs),
    "triplet": (lambda y, t: F.triplet_margin_loss(y, t, -t), numbers),
}


@dataclass
class Task:
    model: nn.Module
    loss_name: str
    loss: Callable
    batches: list
    axes: dict  # of the input, that vary


def _vectors(is_varied):
    pool = [*ON_VECTORS, lambda: nn.BatchNorm1d(WIDTH)]
    return lambda rows, _: torch.randn(rows, 3), {}, nn.Linear(3, WIDTH), pool, nn.Identity()


def _tokens(is_varied):
    def ids(rows, growth):
        return torch.randint(WORDS, (rows, LENGTH + growth))

    first, kept = nn.Embedding(WORDS, WIDTH, padding_idx=0), LENGTH + 1 if is_varied else None
    mean = Function("mean", lambda x: x[:, :kept].mean(1))
    return ids, {1: "length"}, first, ON_VECTORS + ON_SEQUENCES, mean


def _images(is_varied):
    def images(rows, growth):
        return torch.randn(rows, 2, SIDE + growth, SIDE + abs(growth) // 2)

    pools = [nn.AdaptiveAvgPool2d(side) for side in ((2, 1) if is_varied else (1,))]
    mean = nn.Sequential(*pools, nn.Flatten())
    return images, {2: "height", 3: "width"}, nn.Conv2d(2, WIDTH, 2), ON_IMAGES, mean


def _times(factor):
    return Function(f"times {factor:g}", lambda x: x * factor)


def draw(seed, is_varied=False):
    """With an odd seed, the first activation's inputs and the logits reach about 100.

    With `is_varied`, lengths and image sizes vary too, and every third seed has sparse inputs.
    """
    choices, is_large = random.Random(seed), seed % 2
    torch.manual_seed(seed)
    inputs, axes, first, pool, to_vector = choices.choice([_vectors, _tokens, _images])(is_varied)
    layers = [first, _times(40.0 if is_large else 1.0), choices.choice(ACTIVATIONS)()]
    layers += [choices.choice(kind)() for kind in (pool, ACTIVATIONS, pool + NORMALISATIONS)]
    model = nn.Sequential(*layers, to_vector, nn.Linear(WIDTH, CLASSES))
    loss, targets = LOSSES[name := choices.choice(list(LOSSES))]
    if not is_varied or any(isinstance(layer, Recurrent) for layer in model):
        axes = {}  # PyTorch unrolls a recurrent layer.
    sizes = (6, 0), (7, 5), (8, -1), (4, 2)
    batches = [(inputs(rows, growth if axes else 0), targets(rows)) for rows, growth in sizes]
    if is_varied and seed % 3 == 0:
        batches = [(x * (torch.rand(x.shape) < 0.3), target) for x, target in batches]
    if is_large:
        model.append(_times(round(100 / model(batches[0][0]).abs().max().item(), 3)))
    return Task(model, name, loss, batches, {0: "batch", **axes})
