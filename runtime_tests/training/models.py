"""Small networks that normalise in several spellings, and data that they can learn."""

from collections import Counter

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import nn

from l2norm.torch import L2Normalization

CLASSES = 4


class SharedInput(nn.Module):
    """Two sites on one X, with other axes and epsilons that are large enough to matter."""

    example = (3, 4)
    sites, scaled_sites = 2, 0

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 5), nn.Linear(15, CLASSES)

    def forward(self, x):
        x = self.body(x)
        rows = F.normalize(x, dim=-1, eps=1.25)
        columns = x * torch.rsqrt((x * x).sum(1, keepdim=True) + 0.5)
        return self.head((rows + columns).flatten(1))


class Perceptron(nn.Module):
    """A cosine classifier: a normalised weight, a learned scale and two equal constant ones."""

    example = (12,)
    sites, scaled_sites = 3, 3

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(12, 16),
            L2Normalization(scale=nn.Parameter(torch.rand(16) + 2)),
            nn.ReLU(),
            nn.Linear(16, 8),
        )
        self.centres = nn.Parameter(torch.randn(CLASSES, 8))

    def forward(self, x):
        x = self.body(x)
        return F.linear(2 * (x / x.norm(dim=1, keepdim=True)), 2 * F.normalize(self.centres))


class Convolutional(nn.Module):
    """SSD's L2Norm over the channels of a feature map."""

    example = (2, 9, 9)
    sites, scaled_sites = 1, 1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, 6, 3, padding=1, bias=False),
            nn.BatchNorm2d(6),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 8, 3, stride=2, padding=1, groups=2),
        )
        self.gain = nn.Parameter(torch.full((8,), 3.0))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES))

    def forward(self, x):
        x = self.body(x)
        x = x / (x.pow(2).sum(1, keepdim=True).sqrt() + 1e-10)
        return self.head(self.gain.view(1, -1, 1, 1) * x)


class Encoder(nn.Module):
    """Tokens to a sentence embedding."""

    example = (5,)
    vocabulary = 11
    sites, scaled_sites = 1, 1

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(self.vocabulary, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, tokens):
        return self.head(4 * F.normalize(self.layer(self.embedding(tokens)).mean(1)))


NETWORKS = [SharedInput, Perceptron, Convolutional, Encoder]


def build(network, **arguments):
    torch.manual_seed(0)
    return network(**arguments)


def batches(network, count, first=0):
    """Noisy copies of one pattern per class, in batches whose size varies."""
    generator = torch.Generator().manual_seed(1)
    patterns = torch.randn(CLASSES, *network.example, generator=generator)
    for step in range(first, first + count):
        generator.manual_seed(step + 2)
        labels = torch.randint(CLASSES, (6 + step % 3,), generator=generator)
        x = patterns[labels] + 0.7 * torch.randn(len(labels), *network.example, generator=generator)
        if network is Encoder:
            x = (2 * labels.unsqueeze(1) + 2 * x.abs()).clamp(max=Encoder.vocabulary - 1).long()
        yield x, labels


def gradients_of(model, loss):
    """By name, for the parameters that the loss depends on."""
    model.zero_grad()
    loss.backward()
    return {n: p.grad.numpy() for n, p in model.named_parameters() if p.grad is not None}


def train_twin(model, optimizer, data):
    losses = []
    for x, labels in data:
        gradients_of(model, loss := F.cross_entropy(model(x), labels))
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_pytorchs_gradients(trainer, batch, model, loss):
    expected, actual = gradients_of(model, loss), trainer.gradients(*batch)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(actual[name], gradient, rtol=0, atol=1e-6, err_msg=name)


def assert_follows(trainer, model, *batch):
    """For a step that minimises the sum of the model's output."""
    assert_pytorchs_gradients(trainer, batch, model, model(*batch).sum())
    np.testing.assert_allclose(trainer.predict(*batch)[0], model(*batch).detach(), atol=1e-5)


class Branches(nn.Module):
    """Many small functions in one export, each with a weight that shows whose gradient is wrong."""

    def __init__(self, shape, functions):
        super().__init__()
        torch.manual_seed(0)
        self.functions = functions
        self.layers = nn.ModuleList(f for f in functions.values() if isinstance(f, nn.Module))
        self.weights = nn.ParameterDict({name: torch.rand(shape) + 0.5 for name in functions})

    def forward(self, x):
        return sum(
            (f(x * self.weights[name]) + 1).sin().mean() for name, f in self.functions.items()
        )


def operators_in(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)
