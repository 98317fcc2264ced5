"""v1/ and v2/ hold training files of those formats, as a user would have stored them. Never
rewrite them.

Each minimises the mean squared error of a model below on X and TARGET, at the rate 0.1. v1/step
and v1/api train `Twin` by SGD. v1/frozen and v2/frozen train `FrozenTwin` by Adam, and v2/frozen
also has a checkpoint that was saved while one batch's gradients were held.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

V1, V2 = Path(__file__).parent / "v1", Path(__file__).parent / "v2"
X = torch.tensor([[3.0, 4.0], [0.1, 0.2], [0.0, 0.0]])
TARGET = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.5, 0.5]])
RATE = 0.1


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, -2.0]))
        self.scale = nn.Parameter(torch.tensor([2.0, 3.0]))

    def forward(self, x):
        return self.scale * F.normalize(F.normalize(x * self.weight, eps=2) + 1)


class FrozenTwin(Twin):
    """One frozen weight is large enough to lie outside the graphs, and one is in the optimizer."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter((torch.arange(400.0).view(200, 2) % 7 - 3) / 16, False)
        self.shift = nn.Parameter(torch.tensor([0.25, -0.5]))

    def forward(self, x):
        return super().forward(x @ self.table.T @ self.table / 4 + self.shift.detach())


def twin_losses(count, model=Twin, rule=torch.optim.SGD):
    twin, losses = model(), []
    optimizer = rule(twin.parameters(), RATE)
    for _ in range(count):
        optimizer.zero_grad()
        (loss := F.mse_loss(twin(X), TARGET)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
