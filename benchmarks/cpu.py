"""Times the operator in ONNX Runtime beside every peer and a plain copy, in one run.

python -m benchmarks.cpu                      # float32 forward
python -m benchmarks.cpu --all --out results  # every type and the gradient
python -m benchmarks.cpu --instruction-set avx2 --no-fixed  # only new shapes, on AVX2
"""

import itertools
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from benchmarks import cpu_shapes
from benchmarks import instruction_set as instruction_sets
from benchmarks.summary import spread
from l2norm import spec
from l2norm.bench import machine
from l2norm.bench.chart import save_bars
from l2norm.bench.comparison import Comparison, compare, installed_frameworks
from l2norm.bench.peer import CHAIN, FALLBACK, KERNEL
from l2norm.bench.workload import Workload
from l2norm.cli.output import print_line, print_table

MB = 1e6
# Each is the first one's time over the second's.
RATIOS = {
    "peer / ours": ("peer", KERNEL),
    "chain / ours": (CHAIN, KERNEL),
    "PyTorch / ours": ("PyTorch", KERNEL),
    "ours / copy": (KERNEL, "floor"),
    "peer / copy": ("peer", "floor"),
    "fallback / chain": (FALLBACK, CHAIN),
}


def _kind(workload: Workload) -> str:
    return f"{workload.type} {'gradient' if workload.gradient else 'forward'}"


def _row(result: Comparison) -> list[object]:
    ours, peer, workload = result.fastest(KERNEL), result.fastest("peer"), result.workload
    assert ours
    median, low, high = ours.timing
    ratios = (result.ratio(*pair) for pair in RATIOS.values())
    return [
        *(_kind(workload), workload, f"{workload.bytes / MB:.3g}", workload.threads),
        f"{median * 1e6:.1f} ±{(high - low) / median / 2:.0%}",
        f"{ours.error:.2g}",
        *((peer.name, f"{peer.error:.2g}") if peer else ("", "")),
        *(f"{ratio:.2f}" if ratio else "" for ratio in ratios),
    ]


def print_summary(results: Sequence[Comparison], drawn: Sequence[cpu_shapes.Layout]) -> None:
    groups: dict[str, Callable[[Workload], bool]] = {
        "all": lambda _: True,
        "last axis": lambda workload: workload.is_last_axis,
        "inner axes": lambda workload: not workload.is_last_axis,
        "drawn": lambda workload: (workload.shape, workload.axes) in drawn,
    }
    rows = []
    for kind, (group, belongs) in itertools.product(
        dict.fromkeys(_kind(result.workload) for result in results), groups.items()
    ):
        chosen = [
            result
            for result in results
            if _kind(workload := result.workload) == kind
            and workload.bytes >= 0.5 * MB
            and belongs(workload)
        ]
        spreads = (spread([result.ratio(*pair) for result in chosen]) for pair in RATIOS.values())
        rows.append((kind, group, *spreads))
    print_table("From 0.5 MB up: geometric mean (range)", ("", "shapes", *RATIOS), rows)

    times = {result.workload: result.entries[0].timing.median for result in results}
    against_float32: dict[str, list[float]] = {}
    for workload, time in times.items():
        wide = replace(workload, type="float32")
        if workload.dtype.itemsize == 2 and wide in times and wide.bytes >= 10 * MB:
            against_float32.setdefault(_kind(workload), []).append(time / times[wide])
    narrow = ((kind, spread(ratios)) for kind, ratios in against_float32.items())
    print_table("From 10 MB up in float32", ("", "time / float32's"), narrow)


def draw_chart(results: Sequence[Comparison], path: Path, processor: str) -> None:
    shown = [
        result
        for result in results
        if result.workload == Workload(*(layout := (result.workload.shape, result.workload.axes)))
        and layout in cpu_shapes.FIXED
    ]
    series = {
        label: [result.ratio(peer, "floor") or math.nan for result in shown]
        for label, peer in {"l2norm": KERNEL, "fastest peer": "peer", CHAIN: CHAIN}.items()
    }
    save_bars(
        path,
        f"Float32 forward, one thread, {processor}",
        "time, in plain copies of the same bytes (shorter is faster)",
        [str(result.workload) for result in shown],
        series,
    )


def main(
    everything: Annotated[bool, typer.Option("--all", help="All types, and gradients.")] = False,
    fresh: Annotated[int, typer.Option(help="How many shapes to draw.")] = 6,
    seed: Annotated[int | None, typer.Option(help="Draw an earlier run's shapes.")] = None,
    seconds: Annotated[float, typer.Option(help="Least time per row.")] = 0.5,
    out: Annotated[Path | None, typer.Option(help="A folder for JSON and a chart.")] = None,
    fixed: Annotated[bool, typer.Option(help="Time the fixed shapes too.")] = True,
    instruction_set: instruction_sets.Option = None,
) -> None:
    instruction_sets.choose(instruction_set)
    seed = random.randrange(10**6) if seed is None else seed
    drawn = cpu_shapes.drawn(seed, fresh)
    layouts = cpu_shapes.FIXED + drawn if fixed else drawn
    kinds = itertools.product(spec.TYPES, (False, True)) if everything else [("float32", False)]
    workloads = [
        Workload(*layout, *kind, threads)
        for layout, kind, threads in itertools.product(layouts, kinds, (1, 2))
    ]
    modules = [*installed_frameworks(), "benchmarks.torch_peers"]
    # A bar that refreshes itself would run a thread beside the measurements.
    results = [
        compare(workload, modules, seconds)
        for workload in track(workloads, "Measuring", auto_refresh=False)
    ]
    results.sort(key=lambda result: _kind(result.workload))
    columns = ("", "shape @ axes", "MB", "threads", "ours, µs", "error", "best peer", "its error")
    title = "Errors: forward in ULP, gradient as a share of the contract's bound"
    print_table(title, (*columns, *RATIOS), map(_row, results))
    print_summary(results, drawn)
    hardware = instruction_sets.describe_machine(instruction_set)
    print_line(f"{machine.summary(hardware)}; seed {seed}")
    if out:
        out.mkdir(parents=True, exist_ok=True)
        record = {"machine": hardware, "seed": seed, "results": [r.to_dict() for r in results]}
        (out / "cpu.json").write_text(json.dumps(record, indent=1))
        if fixed:
            draw_chart(results, out / "cpu.png", hardware["processor"])


if __name__ == "__main__":
    typer.run(main)
