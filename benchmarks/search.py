"""Queries against a large table, exported from PyTorch code, beside an expert's tools in one run.

python -m benchmarks.search [--threads N] [--table ROWSxWIDTH ...]

Our file takes the table as it is, with every size variable. FAISS and ONNX Runtime's MatMul get a
float32 table and queries that were normalised beforehand.
"""

import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import faiss
import numkong
import numpy as np
import onnx
import torch
import typer
from torch.nn import functional

import l2norm
from benchmarks.files import FOLDER, Folder, exported
from benchmarks.summary import spread
from l2norm.bench import machine, memory
from l2norm.bench.sessions import cpu_session
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_line, print_table

OURS, STOCK, FAISS, MATMUL = "l2norm", "stock export", "FAISS", "MatMul"
COMPACT_FAISS, NUMKONG = "FAISS, compact", "NumKong"
TABLES = ["100000x384", "300000x128"]
QUERIES = {"float32": (1, 2, 4, 16, 64, 256), "float16": (1, 2), "int8": (1, 2)}
QUANTISERS = {"float16": faiss.ScalarQuantizer.QT_fp16, "int8": faiss.ScalarQuantizer.QT_8bit}

Call = Callable[[np.ndarray], Any]


class Search(torch.nn.Module):
    def forward(self, queries: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return functional.normalize(queries) @ functional.normalize(table.float()).T


def file_for(type_name: str, route: str, folder: Path) -> Path:
    sizes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * 2
    export = partial(l2norm.export if route == OURS else torch.onnx.export, dynamic_shapes=sizes)
    inputs = torch.ones(3, 8), torch.ones(5, 8, dtype=getattr(torch, type_name))
    path = folder / "search" / f"{type_name}, {route}.onnx"
    return exported(path, lambda: (Search().eval(), inputs), export=export)


def unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def _matmul(table: np.ndarray, threads: int) -> Call:
    """The table is a constant, which ONNX Runtime packs at load."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        search (float[n, d] queries) => (float[n, m] scores) { scores = MatMul(queries, table) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table.T, "table"))
    session = cpu_session(model.SerializeToString(), threads, with_library=False)
    return lambda queries: session.run(None, {"queries": queries})[0]


def _faiss(index: faiss.Index, table: np.ndarray) -> Call:
    """It gives only the best row, which is its fastest search."""
    index.train(table[:1000])
    index.add(table)
    return lambda queries: index.search(queries, 1)[1][:, 0]


def experts(unit_table: np.ndarray, threads: int) -> dict[str, Call]:
    index = faiss.IndexFlatIP(unit_table.shape[1])
    return {FAISS: _faiss(index, unit_table), MATMUL: _matmul(unit_table, threads)}


def _numkong(queries: np.ndarray, table: np.ndarray) -> Callable[[], Any]:
    """The faster of its two ways. It gives 1 - cosine, and needs queries of the table's type."""
    queries = queries.astype(table.dtype)
    ways: list[Callable[[], Any]] = [
        partial(numkong.angulars_packed, queries, numkong.dots_pack(table)),
        partial(numkong.cdist, queries, table, metric="angular"),
    ]
    return min(ways, key=lambda way: min(timeit.repeat(way, number=1, repeat=2)))


def measure(
    table: np.ndarray, peers: dict[str, Call], threads: int, seconds: float, folder: Path
) -> dict[int, dict[str, float]]:
    """For each number of queries, the median seconds of each peer whose result was checked."""
    type_name, times = table.dtype.name, {}
    sessions = {
        route: cpu_session(file_for(type_name, route, folder), threads, route == OURS)
        for route in (OURS, STOCK)
    }
    for count in QUERIES[type_name]:
        nearest = np.linspace(0, len(table) - 1, count, dtype=int)
        queries = table[nearest].astype(np.float32)
        feeds = {"input0": queries, "input1": table}
        calls: dict[str, Callable[[], Any]] = {
            route: partial(each.run, None, feeds) for route, each in sessions.items()
        }
        calls |= {name: partial(call, unit(queries)) for name, call in peers.items()}
        expected = calls[MATMUL]()
        for name, call in calls.items():
            if name in (FAISS, COMPACT_FAISS):
                np.testing.assert_array_equal(call(), nearest, err_msg=name)
            elif name in sessions:
                assert np.abs(call()[0] - expected).max() < 1e-5, name
        if threads == 1 and count <= 16:  # Its packed search has no threads of its own.
            calls[NUMKONG] = _numkong(queries, table)
            assert np.abs(1 - np.asarray(calls[NUMKONG]()) - expected).max() < 1e-3
        times[count] = {name: t.median for name, t in time_interleaved(calls, seconds).items()}
    return times


def print_memory(table: np.ndarray, threads: int, folder: Path) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for part in (table[: len(table) // 10], table):
            inputs = Path(scratch, "inputs.npz")
            np.savez(inputs, table[:1].astype(np.float32), part)
            sessions = [
                memory.Session(
                    str(file_for(table.dtype.name, route, folder)),
                    str(inputs),
                    threads,
                    route == OURS,
                )
                for route in (OURS, STOCK)
            ]
            rows.append((len(part), *(f"{peak:.1f}" for peak in memory.peak_megabytes(sessions))))
    title = f"Peak MB above the inputs: one query, {table.dtype} rows of {table.shape[1]}"
    print_table(title, ("rows", OURS, STOCK), rows)


def main(
    threads: int = 1,
    table: Annotated[list[str], typer.Option(help="ROWSxWIDTH. Repeat it for several.")] = TABLES,
    seconds: Annotated[float, typer.Option(help="Least time per row.")] = 0.5,
    folder: Folder = FOLDER,
) -> None:
    faiss.omp_set_num_threads(threads)
    rows, results = [], []
    names = "the faster of both", FAISS, MATMUL, COMPACT_FAISS, NUMKONG, STOCK
    for size in table:
        count, width = map(int, size.split("x"))
        # Every type holds these values exactly, so that all peers search the same table.
        values = np.random.default_rng(0).integers(-127, 128, (count, width), np.int8)
        peers = experts(unit_table := unit(values), threads)
        for type_name in QUERIES:
            if type_name in QUANTISERS:
                index = faiss.IndexScalarQuantizer(
                    width, QUANTISERS[type_name], faiss.METRIC_INNER_PRODUCT
                )
                peers[COMPACT_FAISS] = _faiss(index, unit_table)
            stored = values.astype(type_name)
            for queries, times in measure(stored, peers, threads, seconds, folder).items():
                times[names[0]] = min(times[FAISS], times[MATMUL])
                ratios = [times.get(name, 0) / times[OURS] for name in names]
                results.append((type_name, ratios))
                cells = (f"{ratio:.2f}" if ratio else "" for ratio in ratios)
                rows.append((size, type_name, queries, f"{times[OURS] * 1e3:.2f}", *cells))
    print_table("Speed-up over each peer", ("table", "type", "queries", "ours, ms", *names), rows)
    summary = [
        (
            each,
            *map(spread, zip(*(ratios for kind, ratios in results if kind == each), strict=True)),
        )
        for each in QUERIES
    ]
    print_table("Geometric mean (range)", ("type", *names), summary)
    print_memory(values, threads, folder)
    versions = ", ".join(f"{name} {version(name)}" for name in ("faiss-cpu", "numkong"))
    print_line(f"{machine.summary(machine.describe())}, {versions}; threads {threads}")


if __name__ == "__main__":
    typer.run(main)
