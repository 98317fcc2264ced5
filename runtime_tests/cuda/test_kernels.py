"""The contract on every row of the launch table, and on what only these kernels can get wrong."""

import ctypes
import dataclasses
import itertools
import math
import mmap

import numpy as np
import pytest

from l2norm import L2NormError, native, reference, spec
from runtime_tests.cuda import calls, emulation
from runtime_tests.cuda.shapes import WithEpsilon, table_cases
from runtime_tests.native import hosts
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import problem_of
from runtime_tests.parity.backends.cuda import Emulated
from runtime_tests.parity.cases import EPSILON_FORMS, SCALES, Case
from runtime_tests.parity.measure import (
    DIRECTIONS,
    assert_contract,
    assert_promise_kept,
    both_directions,
)

every_type = pytest.mark.parametrize("type_name", spec.TYPES)
# In registers along and across rows, staged by a block and by a cluster, and split over blocks.
SHORT = [(9, 48, 1), (2, 20, 24), (2, 21, 5)]
LONG = [(1, 4200, 3), (2, 66_000, 1), (1, 2100, 8)]
LAYOUTS = SHORT + LONG


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(calls.as_bytes(one), calls.as_bytes(other))


def _table_rows(cases):
    library = emulation.library()
    rows = {library.emulator_table_row(ctypes.byref(problem_of(case))) for case in cases}
    return rows, library.emulator_table_size()


@every_type
def test_the_cases_reach_every_row_of_the_launch_table(type_name):
    rows, size = emulation.run(_table_rows, table_cases(type_name))
    assert rows == set(range(size))


@every_type
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_row_of_the_launch_table(kernels, type_name, direction):
    cases = table_cases(type_name)
    if "gpu" in kernels.markers:
        cases = [dataclasses.replace(case, scale=scale) for case in cases for scale in SCALES]
    else:
        kernels = Emulated(gpu=emulation.NO_STAGING)
    for case, kind in zip(cases, itertools.cycle(list(values.KINDS)[1:])):
        assert_promise_kept(kernels, [case], direction, ["ordinary", kind])


@pytest.mark.parametrize("type_name", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
def test_bits_depend_on_neither_alignment_nor_thread_order(kernels, type_name, shape):
    case = Case(type_name, shape, (1,), "min_norm", "each")
    operands = values.make(case)
    assert_same_bits(
        both_directions(kernels, case, *operands),
        both_directions(type(kernels)(shift=1), case, *operands),
    )


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [*LAYOUTS, (3, 12_000, 1), (1, 100, 1)], ids=str)
def test_outputs_over_inputs(kernels, shape, direction):
    for type_name, scale, shift in [("float32", "each", 0), ("bfloat16", None, 1)]:
        case, backend = Case(type_name, shape, (1,), "min_norm", scale), type(kernels)(shift)
        dy, x, weights = hosts.with_careful_rows(case)
        operands = case, (dy if direction == "gradient" else None), x, weights
        results = [backend.call(*operands, over) for over in [(), *hosts.overlays(case, direction)]]
        flat = [[out] if direction == "forward" else out[: 1 + bool(scale)] for out in results]
        for in_place in flat[1:]:
            assert_same_bits(in_place, flat[0])


def _forward_at(x_offset, y_offset):
    start = (memory := np.ones(64, np.float32)).ctypes.data
    problem = native.describe("float32", memory[:8].shape, spec.Attributes())
    pointers = start + x_offset, None, start + y_offset, None, None
    native.check(emulation.library().l2norm_cuda_forward(problem, *pointers))


def test_a_partial_overlap_and_an_odd_address_are_refused():
    emulation.run(_forward_at, 0, 32)
    for offsets, cause in {(0, 28): "overlaps", (28, 0): "overlaps", (1, 64): "aligned"}.items():
        with pytest.raises(L2NormError, match=cause):
            emulation.run(_forward_at, *offsets)


@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
def test_a_row_ignores_its_neighbours(kernels, shape):
    case = Case("float32", shape, (1,))
    dy, x, _ = values.make(case)
    among_others = both_directions(kernels, case, dy, x, None)
    dy, x = dy[-1:].copy(), x[-1:].copy()
    x[:, :, 1::3], x[:, :, 2::3] = np.nan, 1e38
    alone = both_directions(kernels, Case("float32", x.shape, (1,)), dy, x, None)
    assert_same_bits(*([r[-1, :, 0].copy() for r in results] for results in (among_others, alone)))


@every_type
@pytest.mark.parametrize("name", spec.EPSILONS)
def test_epsilons_beyond_the_range_of_the_type(kernels, type_name, name):
    for value, direction in itertools.product([5e-324, 1e-50, 1e50, 1e308], DIRECTIONS):
        case = WithEpsilon(type_name, (8, 12), (1,), name, "each", value)
        assert_promise_kept(kernels, [case], direction, ["zero rows", "any magnitude"])


def test_unit_rows_fall_on_the_right_side_of_a_clamp_at_one(kernels):
    case = WithEpsilon("float32", (200, 24), (1,), "min_norm", None, 1.0)
    dy, x, _ = values.make(case)
    assert_contract(kernels, case, dy, x / np.linalg.norm(x, axis=1, keepdims=True), None)


