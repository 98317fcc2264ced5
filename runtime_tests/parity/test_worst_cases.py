"""Rows that random values never give, built against each kernel's way of summing and scaling."""

import ml_dtypes
import numpy as np
import pytest

from l2norm import reference, spec
from runtime_tests.parity.backends import c_abi
from runtime_tests.parity.backends.cuda import Cuda, Emulated
from runtime_tests.parity.cases import Case
from runtime_tests.parity.measure import assert_contract, kernel_promise

# A row's length and inner extent, and where the terms lie that are added to its first one in turn.
ADDED_TO_THE_FIRST = [
    (8, 1000, [2, 4, 6, 1]),
    (9, 1, [2, 4, 6, 1]),
    (16, 1, [2, 1, 4, 8]),
    (16, 1, [4, 8, 1, 2]),
    (32, 1, [8, 16, 1, 2]),
    (64, 1, [16, 32, 1, 2]),
    (260, 1, [16, 32, 48, 8]),
    (260, 1, [32, 64, 96, 16]),
]


class BothEpsilons(Case):
    attributes = spec.Attributes((1,), float(np.float32(1e-12)), 0, float(np.float32(1e-9)))


@pytest.fixture(
    params=[*c_abi.BACKENDS, Emulated(), pytest.param(Cuda(), marks=pytest.mark.gpu)],
    ids=lambda backend: backend.name,
)
def kernels(request):
    if reason := request.param.unavailable():
        pytest.skip(reason)
    return request.param


def with_squares_that_round_down(values, count):
    return values[np.argsort(values * values - values.astype(np.float64) ** 2)[:count]]


def assert_forward_bound(kernels, case, rows):
    outer, length, inner = case.extents
    x = rows.reshape(outer, inner, length).transpose(0, 2, 1).astype(case.dtype, order="C")
    error = reference.forward_error(kernels.forward(case)(x, None), x, case.attributes)
    assert error <= kernel_promise(case, "forward")


@pytest.mark.parametrize(("length", "inner", "places"), ADDED_TO_THE_FIRST, ids=str)
def test_every_float32_addition_rounds_down(kernels, length, inner, places):
    count, half_step = 3000, 2.0**-23
    case = Case("float32", (count // inner, length, inner), (1,), "none")
    rng, rows = case.generator("rounding"), np.zeros((count, length), np.float32)
    rows[:, 0] = with_squares_that_round_down(
        np.float32(np.sqrt(2) * rng.uniform(1, 1.01, 50 * count)), count
    )
    rows[:, places] = np.sqrt(0.998 * half_step)
    rows[:, places[0]] = np.sqrt((2 * rng.integers(1, 4, count) + 0.998) * half_step)
    # This y lies just under a power of two, and a result past it rounds in steps twice as large.
    norms = np.linalg.norm(rows.astype(np.float64), axis=1)
    rows[:, -1] = norms * (1 - rng.uniform(1, 3.5, count) * 2.0**-24) * 2.0**-30
    assert_forward_bound(kernels, case, rows)


def test_every_float64_addition_across_lanes_rounds_down(kernels):
    case = BothEpsilons("float64", (1, 64, 1), (1,))
    row = np.zeros(64)
    row[[0, 63]], row[[1, 2, 4, 8, 16]] = (1.00724702, 8.736475267186326e-19), 1.05378e-8
    assert_forward_bound(kernels, case, row)


@pytest.mark.parametrize("type_name", spec.TYPES)
@pytest.mark.parametrize("shape", [(9, 48, 1), (2, 20, 24), (2, 21, 5)], ids=str)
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
        for exponent in (-high // 4, 0, high // 4):
            moderate = np.ldexp(rng.standard_normal(shape), exponent).astype(case.dtype)
            assert_contract(kernels, case, dy, moderate, scale)


def test_a_huge_dy_whose_scale_is_zero_does_not_drown_the_others(kernels):
    case = Case("float64", (2,), form="none", scale="each")
    dy, x, scale = np.array([[1e300, 1e-100], [3e-200, 4e-200], [0, 1]])
    dx, _ = kernels.gradient(case)(dy, x, scale)
    np.testing.assert_allclose(dx, [-9.6e98, 7.2e98], rtol=1e-14)
