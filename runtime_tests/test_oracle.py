"""The float64 oracle against Python's decimals, which have any precision and range."""

import decimal
import operator
from decimal import Decimal

import numpy as np
import pytest

from l2norm import reference, spec
from l2norm.errors import L2NormError
from l2norm.wide import Wide
from runtime_tests.parity import values
from runtime_tests.parity.cases import EPSILON_FORMS, Case

PRECISION = Decimal(2) ** -72
FINITE_KINDS = [kind for kind in values.KINDS if kind != "not finite"]

decimals = np.frompyfunc(Decimal, 1, 1)


@pytest.fixture(autouse=True)
def many_digits():
    with decimal.localcontext(decimal.Context(prec=80)), np.errstate(all="ignore"):
        yield


def value_of(wide):
    exponents = np.where(wide.high == 0, 0, wide.exponent).astype(object)
    return (decimals(wide.high) + decimals(wide.low)) * Decimal(2) ** exponents


def random_numbers(seed, spread, shape=(300,)):
    rng = np.random.default_rng(seed)
    high, exponent = np.frexp(rng.standard_normal(shape))
    low = rng.uniform(-1, 1, shape) * 2.0**-54
    return Wide(high, low, exponent + rng.integers(-spread, spread + 1, shape, np.int32))


@pytest.mark.parametrize("spread", [0, 60, 5000])
def test_wide_arithmetic_has_72_bits_at_any_magnitude(spread):
    a, b = random_numbers(0, spread), random_numbers(1, spread)
    exact_a, exact_b = value_of(a), value_of(b)
    for operation in (
        *(operator.add, operator.sub, operator.mul, operator.truediv, np.maximum),
        lambda a, b: np.sqrt(abs(a)),
        lambda a, b: 0 * a + b,
    ):
        assert abs(value_of(operation(a, b)) / operation(exact_a, exact_b) - 1).max() < PRECISION
    assert np.array_equal(a < b, exact_a < exact_b)
    assert (a == a).all()
    assert not (a == Wide(a.high, a.low / 2, a.exponent)).any()

    rows = random_numbers(2, spread, (3, 2000))
    terms = value_of(rows)
    assert (abs(value_of(rows.sum(1)) - terms.sum(1)) < PRECISION * abs(terms).sum(1)).all()


def test_wide_arithmetic_treats_zero_infinity_and_nan_as_float64_does():
    a, b = np.meshgrid(*[[0, 1.5, -3, np.inf, -np.inf, np.nan]] * 2)
    for operation in (
        *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.less, np.equal),
        lambda a, b: np.sqrt(a),
        lambda a, b: (a * b)[:, :4].sum(1),
    ):
        np.testing.assert_array_equal(np.asarray(operation(Wide.of(a), b)), operation(a, b))


class Exact:
    """The contract's formulas, for rows along the last axis."""

    def __init__(self, x, attributes):
        sum_epsilon, self.min_norm, norm_epsilon = map(Decimal, attributes.epsilons)
        self.x = decimals(x)
        self.n = np.sqrt((self.x**2).sum(1, keepdims=True) + sum_epsilon)
        self.d = np.maximum(self.n, self.min_norm) + norm_epsilon
        self.y = self.x * reciprocal(self.d)

    def gradient(self, dy):
        along = (dy * self.x).sum(1, keepdims=True) * reciprocal(self.n)
        return (dy - self.y * along * (self.n >= self.min_norm)) * reciprocal(self.d)


reciprocal = np.frompyfunc(lambda value: 1 / value if value else value, 1, 1)


def norms(rows):
    return np.sqrt((rows**2).sum(1, keepdims=True))


def slightly_off(exact):
    """The nearest finite float64, moved by two ULP, and its distance from the exact value."""
    actual = exact.astype(float).clip(-1e308, 1e308)
    actual += 2 * np.spacing(actual)
    return actual, abs(decimals(actual) - exact)


@pytest.mark.parametrize("form", EPSILON_FORMS)
@pytest.mark.parametrize("kind", FINITE_KINDS)
def test_the_oracle_measures_float64_errors_to_a_ten_thousandth(form, kind):
    case = Case("float64", (6, 9), form=form, scale="each")
    (dy, x, scale), attributes = values.make(case, kind), case.attributes
    exact, upstream = Exact(x, attributes), decimals(dy) * decimals(scale)
    roundoff, step, normal = (Decimal(2) ** exponent for exponent in (-53, -1074, -1022))

    def agrees(measured, expected):
        return measured == pytest.approx(float(expected.max()), rel=1e-4, abs=1e-4)

    y, distance = slightly_off(exact.y)
    ulp = decimals(np.spacing(abs(exact.y.astype(float))))
    assert agrees(reference.forward_error(y, x, attributes), distance / ulp)

    dx, distance = slightly_off(exact.gradient(upstream))
    bound = reference.GRADIENT_ROUNDOFFS * roundoff * norms(upstream) * reciprocal(exact.d)
    for row in np.flatnonzero(bound):
        share = norms(np.maximum(distance[[row]] - step, Decimal(0))) / bound[row]
        rows = (tensor[[row]] for tensor in (dx, dy, x))
        assert agrees(reference.gradient_error(*rows, attributes, scale), share)

    terms = decimals(dy) * exact.y
    dscale, distance = slightly_off(terms.sum(0))
    size = (abs(terms) + (abs(decimals(dy)) + 1) * normal).sum(0)
    share = (distance - step) / (reference.GRADIENT_ROUNDOFFS * roundoff * size)
    assert agrees(reference.scale_gradient_error(dscale, dy, x, attributes, scale), share)

    c, distance = slightly_off((exact.y * Exact(dy, attributes).y).sum(1))
    share = distance / (reference.COSINE_ROUNDOFFS * roundoff)
    assert agrees(reference.cosine_error(c, x, dy, attributes), share)


@pytest.mark.parametrize("types", [("f8", "f8"), ("f4", "f4"), ("f4", "i1"), ("u1", "f8")])
def test_all_pairs_are_the_cosines_of_a_broadcast(types):
    rng = np.random.default_rng(0)
    a, b = (
        rng.uniform(0, 100, shape).astype(dtype)
        for shape, dtype in zip([(2, 1, 3, 5), (4, 6, 5)], types, strict=True)
    )
    a[0, 0, 1] = 0
    attributes = spec.Attributes(norm_epsilon=0.5)
    pairs = reference.pairwise_cosine_similarity(a, b, attributes, 9000)
    broadcast = reference.cosine_similarity(a[..., None, :], b[:, None], attributes, 9000)
    assert pairs.shape == (2, 4, 3, 6)
    np.testing.assert_allclose(pairs, broadcast, rtol=1e-14)
    assert reference.pairwise_cosine_error(pairs.astype("f4"), a, b, attributes, 9000) <= 1
    assert reference.pairwise_cosine_error(pairs.astype("f4") + 2e-6, a, b, attributes, 9000) > 1


def test_a_cosine_has_the_type_of_its_wider_input():
    number = spec.COSINE_INPUT_TYPES
    for wide, narrow in [("float32", "int8"), ("float16", "uint8"), ("float64", "bfloat16")]:
        assert spec.cosine_type(number[wide], number[narrow]) == number[wide]
        assert spec.cosine_type(number[narrow], number[wide]) == number[wide]
        assert spec.is_widening(number[narrow], number[wide])
        assert not spec.is_widening(number[wide], number[narrow])
    assert not spec.is_widening(number["bfloat16"], number["float16"])
    with pytest.raises(L2NormError, match="not both integers"):
        spec.cosine_type(number["int8"], number["uint8"])
