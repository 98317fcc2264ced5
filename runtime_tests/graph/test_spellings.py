"""Chains that must become one node, and near misses that must stay."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import l2norm
from l2norm import spec
from l2norm.graph import fuse_model
from l2norm.spec import Attributes
from runtime_tests.graph.support import NORM, SUM, fuse_checked, op_types, parse, run

PLAIN, CHANNEL, TWO_AXES = Attributes(), Attributes((1,)), Attributes((-2, -1))
CLAMPED, ADDED = Attributes(min_norm=0.25), Attributes(norm_epsilon=0.25)
INSIDE, CLAMPED_INSIDE = Attributes(sum_epsilon=0.25), Attributes(min_norm=0.5)
DROPPED = "n = ReduceL2<axes=[-1], keepdims=0>(x)"
INVERSE = f"{DROPPED} r = Reciprocal(n)"
DIVIDE = "y = Div(x, d)"
INVERT = "r = Reciprocal(d) y = Mul(r, x)"

SPELLINGS = {
    "bare": (f"{NORM} y = Div(x, n)", PLAIN),
    "lp_normalization": ("y = LpNormalization<axis=1>(x)", CHANNEL),
    "sum_square": (f"s = ReduceSumSquare<axes=[2]>(x) d = Sqrt(s) {DIVIDE}", PLAIN),
    "negative_power": (f"{SUM} r = Pow(s, minus_half) y = Mul(x, r)", PLAIN),
    "one_over": (f"{NORM} r = Div(one, n) y = Mul(x, r)", PLAIN),
    "root_of_inverse": (f"{SUM} i = Reciprocal(s) r = Sqrt(i) y = Mul(x, r)", PLAIN),
    "norm_over_sum": (f"{NORM} s = Mul(n, n) r = Div(n, s) y = Mul(x, r)", PLAIN),
    "tf2onnx": (f"{SUM} m = Max(s, eps) d = Sqrt(m) {INVERT}", CLAMPED_INSIDE),
    "tf2onnx_norm": (
        f"{SUM} m = Max(s, eps) n = Sqrt(m) c = Equal(s, zero) k = Not(c) f = Cast<to=1>(k) "
        "a = Mul(n, f) t = Cast<to=1>(c) h = Shape(m) z = ConstantOfShape(h) o = Mul(t, z) "
        f"d = Add(o, a) {DIVIDE}",
        CLAMPED_INSIDE,
    ),
    "plus_is_zero": (f"{NORM} c = Equal(n, zero) t = Cast<to=1>(c) d = Add(n, t) {DIVIDE}", PLAIN),
    "keras3": (
        f"{SUM} n = Sqrt(s) i = Reciprocal(n) r = Min(i, four) y = Mul(x, r)",
        CLAMPED,
    ),
    "paddle": (
        "a = Abs(x) q = Pow(a, two) s = ReduceSum(q, last) n = Pow(s, half) "
        f"d = Max(n, eps1) {DIVIDE}",
        CLAMPED,
    ),
    "clip": (f"{NORM} d = Clip(n, eps) {DIVIDE}", CLAMPED),
    "clip_to_largest": (
        f"{NORM} top = Constant<value_float=3.4028235e38>() d = Clip(n, eps, top) {DIVIDE}",
        CLAMPED,
    ),
    "epsilon_first": (f"{NORM} d = Add(eps, n) {DIVIDE}", ADDED),
    "sum_node": (f"{NORM} d = Sum(n, eps) {DIVIDE}", ADDED),
    "squared_norm_plus": (f"{NORM} s = Pow(n, two) t = Add(s, eps) d = Sqrt(t) {DIVIDE}", INSIDE),
    "epsilon_on_each_square": (
        f"q = Mul(x, x) p = Add(q, eps) s = ReduceSum(p, last) d = Sqrt(s) {DIVIDE}",
        Attributes(sum_epsilon=1),
    ),
    "all_epsilons": (
        f"{SUM} t = Add(s, eps) n = Sqrt(t) m = Max(n, one) d = Add(m, half) {DIVIDE}",
        Attributes((-1,), 0.25, 1, 0.5),
    ),
    "clamp_after_add": (
        f"{NORM} m = Add(n, eps) d = Max(m, one) {DIVIDE}",
        Attributes(min_norm=0.75, norm_epsilon=0.25),
    ),
    "full_like": (
        f"{NORM} h = Shape(n) o = ConstantOfShape<value=float[1] {{1}}>(h) e = Mul(o, eps) "
        f"d = Max(n, e) {DIVIDE}",
        CLAMPED,
    ),
    "where_zero": (f"{NORM} c = Equal(n, zero) d = Where(c, one, n) {DIVIDE}", PLAIN),
    "where_positive": (
        f"{NORM} c = Greater(n, zero) i = Reciprocal(n) r = Where(c, i, zero) y = Mul(x, r)",
        PLAIN,
    ),
    "where_small": (f"{NORM} c = Less(n, eps) d = Where(c, eps, n) {DIVIDE}", CLAMPED),
    "unsqueeze": (f"{DROPPED} m = Max(n, eps) d = Unsqueeze(m, third) {DIVIDE}", CLAMPED),
    "reshape": (
        f"{DROPPED} h = Constant<value_ints=[-1, 3, 1]>() d = Reshape(n, h) {DIVIDE}",
        PLAIN,
    ),
    "expand": (f"{NORM} h = Shape(x) d = Expand(n, h) {DIVIDE}", PLAIN),
    "tile": (f"{NORM} h = Constant<value_ints=[1, 1, 4]>() d = Tile(n, h) {DIVIDE}", PLAIN),
    "leading_axis_dropped": (
        f"d = ReduceL2<axes=[0], keepdims=0>(x) {DIVIDE}",
        Attributes((0,)),
    ),
    "everything": (f"d = ReduceL2<keepdims=0>(x) {DIVIDE}", Attributes((-3, -2, -1))),
    "sum_of_sums": (f"{SUM} t = ReduceSum(s, second) d = Sqrt(t) {DIVIDE}", TWO_AXES),
    "flattened": (
        f"f = Flatten(x) n = ReduceL2<axes=[1]>(f) d = Unsqueeze(n, last) {DIVIDE}",
        TWO_AXES,
    ),
    "axis_from_remainder": (
        f"{DROPPED} rank = Constant<value_ints=[3]>() a = Mod(last, rank) d = Unsqueeze(n, a) "
        f"{DIVIDE}",
        PLAIN,
    ),
    "transposed": (
        "t = Transpose<perm=[0, 2, 1]>(x) n = ReduceL2<axes=[2]>(t) "
        f"d = Transpose<perm=[0, 2, 1]>(n) {DIVIDE}",
        CHANNEL,
    ),
    "einsum": (
        f's = Einsum<equation="...d,...d->...">(x, x) n = Sqrt(s) d = Unsqueeze(n, last) {DIVIDE}',
        PLAIN,
    ),
    "einsum_without_result": (
        f's = Einsum<equation="...d,...d">(x, x) n = Sqrt(s) d = Unsqueeze(n, last) {DIVIDE}',
        PLAIN,
    ),
    "einsum_of_squares": (
        'q = Mul(x, x) s = Einsum<equation="btd->bd">(q) n = Sqrt(s) '
        f"d = Unsqueeze(n, second) {DIVIDE}",
        CHANNEL,
    ),
    "einsum_multiplies": (f'{INVERSE} y = Einsum<equation="btd,bt->btd">(x, r)', PLAIN),
    "einsum_multiplies_last": (f'{INVERSE} y = Einsum<equation="...,...d->...d">(r, x)', PLAIN),
    "mean_times_length": (
        "q = Mul(x, x) m = ReduceMean<axes=[-1]>(q) s = Mul(m, four) t = Add(s, eps) "
        f"d = Sqrt(t) {DIVIDE}",
        INSIDE,
    ),
    "row_times_column": (
        "r = Unsqueeze(x, third) c = Unsqueeze(x, last) p = MatMul(r, c) s = Squeeze(p, last) "
        f"d = Sqrt(s) {DIVIDE}",
        PLAIN,
    ),
    "colon_index": (
        f"{NORM} end = Constant<value_ints=[9223372036854775807]>() "
        f"d = Slice(n, first, end, first) {DIVIDE}",
        PLAIN,
    ),
    "norm_in_double": (
        f"w = Cast<to=11>(x) n = ReduceL2<axes=[-1]>(w) d = Cast<to=1>(n) {DIVIDE}",
        PLAIN,
    ),
}

NEAR_MISSES = {
    "l1": (f"d = ReduceL1<axes=[-1]>(x) {DIVIDE}", "p=1"),
    "lp_1": ("y = LpNormalization<p=1>(x)", "p=1"),
    "fourth_power": (f"q = Pow(x, four) s = ReduceSum(q, last) d = Sqrt(s) {DIVIDE}", "p=4"),
    "mean": (f"q = Mul(x, x) s = ReduceMean<axes=[-1]>(q) d = Sqrt(s) {DIVIDE}", "RMSNorm"),
    "mean_by_hand": (f"{SUM} m = Div(s, four) d = Sqrt(m) {DIVIDE}", "RMSNorm"),
    "mean_of_scaled_squares": (
        f"q = Mul(x, x) m = Div(q, four) s = ReduceSum(m, last) d = Sqrt(s) {DIVIDE}",
        "RMSNorm",
    ),
    "einsum_sums_too": (f'{INVERSE} y = Einsum<equation="btd,bt->bd">(x, r)', "more than multiply"),
    "einsum_along_other_axes": (
        "n = ReduceL2<axes=[0, 2], keepdims=0>(x) r = Reciprocal(n) "
        'y = Einsum<equation="btd,b->btd">(x, r)',
        "other axes",
    ),
    "no_root": (f"{SUM} y = Div(x, s)", "power -2"),
    "times_norm": (f"{NORM} y = Mul(x, n)", "power 1"),
    "other_tensor": (f"{NORM} z = Add(x, one) y = Div(z, n)", "another tensor"),
    "rounded_copy": (
        f"h = Cast<to=10>(x) w = Cast<to=1>(h) d = ReduceL2<axes=[-1]>(w) {DIVIDE}",
        "another tensor",
    ),
    "two_random_tensors": (
        "a = RandomNormalLike(x) b = RandomNormalLike(x) n = ReduceL2<axes=[-1]>(a) y = Div(b, n)",
        "another tensor",
    ),
    "clamped_above": (f"{NORM} d = Min(n, one) {DIVIDE}", "from above"),
    "negative_epsilon": (f"{NORM} d = Sub(n, eps) {DIVIDE}", "negative"),
    "epsilon_on_inverse": (f"{NORM} i = Reciprocal(n) r = Add(i, eps) y = Mul(x, r)", "no epsilon"),
    "vector_epsilon": (f"{NORM} d = Add(n, g4) {DIVIDE}", "not one value"),
    "where_jumps": (f"{NORM} c = Less(n, eps) d = Where(c, one, n) {DIVIDE}", "threshold"),
    "where_reversed": (f"{NORM} c = Less(n, eps) d = Where(c, n, eps) {DIVIDE}", "formula"),
    "plus_is_small": (f"{NORM} c = Less(n, eps) t = Cast<to=1>(c) d = Add(n, t) {DIVIDE}", "test"),
    "plus_is_positive": (
        f"{NORM} c = Greater(n, zero) t = Cast<to=1>(c) d = Add(n, t) {DIVIDE}",
        "test",
    ),
    "integer_norm": (f"{NORM} i = Cast<to=7>(n) d = Cast<to=1>(i) {DIVIDE}", "cast"),
    "tanh": (f"{NORM} d = Tanh(n) {DIVIDE}", "Tanh"),
    "first_row_only": (f"{NORM} d = Slice(n, first, second, first) {DIVIDE}", "Slice"),
    "gap": (f"d = ReduceL2<axes=[0, 2]>(x) {DIVIDE}", "not adjacent"),
    "wrong_unsqueeze": (f"{DROPPED} d = Unsqueeze(n, second) {DIVIDE}", "other axes"),
    "expand_may_grow": (
        f"{NORM} h = Constant<value_ints=[5, 3, 4]>() d = Expand(n, h) {DIVIDE}",
        "expanded",
    ),
    "product_of_norms": (
        f"{NORM} z = Exp(x) m = ReduceL2<axes=[-1]>(z) d = Mul(n, m) {DIVIDE}",
        "different norms",
    ),
    "squares_times_ones": (
        "o = Constant<value=float[4, 1] {1, 1, 1, 1}>() q = Mul(x, x) s = MatMul(q, o) "
        f"d = Sqrt(s) {DIVIDE}",
        "cannot follow",
    ),
    "diagonal_of_inverses": (
        f"{NORM} r = Reciprocal(n) i = Constant<value=float[3, 3] {{1, 0, 0, 0, 1, 0, 0, 0, 1}}>() "
        "m = Mul(r, i) y = MatMul(m, x)",
        "cannot follow",
    ),
    "clamp_on_each_square": (
        f"q = Mul(x, x) c = Max(q, eps) s = ReduceSum(c, last) d = Sqrt(s) {DIVIDE}",
        "cannot follow",
    ),
    "quantised exponent": (
        f"""e = Constant<value=int8 {{4}}>() p = DequantizeLinear(e, half) q = Pow(x, p)
        s = ReduceSum(q, last) d = Sqrt(s) {DIVIDE}""",
        "cannot follow",
    ),
    "pooled": (f"d = GlobalLpPool(x) {DIVIDE}", "cannot follow"),
    "other_axis_over_norm": (f"{NORM} r = Div(g3, n) y = Mul(x, r)", "would add work"),
    "constant_input": ("n = ReduceL2(g4) w = Div(g4, n) y = Mul(x, w)", "constant"),
}

# Nodes after the normalisation, and the operators that remain.
SCALED = [spec.SCALED_FORWARD]
SCALES = {
    "constant": ("u = Div(x, n) y = Mul(u, two)", SCALED),
    "divisor": ("u = Div(x, n) y = Div(u, four)", SCALED),
    "per_position": ("u = Div(x, n) y = Mul(g4, u)", SCALED),
    "two_scales": ("u = Div(x, n) v = Mul(u, two) y = Mul(v, g4)", ["Mul", *SCALED]),
    "over_norm": ("r = Div(g4, n) y = Mul(x, r)", SCALED),
    "before": ("v = Mul(two, x) y = Div(v, n)", SCALED),
    "divided_before": ("v = Div(x, four) y = Div(v, n)", SCALED),
    "on_the_norm": ("m = Mul(n, four) d = Max(m, one) y = Div(x, d)", SCALED),
    "expanded": ("u = Div(x, n) h = Shape(u) e = Expand(g4, h) y = Mul(e, u)", SCALED),
    "after_copies": ("u = Div(x, n) v = Identity(u) w = Cast<to=1>(v) y = Mul(w, g4)", SCALED),
    "shape_read_before_a_copy": (
        "u = Div(x, n) v = Identity(u) k = Size(u) s = Cast<to=1>(k) y = Mul(v, s)",
        ["Size", "Cast", *SCALED],
    ),
    "on_the_sum": (
        "s = Mul(n, n) m = Mul(s, four) t = Add(m, eps) d = Sqrt(t) y = Div(x, d)",
        SCALED,
    ),
    "on_the_squares": (
        "h = Mul(half, x) q = Mul(h, x) p = Add(q, eps) m = Mul(p, four) s = ReduceSum(m, last) "
        "d = Sqrt(s) y = Div(x, d)",
        SCALED,
    ),
    "rounded_to_half": (
        "c = Constant<value_float=0.1234>() h = Cast<to=10>(c) s = Cast<to=1>(h) "
        "u = Div(x, n) y = Mul(u, s)",
        SCALED,
    ),
    "einsum_with_other_factor": (
        "v = Mul(x, g3) r = Reciprocal(n) s = Squeeze(r, last) "
        'y = Einsum<equation="btd,bt->btd">(v, s)',
        [spec.FORWARD, "Mul"],
    ),
    "by_one": ("u = Div(x, n) y = Mul(u, one)", [spec.FORWARD]),
    "other_axis": ("u = Div(x, n) y = Mul(u, g3)", [spec.FORWARD, "Mul"]),
    "tensor_over_norm": ("e = Exp(x) r = Div(e, n) y = Mul(x, r)", ["Exp", spec.FORWARD, "Mul"]),
    "used_twice": ("u = Div(x, n) v = Mul(u, g4) y = Add(u, v)", [spec.FORWARD, "Mul", "Add"]),
    "squared": ("u = Div(x, n) y = Mul(u, u)", [spec.FORWARD, "Mul"]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_becomes_one_node(name):
    body, attributes = SPELLINGS[name]
    fused, report = fuse_checked(parse(body))
    assert [site.attributes for site in report.sites] == [attributes]
    assert [node.op_type for node in fused.graph.node] == [spec.FORWARD]
    assert not fused.graph.initializer
    assert not report.refusals


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_stays_and_is_explained(name):
    body, reason = NEAR_MISSES[name]
    _, report = fuse_checked(parse(body))
    assert not report.sites
    (refusal,) = report.refusals
    assert reason in refusal.reason
    assert refusal.reason.endswith("Nothing to do.")


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean<axes=[-1]>(x) s = Sigmoid(m) y = Mul(x, s)",
        "t = Transpose<perm=[0, 2, 1]>(x) p = MatMul(x, t) s = Softmax(p) y = MatMul(s, x)",
        "q = Mul(x, x) p = Add(q, one) d = Sqrt(p) y = Div(x, d)",
    ],
    ids=["gate", "attention", "element-wise"],
)
def test_what_has_no_norm_is_not_listed(body):
    assert not l2norm.fuse(parse(body))[1].refusals


@pytest.mark.parametrize("name", SCALES)
def test_scale_is_taken_in_where_it_fits(name):
    body, expected = SCALES[name]
    fused, report = fuse_checked(parse(f"{NORM} {body}" if "(n" in body or "n)" in body else body))
    assert op_types(fused.graph) == expected
    assert not report.refusals


@pytest.mark.parametrize("name", ["bare", "tf2onnx", "paddle", "expand", "lp_normalization"])
@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4, 5)])
def test_unknown_rank(name, shape):
    body, attributes = SPELLINGS[name]
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    _, report = fuse_checked(parse(body, "float[] x", "float[] y"), feeds)
    assert [site.attributes for site in report.sites] == [attributes]


def test_signed_square_is_no_norm():
    body = f"a = Abs(x) q = Mul(x, a) s = ReduceSum(q, last) d = Sqrt(s) {DIVIDE}"
    assert not l2norm.fuse(parse(body))[1].sites


def test_input_that_is_computed_twice():
    body = "a = Add(x, one) b = Add(x, one) n = ReduceL2<axes=[-1]>(a) y = Div(b, n)"
    assert op_types(fuse_checked(parse(body))[0].graph) == ["Add", spec.FORWARD]


@pytest.mark.parametrize("shared", ["n", "d", "m"])
def test_chain_is_left_if_its_norm_is_needed_anyway(shared):
    body = f"{NORM} m = ReduceL2<axes=[-1]>(x) d = Max(n, eps) u = Div(x, d) y = Mul(u, g4)"
    model = parse(body, y=f"float[b, 3, 4] y, float[b, 3, 1] {shared}")
    _, report = fuse_checked(model)
    assert not report.sites
    assert ["reads its norm" in refusal.reason for refusal in report.refusals] == [True]


def test_two_chains_may_share_a_norm():
    body = f"{NORM} d = Max(n, eps) e = Add(n, eps) u = Div(x, d) v = Div(x, e) y = Add(u, v)"
    assert op_types(fuse_checked(parse(body))[0].graph) == [spec.FORWARD, spec.FORWARD, "Add"]


def test_chain_in_double_keeps_its_precision():
    fused, _ = l2norm.fuse(parse(SPELLINGS["norm_in_double"][0]))
    (y,) = run(fused, {"x": np.full((1, 3, 4), 1e30, np.float32)})
    np.testing.assert_allclose(y, 0.5, rtol=1e-6)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    ("epsilon", "expected"),
    [("t = Constant<value_float=1e-12>() e = Cast<to=10>(t)", 1e-12), ("e = Cast<to=10>(zero)", 0)],
)
def test_float16_keeps_the_epsilon_from_before_the_cast(epsilon, expected, opset):
    body = f"{epsilon} {NORM} d = Clip(n, e) {DIVIDE}"
    fused, report = l2norm.fuse(parse(body, "float16[2, 2] x", "float16[2, 2] y", opset))
    assert report.sites[0].attributes.min_norm == expected
    for kernel in (False, True):
        (y,) = run(fused, {"x": np.array([[0, 0], [6e4, 6e4]], np.float16)}, kernel)
        np.testing.assert_array_equal(y, np.array([[0, 0], [0.5**0.5] * 2], np.float16))


def test_float16_where_may_round_its_threshold():
    body = f"""{NORM} e = Constant<value_float=1e-3>() w = Cast<to=1>(n) c = Less(w, e)
        h = Constant<value=float16 {{5145}}>() d = Where(c, h, n) {DIVIDE}"""  # the bits of 1e-3
    _, report = l2norm.fuse(parse(body, "float16[2, 2] x", "float16[2, 2] y"))
    assert report.sites[0].attributes.min_norm == 1e-3


def test_constants_are_computed_in_float32():
    lost = "t = Constant<value_float=1e-9>() a = Add(one, t) e = Sub(a, one)"
    _, report = l2norm.fuse(parse(f"{lost} {NORM} d = Add(n, e) {DIVIDE}"))
    assert report.sites[0].attributes == PLAIN


def test_epsilon_that_float32_cannot_hold_is_refused():
    body = f"e = Constant<value=double {{1e-100}}>() {NORM} d = Add(n, e) {DIVIDE}"
    _, report = l2norm.fuse(parse(body, "double[2, 2] x", "double[2, 2] y"))
    assert "does not fit" in report.refusals[0].reason


def test_initializer_that_is_also_an_input_is_no_constant():
    model = parse(f"{NORM} d = Add(n, eps) {DIVIDE}")
    model.graph.input.append(onnx.helper.make_tensor_value_info("eps", 1, []))
    assert "To fuse it, remove 'eps' from" in l2norm.fuse(model)[1].refusals[0].reason


def test_trainable_fuses_weights_and_keeps_parameters():
    def fuse(body):
        model = ir.from_proto(parse(body))
        return fuse_model(model, trainable=True), set(model.graph.initializers)

    assert len(fuse(NEAR_MISSES["constant_input"][0])[0].sites) == 1
    assert "learned" in fuse(SPELLINGS["epsilon_first"][0])[0].refusals[0].reason
    report, parameters = fuse(f"{NORM} u = Div(x, n) y = Mul(u, one)")
    assert (report.sites[0].op, parameters) == (spec.SCALED_FORWARD, {"one"})
    guard = "z = Constant<value_float=0.0>() o = Constant<value_float=1.0>() c = Equal(n, z)"
    assert "gradient" in fuse(f"{NORM} {guard} d = Where(c, o, n) {DIVIDE}")[0].refusals[0].reason


@pytest.mark.parametrize("name", ["bare", "clip", "all_epsilons"])
def test_unfused_model_fuses_to_the_same_attributes(name):
    body, attributes = SPELLINGS[name]
    _, report = l2norm.fuse(l2norm.unfuse(l2norm.fuse(parse(body))[0]))
    assert [site.attributes for site in report.sites] == [attributes]
