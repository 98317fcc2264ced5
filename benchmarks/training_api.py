"""Times an ArcFace head's training step with our nodes and with the stock chain, with peak memory.

Run it on Linux from the repository's root, with the train extra:
python -m benchmarks.training_api [threads]
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.training import api, artifacts

import l2norm
from benchmarks.memory import peak_megabytes
from examples.arcface import CosineHead, arcface_loss
from l2norm.bench import machine
from l2norm.bench.sessions import session_options
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_table
from l2norm.training.artifacts import upstream

# Batch, embedding size, classes.
SIZES = [(8, 384, 1000), (16, 512, 10_000), (64, 512, 10_000)]
VARIANTS = ("l2norm", "stock")
Size = tuple[int, int, int]


class Loss(CosineHead):
    def forward(self, embeddings: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return arcface_loss(super().forward(embeddings), labels)


def example(size: Size) -> tuple[np.ndarray, np.ndarray]:
    random, (batch, length, classes) = np.random.default_rng(0), size
    return random.standard_normal((batch, length), np.float32), random.integers(classes, size=batch)


def generate(size: Size, folder: Path) -> None:
    model, inputs = Loss(*size[1:]), tuple(map(torch.from_numpy, example(size)))
    options = {"requires_grad": ["centres"], "optimizer": artifacts.OptimType.AdamW}
    l2norm.export(model, inputs, folder / "model.onnx", trainable=True)
    l2norm.training.generate_artifacts(
        folder / "model.onnx", artifact_directory=folder, prefix="l2norm_", **options
    )
    torch.onnx.export(
        model,
        inputs,
        folder / "model.onnx",
        dynamo=False,
        opset_version=17,
        do_constant_folding=False,
    )
    stock = onnx.load(folder / "model.onnx")
    # The gradient needs this optional output.
    next(n for n in stock.graph.node if n.op_type == "SoftmaxCrossEntropyLoss").output.append(
        "logs"
    )
    with upstream.contained(folder):
        artifacts.generate_artifacts(stock, ["centres"], artifact_directory=folder, prefix="stock_")


def open_step(size: Size, folder: Path, variant: str, threads: int) -> Callable[[], np.ndarray]:
    state = api.CheckpointState.load_checkpoint(folder / f"{variant}_checkpoint")
    path = folder / f"{variant}_training_model.onnx"
    module = api.Module(path, state, session_options=l2norm.ort.register(session_options(threads)))
    optimizer, batch = api.Optimizer(folder / "l2norm_optimizer_model.onnx", module), example(size)

    def step() -> np.ndarray:
        loss = module(*batch)
        optimizer.step()
        module.lazy_reset_grad()
        return loss

    return step


def measure(size: Size, threads: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        generate(size, folder := Path(name))
        cases = [(size, folder, variant, threads) for variant in VARIANTS]
        peaks = [peak_megabytes(open_step, *case) for case in cases]
        steps = {case[2]: open_step(*case) for case in cases}
    losses = [[step() for _ in range(5)] for step in steps.values()]
    np.testing.assert_allclose(losses[0], losses[1], rtol=1e-4)
    ours, stock = (1e3 * timing.median for timing in time_interleaved(steps).values())
    times = [f"{ours:.2f} ms", f"{stock:.2f} ms", f"{stock / ours:.2f}x"]
    return [" x ".join(map(str, size)), *times, *(f"{peak:.0f} MB" for peak in peaks)]


def main() -> None:
    onnxruntime.set_default_logger_severity(3)
    warnings.simplefilter("ignore")
    threads = int(sys.argv[1]) if sys.argv[1:] else 1
    rows = [measure(size, threads) for size in SIZES]
    columns = ["batch x size x classes", *VARIANTS, "speed-up", *(f"peak, {v}" for v in VARIANTS)]
    print_table(f"{machine.summary(machine.describe())}; {threads} thread(s)", columns, rows)


if __name__ == "__main__":
    main()
