"""Cosine similarities in the forms that exporters write, all pairs, and their near misses."""

import numpy as np
import onnx
import pytest

import l2norm
from l2norm import spec
from l2norm.spec import CosineAttributes
from runtime_tests.graph.support import assert_same, fuse_checked, make_feeds, op_types, parse, run
from runtime_tests.verify.pairs import assert_proven, verified

ROWS = "float[b, 3, 4] x, float[b, 3, 4] z"
NORMS = "n = ReduceL2<axes=[-1]>(x) m = ReduceL2<axes=[-1]>(z)"
FLAT_NORMS = "n = ReduceL2<axes=[-1], keepdims=0>(x) m = ReduceL2<axes=[-1], keepdims=0>(z)"
UNITS = f"{NORMS} d = Max(n, eps) e = Max(m, eps) u = Div(x, d) v = Div(z, e)"
SUMS = "xx = Mul(x, x) zz = Mul(z, z) s = ReduceSum(xx, last) t = ReduceSum(zz, last)"
DOT, FLAT_DOT = (f"p = Mul(x, z) o = ReduceSum<keepdims={keep}>(p, last)" for keep in (1, 0))
TOTAL = "p = Mul(u, v) y = ReduceSum<keepdims=0>(p, last)"
CLAMPED = CosineAttributes(min_norm=0.25)

SPELLINGS = {
    "normalise first": (f"{UNITS} {TOTAL}", CLAMPED),
    "one node each": (f"u = LpNormalization(x) v = LpNormalization(z) {TOTAL}", CosineAttributes()),
    "channels": (
        "u = LpNormalization<axis=1>(x) v = LpNormalization<axis=1>(z) p = Mul(v, u) "
        "y = ReduceSum(p, second)",
        CosineAttributes((1,), keepdims=1),
    ),
    "two axes": (
        "n = ReduceL2<axes=[1, 2]>(x) m = ReduceL2<axes=[1, 2]>(z) u = Div(x, n) v = Div(z, m) "
        "p = Mul(u, v) k = Constant<value_ints=[1, 2]>() y = ReduceSum<keepdims=0>(p, k)",
        CosineAttributes((-2, -1)),
    ),
    "einsum": (f'{UNITS} y = Einsum<equation="...d,...d->...">(u, v)', CLAMPED),
    "row times column": (
        f"{UNITS} r = Unsqueeze(u, third) c = Unsqueeze(v, last) y = MatMul(r, c)",
        CosineAttributes(min_norm=0.25, keepdims=1),
    ),
    "keras": (
        f"{SUMS} d = Max(s, eps) e = Max(t, eps) f = Pow(d, minus_half) g = Pow(e, minus_half) "
        f"u = Mul(x, f) v = Mul(z, g) {TOTAL}",
        CosineAttributes(min_norm=0.5),
    ),
    "quotient": (f"{FLAT_NORMS} {FLAT_DOT} d = Mul(n, m) y = Div(o, d)", CosineAttributes()),
    "divided twice": (
        f"{NORMS} {DOT} d = Add(n, eps) e = Add(m, eps) h = Div(o, d) y = Div(h, e)",
        CosineAttributes(norm_epsilon=0.25, keepdims=1),
    ),
    "one of each": (
        f"{NORMS} u = Div(x, n) p = Mul(u, z) o = ReduceSum(p, last) y = Div(o, m)",
        CosineAttributes(keepdims=1),
    ),
    "torchscript": (
        f"{SUMS} {DOT} n = Sqrt(s) m = Sqrt(t) d = Mul(n, m) e = Max(d, eps) y = Div(o, e)",
        CosineAttributes(min_product=0.25, keepdims=1),
    ),
    "paddle": (
        f"{SUMS} {DOT} q = Mul(s, t) c = Clip(q, eps) d = Sqrt(c) y = Div(o, d)",
        CosineAttributes(min_product=0.5, keepdims=1),
    ),
    "inverse root": (
        f"{SUMS} {DOT} q = Mul(s, t) r = Pow(q, minus_half) y = Mul(r, o)",
        CosineAttributes(keepdims=1),
    ),
}

NEAR_MISSES = {
    "other axis": f"{UNITS} p = Mul(u, v) y = ReduceSum(p, second)",
    "unequal epsilons": f"{NORMS} d = Max(n, eps) u = Div(x, d) v = Div(z, m) {TOTAL}",
    "one side": f"{NORMS} u = Div(x, n) v = Exp(z) {TOTAL}",
    "mean": f"{UNITS} p = Mul(u, v) y = ReduceMean<axes=[-1]>(p)",
    "third factor": f"{UNITS} h = Mul(u, v) p = Mul(h, x) y = ReduceSum(p, last)",
    "unit is read again": f"{UNITS} p = Mul(u, v) o = ReduceSum(p, last) y = Add(o, u)",
    "product is read again": f"{UNITS} p = Mul(u, v) o = ReduceSum(p, last) y = Add(o, p)",
    "dot is read again": f"{NORMS} {DOT} d = Mul(n, m) h = Div(o, d) y = Add(h, o)",
    "norm is read again": f"{NORMS} {DOT} d = Mul(n, m) h = Div(o, d) y = Add(h, n)",
    "added to the product": f"{NORMS} {DOT} d = Mul(n, m) e = Add(d, eps) y = Div(o, e)",
    "clamped above": f"{NORMS} {DOT} d = Mul(n, m) e = Clip(d, eps, one) y = Div(o, e)",
    "one norm twice": f"{NORMS} {DOT} d = Mul(n, n) y = Div(o, d)",
    "a factor adds axes": f"{FLAT_NORMS} {FLAT_DOT} k = Constant<value=float[1, 1, 1] {{1}}>() "
    "d = Mul(n, m) e = Mul(d, k) y = Div(o, e)",
    "no root": f"{SUMS} {DOT} d = Mul(s, t) y = Div(o, d)",
    "doubled": f"{NORMS} {DOT} d = Mul(n, m) e = Mul(d, two) y = Div(o, e)",
    "norm of another axis": f"{NORMS} k = ReduceL2<axes=[1]>(z) {DOT} d = Mul(n, k) y = Div(o, d)",
}


