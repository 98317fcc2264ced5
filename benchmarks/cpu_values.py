"""Times unusual values and very short rows beside ordinary ones, on one thread.

python -m benchmarks.cpu_values [--float64]
"""

import math
from collections.abc import Callable
from dataclasses import replace

import typer

from benchmarks import instruction_set as instruction_sets
from l2norm.bench import machine
from l2norm.bench.comparison import checked_error
from l2norm.bench.peer import KERNEL
from l2norm.bench.peers import onnxruntime as onnxruntime_peers
from l2norm.bench.timing import time_interleaved
from l2norm.bench.workload import Buffers, Workload
from l2norm.cli.output import print_line, print_table

# What x and dy are multiplied by.
Factors = tuple[float, float]
ORDINARY = 1.0, 1.0
VALUES = {
    "float32": {
        "x of 1e-13": (1e-13, 1),
        "x of 1e11": (1e11, 1),
        "x of 1e-30": (1e-30, 1),
        "x of 1e30": (1e30, 1),
        "dy of 1e-28": (1, 1e-28),  # a converged cosine head
        "subnormal dy": (1, 1e-40),
    },
    "float64": {"x of 1e-200": (1e-200, 1), "x of 1e200": (1e200, 1), "subnormal dy": (1, 1e-315)},
}
IN_EVERY_TYPE = {
    "x of NaN": (math.nan, 1),
    "zero x": (0, 1),
    "dy of NaN": (1, math.nan),
    "zero dy": (1, 0),
}
# All hold about 4 MB in float32. The short rows are compared with the first shape.
SHAPES = [(2048, 512), (32768, 32), (8, 128, 32, 32)]
SHORT_ROWS = [(1 << 20, 1), (349_525, 3), (174_763, 3, 2), (8192, 64, 2)]


def _calls(workload: Workload, factors: Factors) -> tuple[Callable[[], object], ...]:
    """Our node in ONNX Runtime, checked, and eager PyTorch."""
    # Only now: PyTorch chooses its instruction set as it loads.
    from l2norm.bench.peers import torch as torch_peers

    buffers = Buffers(workload)
    for name, array in buffers.inputs.items():
        array *= factors[name == "dY"]
    ours = next(onnxruntime_peers.peers(workload, buffers))
    checked_error(ours, workload, buffers)
    # The closure keeps the buffers alive, since ONNX Runtime holds only their addresses.
    return lambda _=buffers: ours.run(), next(torch_peers.peers(workload, buffers)).run


def _row(name: str, workload: Workload, factors: Factors, usual: Workload) -> list[object]:
    ours, pytorch = _calls(workload, factors)
    calls = {KERNEL: ours, "PyTorch": pytorch, "usual": _calls(usual, ORDINARY)[0]}
    times = {peer: timing.median for peer, timing in time_interleaved(calls, 0.1).items()}
    return [
        *("gradient" if workload.gradient else "forward", workload, name),
        f"{times[KERNEL] * 1e6:.0f}",
        f"{times[KERNEL] / times['usual']:.2f}",
        f"{times['PyTorch'] / times[KERNEL]:.2f}",
    ]


def main(instruction_set: instruction_sets.Option = None, float64: bool = False) -> None:
    instruction_sets.choose(instruction_set)
    type_name = "float64" if float64 else "float32"
    rows = []
    for gradient in (False, True):
        workloads = [Workload(shape, (1,), type_name, gradient) for shape in SHAPES]
        rows += [
            _row(name, workload, factors, workload)
            for workload in workloads
            for name, factors in (VALUES[type_name] | IN_EVERY_TYPE).items()
            if gradient or factors[1] == 1
        ]
        rows += [
            _row("ordinary", replace(workloads[0], shape=shape), ORDINARY, workloads[0])
            for shape in SHORT_ROWS
        ]
    columns = ("", "shape @ axes", "values", "ours, µs", "ours / usual", "PyTorch / ours")
    print_table("Unusual values and short rows", columns, rows)
    print_line(machine.summary(instruction_sets.describe_machine(instruction_set)))


if __name__ == "__main__":
    typer.run(main)
