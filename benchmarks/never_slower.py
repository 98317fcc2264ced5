"""The tests' spellings and models, and random cosines, fused beside stock: time and memory.

python -m benchmarks.never_slower [GROUP]... [--seed N]
"""

import random
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import onnx
import typer

import l2norm
from benchmarks.drawn_cosines import drawn_cosines
from benchmarks.files import FOLDER, Folder
from benchmarks.summary import spread
from benchmarks.tested_forms import GROUPS
from l2norm.bench import machine, memory
from l2norm.bench.sessions import cpu_session
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_line, print_table
from l2norm.graph import fuse_model, load_model, save_model
from l2norm.inputs import model_inputs
from runtime_tests.graph.support import parse

# Each route's limit, as its time over the stock file's.
LIMITS = {"with the library": 1.05, "without it": 1.10}
NAMES = [*GROUPS, "drawn", "load"]
LOADED_NODES = 800
MEMORY_NOISE = 1.0  # in MB


class Row(NamedTuple):
    name: str
    seconds: float
    ratios: dict[str, float]
    sessions: list[memory.Session]

    @property
    def misses(self) -> bool:
        return any(self.ratios[route] > limit for route, limit in LIMITS.items())


def measure(stock: Path, scratch: Path, threads: int, seconds: float) -> Row | None:
    """None if `fuse` leaves the file as it is."""
    model, inputs = load_model(stock), stock.with_suffix(".npz")
    feeds = model_inputs(model, inputs if inputs.exists() else None)
    report = fuse_model(model)
    if not (report.sites or report.notes):
        return None
    save_model(model, fused := scratch / stock.name)
    np.savez(inputs := fused.with_suffix(".npz"), *feeds.values())
    sessions = [
        memory.Session(str(path), str(inputs), threads, with_library)
        for path, with_library in ((stock, False), (fused, True), (fused, False))
    ]
    calls = {
        route: partial(cpu_session(session.model, threads, session.with_library).run, None, feeds)
        for route, session in zip(("stock", *LIMITS), sessions, strict=True)
    }
    times = {route: timing.median for route, timing in time_interleaved(calls, seconds).items()}
    ratios = {route: times[route] / times["stock"] for route in LIMITS}
    return Row(stock.stem, times["stock"], ratios, sessions)


def print_group(group: str, files: Iterable[Path], threads: int, seconds: float) -> None:
    rows, unchanged = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        for stock in files:
            row = measure(stock, Path(scratch), threads, 0)
            if row and row.misses:  # A short timing cannot tell a near miss from noise.
                row = measure(stock, Path(scratch), threads, seconds)
            rows += [row] if row else []
            unchanged += row is None
        peaks = memory.peak_megabytes([session for row in rows for session in row.sessions])
    table = []
    for row, (stock_peak, *ours) in zip(rows, np.reshape(peaks, (-1, 3)), strict=True):
        verdict = ["slower"] * row.misses + ["larger"] * int(max(ours) > stock_peak + MEMORY_NOISE)
        times = (f"{row.seconds * 1e6:,.0f}", *(f"{ratio:.2f}" for ratio in row.ratios.values()))
        megabytes = " / ".join(f"{peak:.1f}" for peak in (stock_peak, *ours))
        table.append((row.name, *times, megabytes, ", ".join(verdict)))
    columns = ("", "stock, µs", *LIMITS, "peak MB: stock / with / without", "miss")
    print_table(f"{group}: time over the stock file's", columns, table)
    print_line(f"{len(rows)} files fused, {unchanged} left as they are")
    for route in LIMITS:
        print_line(f"{route}: {spread([row.ratios[route] for row in rows])}")
    print_line()


def print_load_times(threads: int) -> None:
    """A chain of `F.normalize`, as PyTorch exports it with a dynamic batch."""
    body = " ".join(
        f"n{i} = ReduceL2(x{i}, last) c{i} = Clip(n{i}, eps) s{i} = Shape(x{i}) "
        f"d{i} = Expand(c{i}, s{i}) y{i} = Div(x{i}, d{i}) x{i + 1} = Sin(y{i})"
        for i in range(LOADED_NODES)
    )
    stock = parse(body, "float[b, 64] x0", f"float[b, 64] x{LOADED_NODES}", opset=18)
    fused, report = l2norm.fuse(stock := onnx.shape_inference.infer_shapes(stock))
    routes = zip(("stock", *LIMITS), (stock, fused, fused), (False, True, False), strict=True)
    loads = {
        route: partial(cpu_session, model.SerializeToString(), threads, with_library)
        for route, model, with_library in routes
    }
    rows = ((route, f"{timing.median:.3f}") for route, timing in time_interleaved(loads).items())
    print_table(f"Loading {len(report.sites)} normalisations", ("", "seconds"), rows)


def main(
    groups: Annotated[list[str] | None, typer.Argument(help=", ".join(NAMES))] = None,
    seed: Annotated[int | None, typer.Option(help="Draw an earlier run's cosines.")] = None,
    threads: int = 1,
    seconds: Annotated[float, typer.Option(help="How long to time a row that misses.")] = 1.0,
    folder: Folder = FOLDER,
) -> None:
    seed = random.randrange(10**6) if seed is None else seed
    files: dict[str, Callable[[Path], Iterable[Path]]] = {**GROUPS}
    files["drawn"] = partial(drawn_cosines, seed=seed)
    for group in groups or NAMES:
        if group == "load":
            print_load_times(threads)
        else:
            print_group(group, files[group](folder / group), threads, seconds)
    print_line(f"{machine.summary(machine.describe())}; threads {threads}, seed {seed}")


if __name__ == "__main__":
    typer.run(main)
