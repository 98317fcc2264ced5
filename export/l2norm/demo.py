"""Export NetVLAD with and without the operator, then run and time each file."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from l2norm.bench.timing import time_against_first
from l2norm.bench.verdict import Verdict
from l2norm.errors import needs_extra
from l2norm.exporter import export
from l2norm.graph import Report

with needs_extra("cpu"):
    from l2norm.bench.sessions import cpu_session
with needs_extra("torch"):
    import torch
    from torch import nn
    from torch.nn import functional

FEATURE_MAPS = (4, 256, 30, 40)


class NetVLAD(nn.Module):
    """The place-recognition head of Arandjelović et al. (2016), which normalises three times."""

    def __init__(self, channels: int, clusters: int = 16) -> None:
        super().__init__()
        self.assign = nn.Conv2d(channels, clusters, kernel_size=1)
        self.centroids = nn.Parameter(functional.normalize(torch.randn(clusters, channels)))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        descriptors = functional.normalize(features, dim=1)
        weights = self.assign(descriptors).flatten(2).softmax(dim=1)
        sums = (descriptors.flatten(2) @ weights.transpose(1, 2)).transpose(1, 2)
        residuals = sums - weights.sum(dim=2, keepdim=True) * self.centroids
        return functional.normalize(functional.normalize(residuals, dim=2).flatten(1), dim=1)


@dataclass(frozen=True)
class Measurement:
    route: str
    error: float
    seconds: float
    speed_up: float
    verdict: Verdict


def run(on_step: Callable[[str], object] = lambda step: None) -> tuple[Report, list[Measurement]]:
    """The report, and each route's largest error against PyTorch and its median time."""
    torch.manual_seed(0)
    model, features = NetVLAD(FEATURE_MAPS[1]).eval(), torch.randn(FEATURE_MAPS)
    expected = model(features).detach().numpy()
    # The sessions end before the folder does: Windows cannot delete weights that are mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        stock, fused = Path(folder, "stock.onnx"), Path(folder, "fused.onnx")
        on_step("Exporting NetVLAD")
        torch.onnx.export(model, (features,), stock, verbose=False)
        report = export(model, (features,), fused)
        on_step("Timing")
        return report, _measure(stock, fused, features, expected)


def _measure(
    stock: Path, fused: Path, features: torch.Tensor, expected: np.ndarray
) -> list[Measurement]:
    sessions = {
        "torch.onnx.export": cpu_session(stock, threads=1, with_library=False),
        "l2norm.export, without the library": cpu_session(fused, threads=1, with_library=False),
        "l2norm.export, with the kernel": cpu_session(fused, threads=1, with_library=True),
    }
    feeds = {"features": features.numpy()}
    calls = {route: partial(session.run, None, feeds) for route, session in sessions.items()}
    errors = {route: float(np.abs(call()[0] - expected).max()) for route, call in calls.items()}
    return [
        Measurement(route, errors[route], timing.median, 1 / relative.ratio, relative.verdict)
        for route, (timing, relative) in time_against_first(calls).items()
    ]
