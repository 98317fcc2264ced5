"""`value_info` that an edit has left out of date changes no result."""

import numpy as np
import pytest
from onnx import helper

import l2norm
from l2norm import spec
from runtime_tests.graph.support import assert_same, fuse_checked, op_types, parse, run

RANDOM = np.random.default_rng(0)


def declare(model, **shapes):
    model.graph.value_info.extend(helper.make_tensor_value_info(n, 1, s) for n, s in shapes.items())
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def fuse_and_compare(model, shape):
    fused, report = l2norm.fuse(model)
    feeds = {"x": RANDOM.standard_normal(shape, np.float32)}
    for kernel in (False, True):
        assert_same(run(fused, feeds, kernel), run(model, feeds))
    return report


@pytest.mark.parametrize("ending", ["Identity(u)", "Mul(u, g4)", "Mul(u, two)"])
@pytest.mark.parametrize("axis", [0, 1, -1, -2])
@pytest.mark.parametrize("source", ["h = Squeeze(x)", "s = Squeeze(x) h = Relu(s)"])
def test_stale_rank(source, axis, ending):
    body = f"{source} n = ReduceL2<axes=[{axis}]>(h) d = Max(n, eps) u = Div(h, d) y = {ending}"
    model = declare(parse(body, "float[b, 4, 4] x", "float[] y"), h=[4, 4], s=[4, 4])
    report = fuse_and_compare(model, (4, 4, 4))
    assert [site.attributes.axes for site in report.sites] == [(axis,)]


@pytest.mark.parametrize("summed", ["second", "last"])
def test_stale_rank_under_a_cosine(summed):
    body = f"""h = Squeeze(x) k = Sin(h) u = LpNormalization<axis=1>(h)
        v = LpNormalization<axis=1>(k) p = Mul(u, v) y = ReduceSum(p, {summed})"""
    model = declare(parse(body, "float[b, 4, 4] x", "float[] y"), h=[4, 4])
    report = fuse_and_compare(model, (4, 4, 4))
    assert (report.sites[0].op == spec.COSINE) == (summed == "second")


def test_stale_size_after_a_tile():
    body = """k = Shape<end=1>(x) o = Constant<value_ints=[1]>() r = Concat<axis=0>(o, k)
        h = Tile(x, r) y = LpNormalization(h)"""
    fuse_and_compare(declare(parse(body, "float[b, 4] x", "float[] y"), h=["b", 4]), (2, 4))


def test_stale_rank_under_a_sum_over_everything():
    model = parse("h = Squeeze(x) n = ReduceL2(h) y = Div(h, n)", "float[b, 4, 4] x", "float[] y")
    report = fuse_and_compare(declare(model, h=[4, 4]), (4, 4, 4))
    assert "each Squeeze its axes" in report.refusals[0].reason


@pytest.mark.parametrize(
    "chain",
    [
        "q = Mul(h, h) m = ReduceMean<axes=[-1]>(q) s = Mul(m, four) d = Sqrt(s) y = Div(h, d)",
        "q = Mul(h, h) p = Add(q, eps) s = ReduceSum(p, last) d = Sqrt(s) y = Div(h, d)",
        "n = ReduceL2<axes=[-1], keepdims=0>(h) y = Div(h, n)",
        "n = ReduceL2<axes=[-1]>(h) u = Div(h, n) k = Shape<start=1>(h) c = Cast<to=1>(k) "
        "y = Mul(u, c)",
    ],
)
def test_stale_size_is_not_used_as_a_number(chain):
    model = parse(f"h = com.microsoft.Gelu(x) {chain}", "float[6, 6] x", "float[] y")
    fuse_and_compare(declare(model, h=[1, 4]), (6, 6))


def test_declared_shape_still_lets_a_static_export_be_fused():
    body = """h = com.microsoft.Gelu(x) n = ReduceL2<axes=[-1]>(h) c = Clip(n, eps)
        k = Constant<value_ints=[1, 3, 4]>() d = Expand(c, k) u = Div(h, d) y = Mul(u, g4)"""
    model = declare(parse(body, "float[1, 3, 4] x", "float[1, 3, 4] y"), h=[1, 3, 4])
    assert op_types(fuse_checked(model)[0].graph) == ["Gelu", spec.SCALED_FORWARD]


def test_edited_batch_is_not_folded_in():
    body = """n = ReduceL2<axes=[-1]>(x) u = Div(x, n) k = Shape(u) c = Cast<to=1>(k)
        t = ReduceSum(c) y = Add(u, t)"""
    model = declare(parse(body, "float[3, 4] x", "float[?, 4] y"), u=[1, 4])
    assert fuse_and_compare(model, (3, 4)).sites


def test_stale_annotations_do_not_prove_a_match():
    """The batch was made dynamic after export, so the constant 5 may now grow the result."""
    model = parse(
        "u = Relu(x) n = ReduceL2<axes=[-1]>(u) h = Constant<value_ints=[5, 3, 4]>() "
        "d = Expand(n, h) y = Div(u, d)"
    )
    model.graph.value_info.append(helper.make_tensor_value_info("u", 1, [5, 3, 4]))
    assert not l2norm.fuse(model)[1].sites


def test_stale_size_of_one_does_not_hide_a_broadcast():
    body = "u = Concat<axis=0>(x, x) n = ReduceL2<axes=[-1], keepdims=0>(u) y = Div(u, n)"
    model = parse(body, "float[b, 4] x", "float[?, 4] y")
    model.graph.value_info.append(helper.make_tensor_value_info("u", 1, [1, 4]))
    assert not l2norm.fuse(model)[1].sites


@pytest.mark.parametrize("last_step", ["Relu", "Transpose<perm=[0, 1, 2]>"])
def test_computed_size_is_known_by_its_name(last_step):
    """As PyTorch exports `F.normalize` after pooling or resizing an image of any size."""
    body = f"""c = Concat<axis=0>(x, x) u = {last_step}(c) n = ReduceL2<axes=[-1]>(u)
        k = Shape<end=1>(x) h = Add(k, k) rest = Constant<value_ints=[3, 4]>()
        t = Concat<axis=0>(h, rest) d = Expand(n, t) y = Div(u, d)"""
    model = parse(body, y="float[?, 3, 4] y")
    assert not l2norm.fuse(model)[1].sites
    model.graph.value_info.extend(helper.make_tensor_value_info(v, 1, ["2*b", 3, 4]) for v in "ud")
    assert op_types(fuse_checked(model)[0].graph)[-1] == spec.FORWARD
