"""Cosine similarity in float32, exported from PyTorch code, beside its peers in one run.

python -m benchmarks.cosine [--seed N] [--threads N]
"""

import math
import random
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numkong
import numpy as np
import torch
import typer
from torch.nn import functional

import l2norm
from benchmarks.files import EXPORTERS, FOLDER, Example, Folder, exported
from benchmarks.summary import spread
from l2norm.bench import machine, memory
from l2norm.bench.models import plain_read
from l2norm.bench.sessions import cpu_session
from l2norm.bench.timing import time_interleaved
from l2norm.bench.workload import aligned
from l2norm.cli.output import print_line, print_table

ROWS, MAPS, QUERY, PAIRS = KINDS = "row by row", "channel maps", "one query", "all pairs"
READ = "plain read"
TOLERANCE = 1e-5


class Case(NamedTuple):
    kind: str
    a: tuple[int, ...]
    b: tuple[int, ...]

    def __str__(self) -> str:
        return " with ".join("x".join(map(str, shape)) for shape in (self.a, self.b))

    def example(self) -> Example:
        return Similarity(self.kind == PAIRS).eval(), (torch.randn(self.a), torch.randn(self.b))


FIXED = [
    Case(ROWS, (4096, 384), (4096, 384)),
    Case(MAPS, (1, 256, 64, 64), (1, 256, 64, 64)),
    Case(QUERY, (1, 384), (20000, 384)),
    Case(PAIRS, (64, 384), (512, 384)),
]


class Similarity(torch.nn.Module):
    def __init__(self, of_all_pairs: bool) -> None:
        super().__init__()
        self.of_all_pairs = of_all_pairs

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if self.of_all_pairs:
            return functional.cosine_similarity(a[:, None], b[None], dim=-1)
        return functional.cosine_similarity(a, b, dim=1)


def drawn(seed: int, count: int) -> list[Case]:
    """`count` of each kind, with 1 MB to 40 MB in the larger input, or in the expanded pairs."""
    rng = random.Random(seed)

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def batch_of(*rest: int) -> tuple[int, ...]:
        return math.ceil(between(2.5e5, 1e7) / math.prod(rest)), *rest

    cases = []
    for _ in range(count):
        rows, table = batch_of(between(32, 2048)), batch_of(between(32, 2048))
        maps = batch_of(between(32, 512), between(8, 100), between(8, 100))
        first, second, length = batch_of(between(64, 512), between(32, 512))
        cases += [Case(ROWS, rows, rows), Case(MAPS, maps, maps), Case(QUERY, (1, table[1]), table)]
        cases.append(Case(PAIRS, (max(2, first), length), (second, length)))
    return cases


def files(case: Case, folder: Path) -> dict[str, tuple[Path, bool]]:
    """Each file's route, and whether that uses the library."""
    routes = {}
    for exporter, dynamo in EXPORTERS.items():
        stock, ours = (folder / f"{case}, {exporter}, {by}.onnx" for by in ("stock", "l2norm"))
        routes[f"stock, {exporter}"] = exported(stock, case.example, dynamo), False
        routes[f"l2norm, {exporter}"] = exported(ours, case.example, dynamo, l2norm.export), True
    return routes


def _numkong(case: Case, a: np.ndarray, b: np.ndarray) -> Callable[[], Any]:
    """It gives 1 - cosine."""
    if case.kind == PAIRS:  # several times faster than its cdist
        return lambda: numkong.angulars_packed(a, numkong.dots_pack(b, dtype="f32"))
    return partial(numkong.angular, a, b)


