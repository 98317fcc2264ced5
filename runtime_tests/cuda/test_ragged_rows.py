"""16-bit rows that end inside a pack, and so start at every distance from a 16-byte boundary."""

import itertools

import numpy as np
import pytest

from runtime_tests.cuda import calls, emulation
from runtime_tests.cuda.test_kernels import assert_same_bits, both_directions
from runtime_tests.native import hosts
from runtime_tests.parity import values
from runtime_tests.parity.cases import Case
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept

every_type = pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
# Every size of team and every remainder, with the shortest and the longest ragged row.
LENGTHS = [65, 127, 130, 300, 1001, 1023, 1029, 4094, 4099, 16383]


@every_type
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_contract(kernels, type_name, direction):
    variety = zip(LENGTHS, itertools.cycle([None, "one"]), itertools.cycle(list(values.KINDS)[1:]))
    for length, scale, kind in variety:
        case = Case(type_name, (10 if length < 2000 else 4, length), (1,), "min_norm", scale)
        assert_promise_kept(kernels, [case], direction, ["ordinary", kind])


@every_type
@pytest.mark.parametrize(("length", "scale"), [(65, "one"), (1023, None)])
def test_a_row_ignores_its_address_and_its_neighbours(kernels, type_name, length, scale):
    case, many = (Case(type_name, (rows, length), scale=scale) for rows in (1, 24))
    dy, x, weight = values.make(case)
    alone = both_directions(kernels, case, dy, x, weight)[:2]
    for neighbour, shift in [(np.nan, 0), (3, 1)]:
        # Eight copies, since every third row of an odd length meets each alignment.
        batch = np.full((2, 24, length), neighbour, case.dtype)
        batch[0, 1::3], batch[1, 1::3] = dy, x
        results = both_directions(type(kernels)(shift), many, *batch, weight)[:2]
        for row in range(1, 24, 3):
            assert_same_bits([result[row] for result in results], alone)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [(40, 67), (9, 1001), (4, 2051)], ids=str)
def test_outputs_over_inputs(kernels, shape, direction):
    for scale, shift in [(None, 0), ("one", 3)]:
        case, backend = Case("bfloat16", shape, (1,), "min_norm", scale), type(kernels)(shift)
        dy, x, weights = hosts.with_careful_rows(case)
        operands = case, (dy if direction == "gradient" else None), x, weights
        apart, *overlaid = (
            [out for out in backend.call(*operands, over) if out is not None]
            for over in [(), *hosts.overlays(case, direction)]
        )
        for in_place in overlaid:
            assert_same_bits(in_place, apart)


class Staggered(calls.HostMemory):
    """Each tensor starts at another distance from a boundary."""

    def put(self, array, shift=None):
        self.shift = (self.shift + 3) % 8
        return super().put(array, shift)


def _run_staggered(case, shift):
    library, (dy, x, _) = emulation.library(), values.make(case)
    library.emulator_take_pack_stores()
    library.emulator_take_integer_shuffles()
    memory = calls.HostMemory() if shift is None else Staggered(shift)
    y = calls.call(library, memory, case, None, x, None)
    dx, _ = calls.call(library, memory, case, dy, x, None)
    return (y, dx), library.emulator_take_pack_stores(), library.emulator_take_integer_shuffles()


@pytest.mark.parametrize("length", [65, 1001])
def test_all_but_the_ends_go_in_packs_however_the_tensors_are_aligned(length):
    case = Case("bfloat16", (8, length))
    expected, *_ = emulation.run(_run_staggered, case, None)
    for shift in range(8):
        results, pack_stores, careful_steps = emulation.run(_run_staggered, case, shift)
        assert_same_bits(results, expected)
        assert 8 * pack_stores >= 2 * 8 * (length - 14)
        assert careful_steps == 0
