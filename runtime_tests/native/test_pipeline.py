"""The loops write by the output's address, and a task may run on into the next one's rows."""

import itertools
import math

import pytest

from runtime_tests.native import hosts
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import CAbi
from runtime_tests.parity.cases import SCALES, Case
from runtime_tests.parity.measure import assert_promise_kept

# Several blocks of rows: shorter than a vector, of a few vectors, of several runs, and in segments.
ROWS = [(700, 9), (500, 23), (300, 64), (90, 77), (70, 131), (9, 1031), (2, 33_001)]
# Tiles of whole cache lines, ragged tiles, and whole maps.
MAPS = [(2, 5, 4160), (1, 130, 1056), (2, 3, 4101), (3, 67, 37)]


def cases(type_name, shapes):
    pairs = zip(shapes, itertools.cycle(SCALES))
    unscaled = [Case(type_name, shape, (1,), "min_norm") for shape in shapes]
    return unscaled + [Case(type_name, shape, (1,), "min_norm", s or "each") for shape, s in pairs]


def test_blocks_and_tiles_keep_the_promise(instruction_set, type_name, direction):
    backend = CAbi(instruction_set, allocate=lambda like: hosts.placed(like, 16))
    assert_promise_kept(backend, cases(type_name, ROWS + MAPS), direction, ["ordinary"])


def test_the_outputs_address_does_not_change_a_bit(instruction_set, type_name, direction):
    for case in cases(type_name, ROWS + MAPS):
        dy, x, scale = values.make(case)
        # One careful row in the middle interrupts the aligned writes.
        x[len(x) // 2] = values.make(case, "huge")[1][len(x) // 2]
        results = [
            hosts.outputs(
                CAbi(instruction_set, allocate=lambda like, at=at: hosts.placed(like, at)),
                *(case, direction, dy, x, scale),
            )
            for at in (0, 8, 16, 64 - case.dtype.itemsize)
        ]
        assert all(result == results[0] for result in results), case


@pytest.mark.parametrize("order", [range, lambda count: [*range(1, count, 3), *range(count)]])
def test_the_order_of_the_tasks_does_not_change_a_bit(instruction_set, direction, order):
    """In place, so that a row that two tasks wrote would show."""

    def parallel_for(count, run):
        for index in dict.fromkeys(order(count)):
            run(index, index + 1)

    for case in cases("float32", [(30_001, 11), (3001, 131), (5, 70, 1100), (100_000, 3)]):
        dy, x, scale = values.make(case)
        expected = hosts.outputs(CAbi(instruction_set), case, direction, dy, x, scale)
        x = hosts.placed(x, 16)
        backend = CAbi(
            instruction_set,
            hosts.pool_of(parallel_for),
            allocate=lambda _, x=x: x,
        )
        assert hosts.outputs(backend, case, direction, dy, x, scale) == expected, case


@pytest.mark.parametrize("rest", [(131,), (800_001,), (1100, 37), (2800, 1000)], ids=str)
@pytest.mark.parametrize("scale", SCALES)
def test_threads_stream_what_one_thread_writes_in_place(instruction_set, rest, scale):
    """An output over its input is never streamed. Threads share the longest rows' segments."""
    case = Case("float32", (-(-(21 << 18) // math.prod(rest)), *rest), (1,), "min_norm", scale)
    _, x, weights = values.make(case)
    out = hosts.placed(x, 20)
    CAbi(instruction_set, hosts.thread_pool(2), allocate=lambda _: out).forward(case)(x, weights)
    CAbi(instruction_set, allocate=lambda _: x).forward(case)(x, weights)
    assert out.tobytes() == x.tobytes()
