"""The contract on every row of the launch table, and on what only these kernels can get wrong."""

import ctypes
import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest

from l2norm import L2NormError, native, reference, spec
from l2norm.native import cuda
from runtime_tests.cuda import emulation
from runtime_tests.cuda.calls import as_bytes
from runtime_tests.cuda.shapes import table_cases
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import problem_of
from runtime_tests.parity.cases import SCALES, Case
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept, kernel_promise

every_type = pytest.mark.parametrize("type_name", spec.TYPES)
needs_emulator = pytest.mark.skipif(bool(emulation.unavailable()), reason="nvcc is not on PATH")
# One for each layout, with rows in registers and with rows split over blocks.
LAYOUTS = [(9, 48, 1), (2, 20, 24), (2, 21, 5), (2, 66_000, 1), (1, 2100, 8), (1, 4200, 3)]


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(as_bytes(one), as_bytes(other))


def both_directions(kernels, case, dy, x, scale):
    results = [kernels.forward(case)(x, scale), *kernels.gradient(case)(dy, x, scale)]
    return [result for result in results if result is not None]


def assert_contract(kernels, case, dy, x, scale):
    y, dx, *dscale = both_directions(kernels, case, dy, x, scale)
    assert reference.forward_error(y, x, case.attributes, scale) <= kernel_promise(case, "forward")
    assert reference.gradient_error(dx, dy, x, case.attributes, scale) <= 1
    for result in dscale:
        assert reference.scale_gradient_error(result, dy, x, case.attributes, scale) <= 1


def _table_rows(cases):
    library = emulation.library()
    rows = {library.emulator_table_row(ctypes.byref(problem_of(case))) for case in cases}
    return rows, library.emulator_table_size()


@needs_emulator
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
        assert_promise_kept(kernels, cases, direction)
        return
    # The emulator has time for two kinds of value on each.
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
@pytest.mark.parametrize("shape", LAYOUTS[:3], ids=str)
def test_every_element_and_scale_at_its_own_exponent(kernels, type_name, shape):
    """x / d may underflow and dy * scale overflow on the way to a result that does neither."""
    case = Case(type_name, shape, (1,), scale="each")
    limits, rng = ml_dtypes.finfo(case.dtype), case.generator("exponents")
    low, high = limits.minexp - limits.nmant, limits.maxexp - 1
    for bounds in [(low, high), (low, low // 2), (high // 2, high), (low // 3, high // 3)]:
        x, dy, scale = (
            np.ldexp(rng.uniform(-1, 1, size), rng.integers(*span, size)).astype(case.dtype)
            for size, span in [(shape, (low, high)), (shape, bounds), (shape[1], bounds)]
        )
        assert_contract(kernels, case, dy, x, scale)
        assert_contract(kernels, case, dy, values.make(case)[1], scale)


@dataclasses.dataclass(frozen=True)
class WithEpsilon(Case):
    value: float = 0

    @property
    def attributes(self):
        return spec.Attributes(self.axes, **{self.form: self.value})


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
@pytest.mark.parametrize("shape", LAYOUTS[3:], ids=str)
def test_split_rows_that_need_care(kernels, type_name, shape):
    for direction in DIRECTIONS:
        case = Case(type_name, shape, (1,), scale="one")
        assert_promise_kept(kernels, [case], direction, ["huge", "not finite"])


def test_more_rows_than_the_workspace_holds_at_once(kernels):
    case = Case("float64", (180_000, 1, 3), (1,), "sum_epsilon", "one")
    assert_promise_kept(kernels, [case], "gradient", ["ordinary"])


def test_a_row_of_ten_million(kernels):
    assert_promise_kept(kernels, [Case("float32", (10**7,))], "forward", ["ordinary"])


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_empty_in_empty_out_and_a_zero_scale_gradient(kernels, shape):
    case = Case("float32", shape, scale="one")
    y, dx, dscale = both_directions(kernels, case, *values.make(case))
    assert (y.shape, dx.shape, dscale.tolist()) == (shape, shape, [0])


def _workspace_sizes(shapes):
    library = emulation.library()
    problems = [
        native.describe(name, shape, spec.Attributes((1,)), 1)
        for name in spec.TYPES
        for shape in shapes
    ]
    return (
        [library.l2norm_cuda_forward_workspace(problem) for problem in problems],
        [library.l2norm_cuda_backward_workspace(problem, True) for problem in problems],
    )


@needs_emulator
def test_the_workspace_does_not_grow_with_the_tensor():
    shapes = list(itertools.product([1, 999, 2**16], [3, 5000, 10**6, 2**27], [1, 7, 2**16]))
    forward, backward = emulation.run(_workspace_sizes, shapes)
    assert 0 < max(forward) <= cuda.MAX_FORWARD_WORKSPACE
    assert max(backward) <= 16 << 20


def _call_without_workspace():
    x = np.ones((1, 10**5), np.float32)
    problem = native.describe("float32", x.shape, spec.Attributes())
    pointers = x.ctypes.data, None, x.ctypes.data, None, None
    native.check(emulation.library().l2norm_cuda_forward(problem, *pointers))


@needs_emulator
def test_a_missing_workspace_is_an_error():
    with pytest.raises(L2NormError, match="needs a workspace"):
        emulation.run(_call_without_workspace)
