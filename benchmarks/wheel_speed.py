"""Times builds of libl2norm beside each other in one process, on one thread.

python -m benchmarks.wheel_speed source/lib/libl2norm.so wheel/l2norm/lib/libl2norm.so
"""

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.summary import spread
from l2norm import native, spec
from l2norm.bench import machine
from l2norm.bench.timing import time_interleaved
from l2norm.cli.output import print_line, print_table
from l2norm.native import cpu
from runtime_tests.native import hosts
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import problem_of
from runtime_tests.parity.cases import Case, Pair

# Normalised over axis 1. All fit in the cache, where code matters more than memory.
SHAPES = [(64, 384), (16, 4096), (1024, 32), (1, 128, 16, 16), (8192, 3)]
OPERATIONS = ("forward", "backward", "cosine_similarity")


def _arguments(operation: str, type_name: str, shape: tuple[int, ...]) -> list[Any]:
    case = Case(type_name, shape, (1,), "min_norm")
    dy, x, _ = values.make(case)
    # Each pointer keeps its array alive.
    dy, x, out = (hosts.placed(array, 0).ctypes.data_as(ctypes.c_void_p) for array in (dy, x, x))
    return {
        "forward": [ctypes.byref(problem_of(case)), x, None, out, None],
        "backward": [ctypes.byref(problem_of(case)), dy, x, None, out, None, None],
        "cosine_similarity": [
            *(ctypes.byref(Pair(type_name, shape, shape, (1,)).problem), dy, x, out, None)
        ],
    }[operation]


def _checked_call(library: ctypes.CDLL, name: str, *arguments: Any) -> Callable[[], object]:
    function = getattr(library, f"l2norm_cpu_{name}")
    function.restype = ctypes.c_char_p
    native.check(function(*arguments))
    return functools.partial(function, *arguments)


def main(
    reference: Annotated[Path, typer.Argument(help="The source build's library.")],
    others: Annotated[list[Path], typer.Argument(help="The libraries to compare with it.")],
    each: Annotated[bool, typer.Option(help="Print every case too.")] = False,
) -> None:
    libraries = {str(path): ctypes.CDLL(str(path.resolve())) for path in (reference, *others)}
    ratios: dict[tuple[str, str], dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    rows = []
    for instruction_set in cpu.instruction_sets():
        for library in libraries.values():
            _checked_call(library, "use_instruction_set", instruction_set.encode())
        for operation, type_name, shape in itertools.product(OPERATIONS, spec.TYPES, SHAPES):
            arguments = _arguments(operation, type_name, shape)
            calls = {
                name: _checked_call(library, operation, *arguments)
                for name, library in libraries.items()
            }
            times = time_interleaved(calls, 0)
            usual = times[str(reference)].median
            row = [instruction_set, operation, type_name, shape, f"{usual * 1e6:.1f}"]
            for path in others:
                ratio = times[str(path)].median / usual
                for group in (instruction_set, operation), ("all", "all"):
                    ratios[group][path].append(ratio)
                row.append(f"{ratio:.2f}")
            rows.append(row)
    columns = ["instruction set", "operation", "type", "shape", "reference, µs", *map(str, others)]
    if each:
        print_table("Time over the reference's", columns, rows)
    summary = [[*group, *map(spread, ratios[group].values())] for group in sorted(ratios)]
    print_table("Time over the reference's: mean and range", columns[:2] + columns[5:], summary)
    print_line(machine.summary(machine.describe()))


if __name__ == "__main__":
    typer.run(main)
