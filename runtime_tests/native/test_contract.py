"""The numerical contract on the shapes that the parity table is too small for."""

import numpy as np
import pytest

from l2norm import L2NormError, native, reference, spec
from l2norm.native import cpu
from runtime_tests.native import hosts, shapes
from runtime_tests.parity import values
from runtime_tests.parity.backends.c_abi import CAbi, poisoned_like
from runtime_tests.parity.cases import EPSILON_FORMS, Case
from runtime_tests.parity.measure import assert_promise_kept

WIDEST = CAbi(cpu.instruction_sets()[0])


def test_every_tail(instruction_set, type_name, direction):
    kinds = ["zero rows", "any magnitude"]
    assert_promise_kept(CAbi(instruction_set), shapes.every_tail(type_name), direction, kinds)


@pytest.mark.parametrize("type_name", ["float32", "float64", "bfloat16"])
def test_both_sides_of_the_safe_range(instruction_set, type_name, direction):
    """Enough rows of any magnitude to come close to every bound of the fast path."""
    cases = [
        Case(type_name, shape, (1,), form, scale)
        for shape in [(3000, 9), (3, 9, 1000)]
        for form in ["none", "min_norm", "norm_epsilon", "sum_epsilon"]
        for scale in [None, "each"]
    ]
    assert_promise_kept(CAbi(instruction_set), cases, direction, ["any magnitude"])
    assert_promise_kept(CAbi(instruction_set), cases[8:10], direction, ["zero rows", "not finite"])


@pytest.mark.parametrize("shape", [(2, 70_001), (2, 1100, 9)], ids=str)
def test_an_overflow_in_one_segment_is_not_taken_for_nan(type_name, direction, shape):
    assert_promise_kept(WIDEST, [Case(type_name, shape, (1,))], direction, ["huge"])


def test_joined_spans(instruction_set, type_name, direction):
    kinds = ["ordinary", "any magnitude"]
    assert_promise_kept(CAbi(instruction_set), shapes.joined(type_name), direction, kinds)


def test_rows_of_one_value(instruction_set, type_name, direction):
    backend = CAbi(instruction_set, hosts.thread_pool(2))
    cases = [Case(type_name, (67, 1, 3), (1,), form) for form in EPSILON_FORMS]
    cases.append(Case(type_name, (140_001, 1)))
    kinds = ["zero rows", "around the clamp", "any magnitude", "huge", "not finite"]
    assert_promise_kept(backend, cases, direction, kinds)


def test_tasks_tiles_and_segments(instruction_set, type_name, direction):
    backend = CAbi(instruction_set, hosts.thread_pool(2))
    assert_promise_kept(backend, shapes.threaded(type_name)[::2], direction, ["zero rows"])


def test_epsilons_of_any_magnitude(instruction_set, type_name, direction, monkeypatch):
    """Through the C ABI an epsilon is a float64, and may lie far outside the tensor's range."""
    rng = np.random.default_rng(0)
    for index in range(60):
        limit = 1023 if index % 3 == 0 or type_name == "float64" else 150
        sizes = np.ldexp(rng.uniform(0.5, 1, 3), rng.integers(-limit - 50, limit, 3))
        chosen = {name: float(size) for name, size in zip(spec.EPSILONS, sizes, strict=True)}
        epsilons = {name: size for name, size in chosen.items() if rng.random() < 0.5}
        monkeypatch.setitem(EPSILON_FORMS, str(epsilons), epsilons)
        case = Case(type_name, (24, 11, 1 + index % 2), (1,), str(epsilons))
        kinds = ["zero rows", "any magnitude", "huge", "subnormal"]
        assert_promise_kept(CAbi(instruction_set), [case], direction, kinds)


@pytest.mark.parametrize("kind", ["ordinary", "constant", "huge"])
def test_a_row_of_ten_million(type_name, kind):
    case = Case(type_name, (10_000_000,))
    _, x, _ = values.make(case, kind)
    # Every element shares one factor, so a slice tells as much as the whole.
    exact = reference.forward_rows(x, case.attributes)[0, 0, ::101]
    for name in cpu.instruction_sets():
        y = CAbi(name, hosts.thread_pool(2)).forward(case)(x, None)
        assert reference.ulp_error(y[::101], exact) <= reference.FORWARD_ULP[type_name]


@pytest.mark.parametrize("shape", [(1, 3_000_000), (1, 1_000_000, 3)])
def test_gradient_of_a_long_row(shape):
    assert_promise_kept(WIDEST, [Case("float32", shape, (1,))], "gradient", ["parallel"])


def test_streamed_outputs_equal_those_of_small_calls(type_name, direction):
    for case in shapes.streamed(type_name):
        piece = Case(type_name, (2, *case.shape[1:]), case.axes, case.form, case.scale)
        dy, x, scale = values.make(piece)
        large = [np.resize(tensor, case.shape) for tensor in (dy, x)]
        for name in cpu.instruction_sets():
            small = hosts.outputs(CAbi(name), piece, direction, dy, x, scale)[0]
            expected = np.resize(np.frombuffer(small, np.uint8), large[0].nbytes)
            for offset in (0, 1, 3 * case.dtype.itemsize):
                out = hosts.placed(large[0], offset)
                backend = CAbi(name, allocate=lambda _, out=out: out)
                if direction == "forward":
                    backend.forward(case)(large[1], scale)
                else:
                    backend.call(cpu.library().l2norm_cpu_backward, case, *large, scale, out, None)
                assert np.array_equal(out.reshape(-1).view(np.uint8), expected), (case, name)


