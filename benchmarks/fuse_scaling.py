"""How `fuse` grows with the graph, and the memory and disk that it takes beside large weights.

Run: python benchmarks/fuse_scaling.py
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import onnx
import typer
from onnx import helper

from l2norm.bench.machine import describe
from l2norm.cli.output import print_line, print_table
from l2norm.graph import fuse_model, load_model, save_model

WIDTH = 1024
NODES_PER_BLOCK = 10
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def write_model(folder: Path, nodes: int, weights: int) -> Path:
    """Blocks of a linear layer and `F.normalize`, with no shapes given for inner values."""
    tensors = [
        helper.make_tensor("axes", onnx.TensorProto.INT64, [1], [-1]),
        helper.make_tensor("eps", onnx.TensorProto.FLOAT, [], [1e-12]),
    ]
    for index in range(weights):
        weight = onnx.TensorProto(name=f"w{index}", dims=[WIDTH, WIDTH])
        weight.data_type, weight.data_location = weight.FLOAT, weight.EXTERNAL
        weight.external_data.add(key="location", value="weights")
        weight.external_data.add(key="offset", value=str(index * WEIGHT_BYTES))
        tensors.append(weight)
    with (folder / "weights").open("wb") as file:
        file.truncate(weights * WEIGHT_BYTES)
    blocks, body = nodes // NODES_PER_BLOCK, []
    for i in range(blocks):
        steps = [
            ("MatMul", [f"x{i}", f"w{i % weights}"], f"a{i}"),
            ("Sigmoid", [f"a{i}"], f"b{i}"),
            ("Mul", [f"a{i}", f"b{i}"], f"c{i}"),
            ("Add", [f"c{i}", f"x{i}"], f"d{i}"),
            ("ReduceL2", [f"d{i}", "axes"], f"e{i}"),
            ("Clip", [f"e{i}", "eps"], f"f{i}"),
            ("Shape", [f"d{i}"], f"g{i}"),
            ("Expand", [f"f{i}", f"g{i}"], f"h{i}"),
            ("Div", [f"d{i}", f"h{i}"], f"k{i}"),
            ("Tanh", [f"k{i}"], f"x{i + 1}"),
        ]
        body += [helper.make_node(op, inputs, [output]) for op, inputs, output in steps]
    x, y = (helper.make_tensor_value_info(f"x{i}", 1, ["batch", WIDTH]) for i in (0, blocks))
    graph = helper.make_graph(body, "blocks", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def measure(nodes: int, weights: int) -> list[str]:
    """One row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        path = write_model(Path(folder), nodes, weights)
        start = time.perf_counter()
        model = load_model(path)
        loaded = time.perf_counter()
        report = fuse_model(model)
        fused = time.perf_counter()
        save_model(model, path.with_name("fused.onnx"))
        saved = time.perf_counter()
        written = sum(file.stat().st_size for file in Path(folder).glob("fused*"))
    if len(report.sites) != nodes // NODES_PER_BLOCK:
        raise SystemExit(f"only {len(report.sites)} normalisations were fused")
    return [
        f"{nodes:,}",
        f"{weights * WEIGHT_BYTES // 2**20:,}",
        *(f"{seconds:.2f}" for seconds in (loaded - start, fused - loaded, saved - fused)),
        f"{(fused - loaded) / nodes * 1e6:.0f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}",
        f"{written / 2**20:.1f}",
    ]


def main(
    gigabytes: Annotated[float, typer.Option(help="Weights of the last model.")] = 2.5,
) -> None:
    """Each row runs in its own process, so that its peak memory is its own."""
    rows = []
    for size in ((10_000, 1), (100_000, 1), (10_000, int(gigabytes * 2**30 / WEIGHT_BYTES))):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(measure, *size).result())
    columns = ["nodes", "weights MB", "load s", "fuse s", "save s", "fuse us/node", "peak MB"]
    print_table("fuse, to a new file", [*columns, "written MB"], rows)
    print_line(str(describe()))


if __name__ == "__main__":
    typer.run(main)