@pytest.mark.parametrize("type_name", ["float32", "float64"])
@pytest.mark.parametrize("shape", LONG, ids=str)
def test_long_rows_that_need_care(kernels, type_name, shape):
    for direction in DIRECTIONS:
        case = Case(type_name, shape, (1,), scale="one")
        assert_promise_kept(kernels, [case], direction, ["huge", "not finite"])


def _takes_the_careful_path(case, kind):
    library, (dy, x, scale) = emulation.library(), values.make(case, kind)
    library.emulator_take_careful_threads()
    for upstream in (None, dy):
        calls.call(library, calls.HostMemory(), case, upstream, x, scale)
    return library.emulator_take_careful_threads() > 0


@every_type
def test_everyday_values_stay_on_the_fast_path(type_name):
    """The careful path is right on any input, so it would hide both a fault and a slowdown."""
    variety = zip(itertools.cycle(EPSILON_FORMS), itertools.cycle(SCALES))
    for shape, kind in itertools.product(LAYOUTS, ["ordinary", "zero rows"]):
        case = Case(type_name, shape, (1,), *next(variety))
        assert not emulation.run(_takes_the_careful_path, case, kind), (case, kind)
    assert emulation.run(_takes_the_careful_path, case, "not finite")


def test_more_rows_than_the_workspace_holds_at_once(kernels):
    case = Case("float64", (270_000, 1, 2), (1,), "sum_epsilon", "one")
    assert_promise_kept(kernels, [case], "gradient", ["ordinary"])


def test_a_row_of_ten_million(kernels):
    assert_promise_kept(kernels, [Case("float32", (10**7,))], "forward", ["ordinary"])


def _last_row_of_huge_tensor(shape, row):
    """Only the last block runs, so only a few pages of the mappings ever exist."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    x, y = (np.ndarray(shape, row.dtype, mmap.mmap(-1, 2 * math.prod(shape), flags)) for _ in "xy")
    x[-1, :, -1] = row
    library, problem = emulation.library(), native.describe("float16", shape, spec.Attributes((1,)))
    library.emulator_reverse(True)
    library.emulator_limit_blocks(1)
    error = library.l2norm_cuda_forward(problem, x.ctypes.data, None, y.ctypes.data, None, None)
    library.emulator_limit_blocks(-1)
    native.check(error)
    return y[-1, :, -1].copy()


@pytest.mark.parametrize(
    "shape", [(2**32 + 3, 2, 1), (1, 3, 2**31 + 8), (2, 3, 2**30 + 1)], ids=str
)
def test_offsets_past_32_bits(shape):
    row = np.arange(1, shape[1] + 1, dtype=np.float16)
    result = emulation.run(_last_row_of_huge_tensor, shape, row)
    assert reference.forward_error(result, row, spec.Attributes()) <= 1


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_empty_in_empty_out_and_a_zero_scale_gradient(kernels, shape):
    case = Case("float32", shape, scale="one")
    y, dx, dscale = both_directions(kernels, case, *values.make(case))
    assert (y.shape, dx.shape, dscale.tolist()) == (shape, shape, [0])


def _workspace_sizes(type_name, shapes):
    """For each shape, without and with dscale: what it needs, and the bound for smaller ones."""
    library, sizes = emulation.library(), {}
    for shape in shapes:
        problem = native.describe(type_name, shape, spec.Attributes((1,)), 1)
        needed = library.l2norm_cuda_backward_workspace
        sizes[shape] = np.array(
            [
                [
                    max(library.l2norm_cuda_forward_workspace(problem), needed(problem, False)),
                    needed(problem, True),
                ],
                [library.l2norm_cuda_workspace_bound(problem, flag) for flag in (False, True)],
            ]
        )
    return sizes


@every_type
def test_the_workspace_is_bounded_whatever_the_shape(type_name):
    shapes = list(itertools.product([1, 2**16], [3, 1500, 5000, 10**6, 2**27], [1, 7, 2**16]))
    sizes = emulation.run(_workspace_sizes, type_name, shapes)
    for small, large in itertools.product(shapes, shapes):
        if np.less_equal(small, large).all():
            assert (sizes[small][0] <= sizes[large][1]).all()
    assert (sizes[max(shapes)][1] <= [8 << 20, 13 << 20]).all()
    assert sizes[2**16, 5000, 1][1][0] == 0


def _call_without_workspace():
    x = np.ones((1, 10**5), np.float32)
    problem = native.describe("float32", x.shape, spec.Attributes())
    pointers = x.ctypes.data, None, x.ctypes.data, None, None
    native.check(emulation.library().l2norm_cuda_forward(problem, *pointers))


def test_a_missing_workspace_is_an_error():
    with pytest.raises(L2NormError, match="needs a workspace"):
        emulation.run(_call_without_workspace)


def _check_device(capability, driver_age):
    library = emulation.library(emulation.Gpu(capability, driver_age))
    native.check(library.l2norm_cuda_check_device())


def test_a_gpu_needs_machine_code_or_a_driver_that_can_compile_the_ptx():
    for gpu in [(75, 1), (86, 1), (90, 1), (100, 0), (110, 1), (120, -1)]:
        emulation.run(_check_device, *gpu)
    causes = {(70, 0): "not built for", (87, 0): "not built for", (120, 1): "driver is too old"}
    for gpu, cause in causes.items():
        with pytest.raises(L2NormError, match=cause):
            emulation.run(_check_device, *gpu)