@pytest.mark.parametrize("shape", [(0, 8, 3), (4, 0, 3), (4, 8, 0), (0, 0)])
@pytest.mark.parametrize("scale", [None, "one", "each"])
def test_empty_in_empty_out(type_name, shape, scale):
    case = Case(type_name, shape, (1,), scale=scale)
    x = np.empty(shape, case.dtype)
    weights = scale and np.ones(case.scale_shape, case.dtype)
    assert WIDEST.forward(case)(x, weights).shape == shape
    dx, dscale = WIDEST.gradient(case)(x, x, weights)
    assert dx.shape == shape
    assert scale is None or not dscale.astype(np.float64).any()


@pytest.mark.parametrize(
    ("type_name", "form", "x", "expected"),
    [
        ("float16", "min_norm", [0, 0], [0, 0]),
        ("float32", "none", [0, 0], [0, 0]),
        ("float16", "min_norm", [6e4, 6e4], [0.707, 0.707]),
        ("float16", "none", [300, 400], [0.6, 0.8]),
        ("float32", "none", [1e30, -1e30], [0.70710677, -0.70710677]),
        ("float32", "none", [3 * 2.0**-149, 4 * 2.0**-149], [0.6, 0.8]),
        ("float64", "none", [3 * 2.0**1021, 4 * 2.0**1021], [0.6, 0.8]),
        ("float32", "sum_epsilon", [3e-4, 4e-4], [0.26832816, 0.35777088]),
        ("float32", "none", [1, np.inf, -2], [0, np.nan, 0]),
        ("float32", "min_norm", [1, np.nan, 0], [np.nan] * 3),
    ],
)
def test_known_values(type_name, form, x, expected):
    case = Case(type_name, (len(x),), form=form)
    x, expected = np.array(x, case.dtype), np.array(expected, case.dtype)
    rounding = 2 * np.finfo(case.dtype).eps
    np.testing.assert_allclose(WIDEST.forward(case)(x, None), expected, rtol=rounding)
    np.testing.assert_allclose(reference.forward(x, case.attributes), expected, rtol=rounding)


def test_gradient_at_a_zero_row_is_dy_over_epsilon():
    dy, x = np.float32([1, -2]), np.zeros(2, np.float32)
    for form, expected in [("min_norm", dy / 1e-12), ("norm_epsilon", dy / 1e-6), ("none", 0)]:
        dx, _ = WIDEST.gradient(Case("float32", (2,), form=form))(dy, x, None)
        np.testing.assert_allclose(dx, expected, rtol=3e-7)


@pytest.mark.parametrize("min_norm", np.float32([1e-3, 0.1, 0.3, 0.7, 1.1, 5]).tolist())
@pytest.mark.parametrize("length", [1, 2])
def test_a_norm_equal_to_min_norm_is_not_clamped(min_norm, length):
    """As in PyTorch. The float32 square of these rounds up for some and down for others."""
    dy = np.float32([[1, 0], [1, 0]])
    x = np.float32([[min_norm, 0], [np.nextafter(np.float32(min_norm), np.float32(0)), 0]])
    dy, x = dy[:, :length].copy(), x[:, :length].copy()
    dx = poisoned_like(x)
    problem = native.describe("float32", x.shape, spec.Attributes(min_norm=min_norm))
    pointers = (tensor.ctypes.data for tensor in (dy, x))
    native.check(
        cpu.library().l2norm_cpu_backward(problem, *pointers, None, dx.ctypes.data, None, None)
    )
    np.testing.assert_allclose(dx[:, 0] * min_norm, [0, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("type", 7, "type must be"),
        ("length", -1, "negative"),
        ("outer", 2**62, "64 bits"),
        ("scale_count", 3, "scale must hold"),
        ("scale_count", 1, "scale is null"),
        ("min_norm", -1.0, "min_norm"),
        ("sum_epsilon", np.nan, "sum_epsilon"),
        ("norm_epsilon", np.inf, "norm_epsilon"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(field, value, cause):
    x, y = np.ones((2, 2, 4), np.float32)
    problem = native.describe("float32", x.shape, spec.Attributes())
    setattr(problem, field, value)
    with pytest.raises(L2NormError, match=cause):
        native.check(
            cpu.library().l2norm_cpu_forward(problem, x.ctypes.data, None, y.ctypes.data, None)
        )


def test_bad_pointers_and_instruction_sets_are_refused():
    x = np.ones(16, np.float32).ctypes.data
    forward = cpu.library().l2norm_cpu_forward
    problem = native.describe("float32", (4,), spec.Attributes())
    assert b"null" in forward(None, x, None, x, None)
    assert b"null" in forward(problem, None, None, x, None)
    with pytest.raises(L2NormError, match="cannot run"):
        cpu.use_instruction_set("mmx")
