"""Times `l2norm.export` or `export_step` beside `torch.onnx.export`, and `l2norm --help`.

Needs sentence-transformers, and downloads MiniLM. Run it from the repository's root:
python -m benchmarks.export_time [MODEL ...]
python -m benchmarks.export_time --step
"""

import gc
import logging
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import l2norm
from benchmarks import training_models
from benchmarks.files import Example
from benchmarks.models import MODELS
from l2norm.bench import machine
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_line, print_table


def compare(example: Example, dynamo: bool) -> tuple[str, str, str]:
    with tempfile.TemporaryDirectory() as folder:
        exports: dict[str, Callable[..., object]] = {
            "torch": torch.onnx.export,
            "l2norm": l2norm.export,
        }
        calls = {
            name: partial(export, *example, Path(folder, name), dynamo=dynamo, verbose=False)
            for name, export in exports.items()
        }
        stock, ours = (timing.median for timing in time_interleaved(calls).values())
    return f"{stock:.3f} s", f"{ours:.3f} s", f"{ours / stock:.2f}"


def _transformer(layers: int) -> training_models.Task:
    return training_models.transformer(8, 1000, 32, 64, layers)


STEPS: dict[str, Callable[[], training_models.Task]] = {
    "Cosine head": partial(training_models.cosine_head, 64, 512, 1000),
    "ResNet-18": partial(training_models.resnet, 8, 64),
    "MobileNetV2": partial(training_models.mobilenet, 8, 64),
    **{f"Transformer, {layers} layers": partial(_transformer, layers) for layers in (2, 4, 8)},
}


def compare_step(task: training_models.Task) -> tuple[str, str, str]:
    """Processor time of one call of each. The stock export has a fixed batch size."""
    model, x, labels, loss = task
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"loss": loss, "optimizer": optimizer, "targets": labels}
        calls = (
            partial(torch.onnx.export, model, (x,), Path(folder, "model.onnx"), verbose=False),
            partial(l2norm.training.export_step, model, x, folder, **options),
        )
        # timeit turns garbage collection off, which no user does.
        stock, ours = (timeit.timeit(call, gc.enable, time.process_time, 1) for call in calls)
    return f"{stock:.2f} s", f"{ours:.2f} s", f"{ours / stock:.1f}"


def print_steps() -> None:
    torch.set_num_threads(1)
    compare_step(STEPS["Cosine head"]())  # Both load much of PyTorch on their first call.
    rows = []
    for name, build in STEPS.items():
        gc.collect()
        rows.append((name, *compare_step(build())))
    columns = ("model", "torch.onnx.export", "export_step", "ratio")
    print_table(machine.summary(machine.describe()), columns, rows)


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["--step"]:
        return print_steps()
    rows = []
    for name in sys.argv[1:] or MODELS:
        example = MODELS[name]()
        rows += [(name, dynamo, *compare(example, dynamo)) for dynamo in (True, False)]
    columns = ("model", "dynamo", "torch.onnx.export", "l2norm.export", "ratio")
    print_table(machine.summary(machine.describe()), columns, rows)

    command = [sys.executable, "-m", "l2norm", "--help"]
    show_help = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    print_line(f"l2norm --help: {time_interleaved({'help': show_help})['help'].median:.3f} s")


if __name__ == "__main__":
    main()
