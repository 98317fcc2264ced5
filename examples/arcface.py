"""An ArcFace head in ordinary PyTorch, for personalise.py and the training benchmark."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MARGIN, SCALE = 0.3, 16.0


class CosineHead(nn.Module):
    """The cosine of an embedding with each class's centre."""

    def __init__(self, size: int, classes: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(classes, size) / math.sqrt(size))

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.linear(F.normalize(embeddings), F.normalize(self.centres))


def arcface_loss(cosines: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, with the angle to the right class widened by the margin."""
    right = labels.unsqueeze(1)
    cosine = cosines.gather(1, right)
    sine = (1 - cosine * cosine).clamp_min(1e-7).sqrt()
    widened = cosine * math.cos(MARGIN) - sine * math.sin(MARGIN)
    return F.cross_entropy(SCALE * cosines.scatter(1, right, widened), labels)
