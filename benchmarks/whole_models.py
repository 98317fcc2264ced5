"""What the operator gains in whole models, including those where it barely matters.

python -m benchmarks.whole_models
"""

import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.models import MODELS
from l2norm.bench import machine
from l2norm.bench.whole_model import compare_model
from l2norm.cli.output import print_line, print_table


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = []
    for name, build in MODELS.items():
        model, tensors = build()
        feeds = {f"input{index}": tensor.numpy() for index, tensor in enumerate(tensors)}
        with tempfile.TemporaryDirectory() as folder:
            path, inputs = Path(folder, "stock.onnx"), Path(folder, "inputs.npz")
            torch.onnx.export(model, tensors, path, input_names=[*feeds], verbose=False)
            np.savez(inputs, allow_pickle=False, **feeds)
            for threads in (1, 2):
                report, routes = compare_model(path, threads, 3, inputs)
                stock, fallback, kernel = (route.timing.median for route in routes)
                speeds = f"{stock * 1e3:.2f}", f"{stock / fallback:.2f}x", f"{stock / kernel:.2f}x"
                rows.append((name, len(report.sites), threads, *speeds, f"{routes[-1][2]:.0e}"))
    columns = ("model", "sites", "threads", "stock, ms", "fallback", "kernel", "difference")
    print_table("Speed-up over torch.onnx.export's file, in ONNX Runtime", columns, rows)
    print_line(machine.summary(machine.describe()))


if __name__ == "__main__":
    main()
