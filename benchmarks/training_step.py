"""Times exported training steps against eager PyTorch with AdamW(fused=True), with peak memory.

Run it on Linux from the repository's root: python -m benchmarks.training_step --help
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.memory import peak_megabytes
from benchmarks.training_models import HELD_OUT, TUNED, Task
from l2norm.bench import machine
from l2norm.bench.sessions import session_options
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_table
from l2norm.training import Trainer, export_step

TASKS = TUNED | HELD_OUT


def build(name: str) -> tuple[Task, torch.optim.Optimizer]:
    torch.manual_seed(0)
    task = TASKS[name]()
    return task, torch.optim.AdamW(task.model.parameters(), lr=1e-4, fused=True)


def export(name: str, root: Path) -> Path:
    folder = root / re.sub(r"\W+", "_", name)
    if not (folder / "batch.npz").exists():
        (model, x, labels, loss), optimizer = build(name)
        export_step(model, x, folder, loss=loss, optimizer=optimizer, targets=labels)
        np.savez(folder / "batch.npz", x.numpy(), labels.numpy())
    return folder


def open_ours(folder: Path, threads: int) -> Callable[[], float]:
    with np.load(folder / "batch.npz") as batch:
        return partial(Trainer(folder, sess_options=session_options(threads)).step, *batch.values())


def open_pytorchs(name: str, threads: int) -> Callable[[], float]:
    torch.set_num_threads(threads)
    (model, x, labels, loss_of), optimizer = build(name)

    def step() -> float:
        optimizer.zero_grad()
        (loss := loss_of(model(x), labels)).backward()
        optimizer.step()
        return loss.item()

    return step


def milliseconds(name: str, folder: Path, threads: int) -> list[float]:
    steps = {"ours": open_ours(folder, threads), "PyTorch": open_pytorchs(name, threads)}
    ours, theirs = ([step() for _ in range(2)] for step in steps.values())
    # The two draw different dropout masks.
    np.testing.assert_allclose(ours, theirs, rtol=0.1 if "dropout" in name else 1e-3)
    return [1e3 * timing.median for timing in time_interleaved(steps, seconds=2).values()]


def print_times(folders: dict[str, Path], threads: int) -> None:
    times = {name: milliseconds(name, folder, threads) for name, folder in folders.items()}
    rows = [[name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}"] for name, (a, b) in times.items()]
    for label, names in ("tuned", TUNED), ("held out", HELD_OUT):
        if ratios := [b / a for name, (a, b) in times.items() if name in names]:
            rows.append([f"Mean, {label}", "", "", f"{statistics.geometric_mean(ratios):.2f}"])
    title = f"{machine.summary(machine.describe())}; {threads} thread(s)"
    print_table(title, ["model", "ours, ms", "PyTorch, ms", "speed-up"], rows)


def print_peaks(folders: dict[str, Path]) -> None:
    rows = []
    for name, folder in folders.items():
        peaks = peak_megabytes(open_ours, folder, 1), peak_megabytes(open_pytorchs, name, 1)
        rows.append([name, *(f"{peak:.0f}" for peak in peaks)])
    print_table("Peak memory on one thread", ["model", "ours, MB", "PyTorch, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that the models' names must hold")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--exports", type=Path, help="a folder that keeps them for later runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.exports or Path(scratch)
        folders = {name: export(name, root) for name in TASKS if re.search(arguments.only, name)}
        for threads in arguments.threads:
            print_times(folders, threads)
        if arguments.memory:
            print_peaks(folders)


if __name__ == "__main__":
    main()
