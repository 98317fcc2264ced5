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
from typing import Any

import numpy as np
import torch

from benchmarks.memory import peak_megabytes
from benchmarks.training_models import GROUPS, Task
from l2norm.bench import machine
from l2norm.bench.sessions import cpu_session, session_options
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_table
from l2norm.training import Trainer, export_step

TASKS = {name: build for group in GROUPS.values() for name, build in group.items()}
Peers = dict[str, Callable[[], object]]


def build(name: str) -> tuple[Task, torch.optim.Optimizer]:
    torch.manual_seed(0)
    task = TASKS[name]()
    return task, torch.optim.AdamW(task.model.parameters(), lr=1e-4, fused=True)


def export(name: str, root: Path, with_clipping: bool) -> Path:
    folder = root / re.sub(r"\W+", "_", name)
    steps = {"plain": None, "clipped": 1.0} if with_clipping else {"plain": None}
    for step, norm in steps.items():
        if not (folder / step / "initial_state.npz").exists():
            (model, x, labels, loss), optimizer = build(name)
            options: dict[str, Any] = {"loss": loss, "optimizer": optimizer, "targets": labels}
            export_step(model, x, folder / step, max_grad_norm=norm, **options)
    if not (folder / "batch.npz").exists():
        (model, x, labels, _), _ = build(name)
        shapes = ({0: "batch"},)
        torch.onnx.export(
            model.eval(), (x,), folder / "stock.onnx", dynamic_shapes=shapes, verbose=False
        )
        np.savez(folder / "batch.npz", x.numpy(), labels.numpy())
    return folder


def open_trainer(folder: Path, threads: int, step: str = "plain") -> Trainer:
    return Trainer(folder / step, sess_options=session_options(threads))


def batch_in(folder: Path) -> list[np.ndarray]:
    with np.load(folder / "batch.npz") as batch:
        return list(batch.values())


def open_ours(folder: Path, threads: int) -> Callable[[], float]:
    return partial(open_trainer(folder, threads).step, *batch_in(folder))


def open_pytorchs(name: str, threads: int) -> Callable[[], float]:
    torch.set_num_threads(threads)
    (model, x, labels, loss_of), optimizer = build(name)

    def step() -> float:
        optimizer.zero_grad()
        (loss := loss_of(model(x), labels)).backward()
        optimizer.step()
        return loss.item()

    return step


def open_inference(path: Path, threads: int, with_library: bool) -> Callable[[], object]:
    session = cpu_session(path, threads, with_library)
    return partial(session.run, None, {session.get_inputs()[0].name: batch_in(path.parent)[0]})


def steps(name: str, folder: Path, threads: int) -> Peers:
    """A step on a frozen backbone cannot be much faster than the stock export's inference."""
    ours, theirs = open_ours(folder, threads), open_pytorchs(name, threads)
    first, second = ([step() for _ in range(2)] for step in (ours, theirs))
    # The two draw different dropout masks.
    np.testing.assert_allclose(first, second, rtol=0.1 if "dropout" in name else 1e-3)
    limit = open_inference(folder / "stock.onnx", threads, with_library=False)
    return {"ours": ours, "PyTorch": theirs, "stock inference": limit}


def loop(name: str, folder: Path, threads: int) -> Peers:
    """Each takes two batches."""
    plain, clipped = open_trainer(folder, threads), open_trainer(folder, threads, "clipped")
    batch = batch_in(folder)
    return {
        "clipped": lambda: (clipped.step(*batch), clipped.step(*batch)),
        "plain": lambda: (plain.step(*batch), plain.step(*batch)),
        "accumulated and clipped": lambda: (clipped.accumulate(*batch), clipped.step(*batch)),
    }


def inference(name: str, folder: Path, threads: int) -> Peers:
    open_trainer(folder, threads).export_for_inference(folder / "ours.onnx")
    return {
        "export_for_inference": open_inference(folder / "ours.onnx", threads, with_library=True),
        "stock": open_inference(folder / "stock.onnx", threads, with_library=False),
    }


COMPARISONS = {"steps": steps, "loop": loop, "inference": inference}


def print_times(comparison: str, folders: dict[str, Path], threads: int, seconds: float) -> None:
    """The speed-up is that of the first peer over the second."""
    rows, ratios, peers = [], {}, {}
    for name, folder in folders.items():
        peers = COMPARISONS[comparison](name, folder, threads)
        times = [1e3 * timing.median for timing in time_interleaved(peers, seconds).values()]
        ratios[name] = times[1] / times[0]
        rows.append([name, *(f"{number:.2f}" for number in (*times, ratios[name]))])
    for label, names in GROUPS.items():
        if own := [ratio for name, ratio in ratios.items() if name in names]:
            mean = statistics.geometric_mean(own)
            rows.append([f"Mean, {label}", *[""] * len(peers), f"{mean:.2f}"])
    title = f"{machine.summary(machine.describe())}; {threads} thread(s)"
    print_table(title, ["model", *(f"{peer}, ms" for peer in peers), "speed-up"], rows)


def print_peaks(folders: dict[str, Path]) -> None:
    rows = []
    for name, folder in folders.items():
        peaks = peak_megabytes(open_ours, folder, 1), peak_megabytes(open_pytorchs, name, 1)
        rows.append([name, *(f"{peak:.0f}" for peak in peaks)])
    print_table("Peak memory on one thread", ["model", "ours, MB", "PyTorch, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that the models' names must hold")
    parser.add_argument("--compare", nargs="*", choices=COMPARISONS, default=["steps"])
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=2, help="of timing, for each row")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--exports", type=Path, help="a folder that keeps them for later runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, with_clipping = arguments.exports or Path(scratch), "loop" in arguments.compare
        names = (name for name in TASKS if re.search(arguments.only, name))
        folders = {name: export(name, root, with_clipping) for name in names}
        for comparison in arguments.compare:
            for threads in arguments.threads:
                print_times(comparison, folders, threads, arguments.seconds)
        if arguments.memory:
            print_peaks(folders)


if __name__ == "__main__":
    main()
