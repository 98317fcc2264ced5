"""Times `l2norm.export` beside `torch.onnx.export`, and `l2norm --help`.

Needs sentence-transformers, and downloads MiniLM. Run it from the repository's root:
python -m benchmarks.export_time [MODEL ...]
"""

import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import l2norm
from benchmarks.models import MODELS, Example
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


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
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