def measure(case: Case, folder: Path, threads: int, seconds: float) -> dict[str, float]:
    """The median seconds of each peer, once its result has been checked."""
    torch.set_num_threads(threads)
    torch.compiler.reset()
    model, tensors = case.example()
    a, b = arrays = [aligned(tuple(x.shape), np.dtype(np.float32)) for x in tensors]
    x, y = (torch.from_numpy(array).copy_(t) for array, t in zip(arrays, tensors, strict=True))
    feeds = {"input0": a, "input1": b}
    calls: dict[str, Callable[[], Any]] = {
        route: partial(cpu_session(path, threads, with_library).run, None, feeds)
        for route, (path, with_library) in files(case, folder).items()
    }
    calls["eager"] = partial(model, x, y)
    calls["compiled"] = partial(torch.compile(model, dynamic=False, fullgraph=True), x, y)
    if case.kind == PAIRS:
        calls["by hand"] = lambda: functional.normalize(x) @ functional.normalize(y).T
    if case.kind != MAPS and threads == 1:  # NumKong takes contiguous rows, on one thread
        calls["NumKong"] = _numkong(case, a, b)
    exact = model(x.double(), y.double()).numpy().ravel()
    for name, call in calls.items():
        result = np.asarray(call()).ravel()
        result = 1 - result if name == "NumKong" else result
        np.testing.assert_allclose(result, exact, rtol=0, atol=TOLERANCE, err_msg=name)
    if case.kind != PAIRS:
        reader = cpu_session(plain_read(feeds).SerializeToString(), threads, with_library=False)
        calls[f"{READ} in ONNX Runtime"] = partial(reader.run, None, feeds)
        calls[f"{READ} in PyTorch"] = lambda: (x.sum(), y.sum())
        calls[f"{READ} in BLAS"] = partial(np.vdot, a if a.shape == b.shape else b, b)
    return {name: timing.median for name, timing in time_interleaved(calls, seconds).items()}


def ratios(times: dict[str, float], exporter: str) -> dict[str, float | None]:
    ours = times[f"l2norm, {exporter}"]
    reads = [time for name, time in times.items() if name.startswith(READ)]
    return {
        "stock / ours": times[f"stock, {exporter}"] / ours,
        "best PyTorch / ours": min(times["eager"], times["compiled"]) / ours,
        "eager / ours": times["eager"] / ours,
        "compiled / ours": times["compiled"] / ours,
        "PyTorch by hand / ours": times.get("by hand", 0) / ours,
        "NumKong / ours": times.get("NumKong", 0) / ours,
        f"ours / {READ}": ours / min(reads) if reads else None,
    }


def print_memory(case: Case, folder: Path, threads: int) -> None:
    routes = files(case, folder)
    peaks = memory.peak_megabytes(
        [
            memory.Session(str(path), str(path.with_suffix(".npz")), threads, with_library)
            for path, with_library in routes.values()
        ]
    )
    rows = ((route, f"{peak:.1f}") for route, peak in zip(routes, peaks, strict=True))
    print_table(f"Peak memory above the inputs: {case.kind}, {case}", ("", "MB"), rows)


def main(
    threads: int = 1,
    fresh: Annotated[int, typer.Option(min=1, help="How many shapes to draw of each kind.")] = 3,
    seed: Annotated[int | None, typer.Option(help="Draw an earlier run's shapes.")] = None,
    seconds: Annotated[float, typer.Option(help="Least time per row.")] = 1.5,
    folder: Folder = FOLDER,
) -> None:
    seed = random.randrange(10**6) if seed is None else seed
    cases, folder = sorted(FIXED + drawn(seed, fresh)), folder / "cosine"
    rows, results = [], []
    for case in cases:
        times = measure(case, folder, threads, seconds)
        for exporter in EXPORTERS:
            results.append((case, row := ratios(times, exporter)))
            spent = (f"{times[f'{by}, {exporter}'] * 1e6:,.0f}" for by in ("stock", "l2norm"))
            cells = (f"{ratio:.2f}" if ratio else "" for ratio in row.values())
            rows.append((case.kind, case, exporter, *spent, *cells))
    names = list(results[0][1])
    print_table("Each case", ("", "shapes", "exporter", "stock, µs", "ours, µs", *names), rows)
    summary = []
    for kind in (*KINDS, "all"):
        chosen = [row for case, row in results if case not in FIXED and kind in (case.kind, "all")]
        summary.append((kind, *(spread([row[name] for row in chosen]) for name in names)))
    print_table("The drawn shapes, both exporters: geometric mean (range)", ("", *names), summary)
    print_memory(FIXED[-1], folder, threads)
    summary_line = machine.summary(machine.describe())
    print_line(f"{summary_line}, numkong {version('numkong')}; threads {threads}, seed {seed}")


if __name__ == "__main__":
    typer.run(main)
