"""The op's classic use: features of very different scales, normalised before they are joined.

Each of three feature vectors knows one bit of the class. Unnormalised, the largest drowns the
others at any learning rate. Trains in ONNX Runtime, and writes feature_scales.png.
Needs l2norm's cpu, torch and chart extras.
"""

import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import l2norm

SCALES = (1000.0, 1.0, 0.001)
LENGTH, BATCH, STEPS = 16, 64, 300
LEARNING_RATES = 10.0 ** np.arange(-8, 1)


class Classifier(nn.Module):
    def __init__(self, prepare: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.prepare = prepare
        self.head = nn.Linear(len(SCALES) * LENGTH, 2 ** len(SCALES), bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, *features: Tensor) -> Tensor:
        return self.head(torch.cat([self.prepare(feature) for feature in features], dim=1))


def batches() -> Iterator[list[np.ndarray]]:
    """The three features, then the labels."""
    random = np.random.default_rng(0)
    patterns = random.normal(size=(len(SCALES), 2, LENGTH))
    for _ in range(STEPS):
        labels = random.integers(2 ** len(SCALES), size=BATCH)
        features = [
            scale * (patterns[bit, labels >> bit & 1] + random.normal(size=(BATCH, LENGTH)))
            for bit, scale in enumerate(SCALES)
        ]
        yield [*(feature.astype(np.float32) for feature in features), labels]


def best_run(model: nn.Module) -> list[float]:
    """The losses at the learning rate that ends lowest."""
    *features, labels = map(torch.from_numpy, next(batches()))
    optimizer, runs = torch.optim.SGD(model.parameters(), momentum=0.9), []
    with tempfile.TemporaryDirectory() as folder:
        l2norm.training.export_step(
            model, features, folder, loss=F.cross_entropy, optimizer=optimizer, targets=labels
        )
        for rate in LEARNING_RATES:
            trainer = l2norm.training.Trainer(folder)
            trainer.learning_rates = rate
            runs.append([trainer.step(*batch) for batch in batches()])
    return min(runs, key=final_loss)


def final_loss(losses: list[float]) -> float:
    return float(np.mean(losses[-20:]))


def main() -> None:
    runs = {
        "with L2 normalisation": best_run(Classifier(l2norm.torch.L2Normalization())),
        "without": best_run(Classifier(nn.Identity())),
    }
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, losses in runs.items():
        axes.plot(losses, label=name)
        print(f"{name}: final loss {final_loss(losses):.3f}")
    axes.set(xlabel="step", ylabel="cross-entropy", title="Each at its best learning rate")
    axes.legend()
    figure.savefig("feature_scales.png")


if __name__ == "__main__":
    main()
