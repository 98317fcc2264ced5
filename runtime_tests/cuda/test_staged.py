"""Tiles in shared memory, which start and end at every distance from a 16-byte boundary."""

import itertools

import numpy as np
import pytest

from l2norm import spec
from runtime_tests.cuda import calls, emulation
from runtime_tests.cuda.test_kernels import assert_same_bits
from runtime_tests.native import hosts
from runtime_tests.parity import values
from runtime_tests.parity.backends.cuda import Emulated
from runtime_tests.parity.cases import SCALES, Case
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept, both_directions

every_type = pytest.mark.parametrize("type_name", spec.TYPES)
# Each has more than one tile, and leaves its last tile part full.
SHAPES = {
    "a thread takes several rows": (12_001, 3, 1),
    "a team takes a row": (41, 1001, 1),
    "a cluster takes a row": (2, 40_001, 1),
    "a thread takes several maps": (4001, 3, 3),
    "a block takes several maps": (201, 33, 7),
    "a cluster takes a map": (2, 801, 49),
    "a thread takes several columns": (1, 3, 12_001),
    "a block takes a strip": (2, 101, 419),
    "a cluster takes a strip": (1, 300, 419),
    "whole packs that the registers would read twice": (1, 520, 264),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def assert_contract_on_each_shape(backend, type_name, direction):
    kinds = itertools.cycle(list(values.KINDS)[::-1])
    for shape, scale, kind in zip(SHAPES.values(), itertools.cycle(SCALES), kinds):
        case = Case(type_name, shape, (1,), "min_norm", scale)
        assert_promise_kept(backend, [case], direction, ["ordinary", kind])


@every_type
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_contract(kernels, type_name, direction):
    assert_contract_on_each_shape(kernels, type_name, direction)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_gpu_with_little_shared_memory_and_no_clusters(direction):
    assert_contract_on_each_shape(Emulated(gpu=emulation.T4), "float16", direction)


@pytest.mark.parametrize("type_name", ["float32", "bfloat16"])
@pytest.mark.parametrize("extents", [(65, 1), (1023, 1), (33, 7), (9, 419)], ids=str)
def test_a_map_ignores_its_address_and_its_neighbours(kernels, type_name, extents):
    case, many = (Case(type_name, (maps, *extents), (1,), scale="one") for maps in (1, 24))
    dy, x, weight = values.make(case)
    alone = both_directions(kernels, case, dy, x, weight)[:2]
    for neighbour, shift in [(np.nan, 0), (3, 1)]:
        # Eight copies, since every third map of an odd size meets each alignment.
        batch = np.full((2, *many.shape), neighbour, case.dtype)
        batch[0, 1::3], batch[1, 1::3] = dy, x
        results = both_directions(type(kernels)(shift), many, *batch, weight)[:2]
        for index in range(1, 24, 3):
            assert_same_bits([result[index] for result in results], alone)


@every_shape
@pytest.mark.parametrize("type_name", ["float32", "bfloat16"])
def test_outputs_over_inputs(kernels, type_name, shape):
    case, backend = Case(type_name, shape, (1,), "min_norm", "each"), type(kernels)(shift=3)
    dy, x, scale = hosts.with_careful_rows(case)
    assert_same_bits(*([backend.call(case, None, x, scale, over)] for over in [(), ("x",)]))
    assert_same_bits(*(backend.call(case, dy, x, scale, over) for over in [(), ("dy", "scale")]))


@pytest.mark.parametrize("shape", [(3, 2, 200_001), (180_000, 1, 3)], ids=str)
def test_more_rows_than_the_workspace_holds_at_once(kernels, shape):
    case = Case("float64", shape, (1,), "sum_epsilon", "one")
    assert_promise_kept(kernels, [case], "gradient", ["ordinary"])


class Staggered(calls.HostMemory):
    """Each tensor starts at another distance from a boundary."""

    def put(self, array, shift=None):
        self.shift = (self.shift + 3) % 8
        return super().put(array, shift)


def _run(case, memory):
    library, (dy, x, _) = emulation.library(), values.make(case)
    library.emulator_take_pack_stores()
    library.emulator_take_careful_threads()
    y = calls.call(library, memory, case, None, x, None)
    pack_stores = library.emulator_take_pack_stores()
    dx, _ = calls.call(library, memory, case, dy, x, None)
    return (y, dx), pack_stores, library.emulator_take_careful_threads()


@every_shape
def test_most_of_a_16_bit_y_goes_in_packs_and_nothing_depends_on_alignment(shape):
    case = Case("bfloat16", shape, (1,))
    (y, dx), pack_stores, careful_threads = emulation.run(_run, case, calls.HostMemory(5))
    assert 8 * pack_stores >= 0.75 * y.size
    assert careful_threads == 0
    assert_same_bits(emulation.run(_run, case, Staggered())[0], (y, dx))