def fused_ops(body, x=ROWS, batch=5):
    model = parse(body, x, "float[] y")
    model.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(model).graph.output[0])
    fused, report = fuse_checked(model, make_feeds(model, batch))
    if report.sites or report.notes:
        assert_proven(verified(fused, model, make_feeds(model, batch)))
    return op_types(fused.graph), report, fused


def heavy(ops):
    return [op for op in ops if op not in ("Squeeze", "Unsqueeze")]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_becomes_one_node(name):
    body, attributes = SPELLINGS[name]
    ops, report, fused = fused_ops(body)
    assert heavy(ops) == [spec.COSINE]
    assert [site.attributes for site in report.sites] == [attributes]
    assert not report.refusals
    assert l2norm.fuse(l2norm.unfuse(fused))[1].sites[0].attributes.epsilons == attributes.epsilons


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_keeps_its_result(name):
    assert spec.COSINE not in fused_ops(NEAR_MISSES[name])[0]


@pytest.mark.parametrize("name", ["normalise first", "quotient", "paddle"])
@pytest.mark.parametrize("other", ["4", "1, 1, 4", "b, 1, 4", "3, 4"])
def test_one_query_against_a_table(name, other):
    for inputs in (f"float[b, 3, 4] x, float[{other}] z", f"float[{other}] x, float[b, 3, 4] z"):
        assert spec.COSINE in fused_ops(SPELLINGS[name][0], inputs)[0]


@pytest.mark.parametrize(
    ("query", "product"),
    [("4", "y = MatMul(u, v)"), ("1, 4", "w = Transpose(u) y = MatMul(v, w)")],
)
def test_a_table_is_not_normalised_for_a_product_with_one_query(query, product):
    ops, *_ = fused_ops(f"{UNITS} {product}", f"float[b, 4] x, float[{query}] z")
    assert heavy(ops) == [spec.COSINE if query == "4" else spec.PAIRWISE]


@pytest.mark.parametrize("name", ["normalise first", "quotient"])
@pytest.mark.parametrize("other", ["b, 3, 1", "b, 3, any"])
def test_a_broadcast_along_the_summed_axis_is_no_cosine(name, other):
    model = parse(SPELLINGS[name][0], f"float[b, 3, 4] x, float[{other}] z", "float[b, 3] y")
    feeds = {**make_feeds(model), "z": np.full((5, 3, 1), 2, np.float32)}
    assert spec.COSINE not in op_types(fuse_checked(model, feeds)[0].graph)


@pytest.mark.parametrize(
    ("repeat", "is_moved"),
    [
        ("k = Constant<value_ints=[2, 5, 3, 4]>() h = Expand(x, k)", True),
        ("k = Constant<value_ints=[2, 3, 1]>() h = Tile(x, k)", True),
        ("k = Constant<value_ints=[1, 1, 2]>() h = Tile(x, k)", False),
        ("r = ReduceMax<axes=[-1]>(x) k = Shape(x) h = Expand(r, k)", False),
    ],
)
def test_rows_are_normalised_before_they_are_repeated(repeat, is_moved):
    body = f"{repeat} n = ReduceL2<axes=[-1]>(h) d = Add(n, eps) u = Div(h, d) y = Mul(u, two)"
    ops, *_ = fused_ops(body, "float[5, 1, 4] x")
    assert (ops[-1] in ("Expand", "Tile")) == is_moved


def test_an_expand_between_sizes_of_one_name_stays():
    body = "k = Shape(z) h = Expand(x, k) y = LpNormalization(h)"
    model = parse(body, "float[b, 4] x, float[b, 4] z", "float[b, 4] y")
    feeds = {"x": np.ones((1, 4), np.float32), "z": np.ones((5, 4), np.float32)}
    assert run(l2norm.fuse(model)[0], feeds, kernel=True)[0].shape == (5, 4)


def test_a_long_run_of_copies():
    casts = " ".join(f"c{i + 1} = Cast<to=1>(c{i})" for i in range(1500))
    assert l2norm.fuse(parse(f"c0 = LpNormalization(x) {casts} y = Neg(c1500)"))[1].sites


def test_nodes_that_are_fused_already_become_a_cosine():
    model = parse(
        f"u = ai.l2norm.L2Normalization(x) v = ai.l2norm.L2Normalization(z) {TOTAL}", ROWS
    )
    model.opset_import.append(onnx.helper.make_opsetid(spec.DOMAIN, 1))
    model.graph.output[0].type.tensor_type.shape.dim.pop()
    fused, _ = l2norm.fuse(model)
    assert op_types(fused.graph) == [spec.COSINE]
    feeds = make_feeds(model)
    assert_same(run(fused, feeds), run(model, feeds, kernel=True))
