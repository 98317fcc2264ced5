"""v1/ holds artifacts of operator version 1, as a user would have stored them. Never rewrite them.

Each route's folder minimises mean((scale * F.normalize(F.normalize(x * weight, eps=2) + 1) - t)²)
by SGD at the rate 0.1, from the values below.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

V1 = Path(__file__).parent / "v1"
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


def twin_losses(count):
    twin, losses = Twin(), []
    optimizer = torch.optim.SGD(twin.parameters(), RATE)
    for _ in range(count):
        optimizer.zero_grad()
        (loss := F.mse_loss(twin(X), TARGET)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
