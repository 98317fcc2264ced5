"""ONNX Runtime treats the nodes around ours as it treated those around the chain."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import l2norm
from l2norm import spec
from runtime_tests.graph.support import fuse_checked, op_types, parse, run

pytestmark = pytest.mark.every_onnxruntime

CHAIN = "n = ReduceL2<axes=[-1]>(h) u = Div(h, n)"
# In older releases, a session with any custom operators rounds to float16 around a Reshape.
KEEPS_MOVES_WIDE = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 23)


@pytest.fixture
def optimised(tmp_path):
    def operators(model, kernel=False):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
        options.log_severity_level = 4
        (l2norm.ort.session if kernel else onnxruntime.InferenceSession)(
            model.SerializeToString(), options
        )
        return op_types(onnx.load(path).graph)

    return operators


# Quantised layers


def quantised_product(readers):
    """On x86 without VNNI, an 8-bit kernel would saturate on these and give [0.055, 0.998]."""
    constants = """w = Constant<value=int8[4, 2] {127, 127, 127, -127, 127, 127, 127, -20}>()
        z = Constant<value=int8 {0}>() small = Constant<value_float=0.01>()
        large = Constant<value_float=0.06>()"""
    body = f"""{constants} xq = QuantizeLinear(x, small, z) xd = DequantizeLinear(xq, small, z)
        wd = DequantizeLinear(w, small, z) p = MatMul(xd, wd) q = QuantizeLinear(p, large, z)
        h = DequantizeLinear(q, large, z) {readers} n = ReduceL2<axes=[-1]>(k) y = Div(h, n)"""
    return parse(body, "float[1, 4] x", "float[1, 2] y")


@pytest.mark.quantises
@pytest.mark.parametrize(
    "readers",
    [
        "k = Identity(h)",
        "k = DequantizeLinear(q, large, z)",
        "r = QuantizeLinear(p, large, z) k = DequantizeLinear(r, large, z)",
    ],
)
@pytest.mark.parametrize("kernel", [False, True])
def test_fusing_moves_nothing_into_8_bits(kernel, readers, optimised):
    fused, report = l2norm.fuse(stock := quantised_product(readers))
    assert report.sites
    ours, theirs = ([op for op in optimised(m, kernel) if "MatMul" in op] for m in (fused, stock))
    assert ours == theirs
    (y,) = run(fused, {"x": np.ones((1, 4), np.float32)}, kernel)
    np.testing.assert_allclose(y, [[0.978, 0.207]], atol=1e-3)


@pytest.mark.parametrize(
    ("nodes", "readers"),
    [
        (f"h = MatMul(x, x) {CHAIN}", 1),
        (f"p = Gemm(x, x) h = Relu(p) {CHAIN}", 1),
        (f"h = Tanh(x) {CHAIN}", 0),
        ("h = MatMul(x, x) u = LpNormalization(h)", 0),
        (f"h = MatMul(x, x) {CHAIN} other = Neg(h)", 0),
    ],
)
def test_only_a_layer_that_lost_a_reader_gets_one(nodes, readers):
    fused, _ = fuse_checked(parse(f"{nodes} y = Neg(u)", "float[4, 4] x", "float[4, 4] y"))
    assert op_types(fused.graph).count("Size") == readers
    assert "Size" not in op_types(l2norm.unfuse(fused).graph)

    for node in [node for node in fused.graph.node if node.op_type == "Size"]:
        fused.graph.node.remove(node)  # as an optimiser would
    assert op_types(l2norm.fuse(fused)[0].graph).count("Size") == readers


# Float16

LARGE = "w = Constant<value=float[2, 2] {300, 0, 0, 300}>() w16 = Cast<to=10>(w) p = MatMul(x, w16)"
FLAT = "flat = Constant<value_ints=[-1, 2]>()"


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("after", ["y = Identity(u)", "y = Reshape(u, flat)", "y = Abs(u)"])
@pytest.mark.parametrize("before", ["h = Identity(p)", "h = Relu(p)", "h = Reshape(p, flat)"])
def test_a_value_that_stayed_in_float32_is_not_narrowed(before, after, kernel):
    body = f"{LARGE} {FLAT} {before} {CHAIN} {after}"
    fused, report = l2norm.fuse(stock := parse(body, "float16[b, 2] x", "float16[b, 2] y"))
    assert report.sites
    feeds = {"x": np.float16([[300, 400]])}
    [y], [expected] = run(fused, feeds, kernel), run(stock, feeds, kernel)
    np.testing.assert_array_equal(y, expected)
    if KEEPS_MOVES_WIDE or not kernel or "Reshape" not in before:
        np.testing.assert_array_equal(y, np.float16([[0.6, 0.8]]))


@pytest.mark.parametrize("clip", ["Clip(c, least)", 'Clip(c, "", most)'])
def test_mean_pooling_with_a_clip_of_one_bound(clip):
    body = f"""t = ReduceSum<keepdims=0>(x, second) c = ReduceSum(mask, second)
        least = Cast<to=10>(eps) most = Cast<to=10>(four) d = {clip} h = Div(t, d)
        {CHAIN} y = Identity(u)"""
    stock = parse(body, "float16[b, 3, 2] x, float16[b, 3] mask", "float16[b, 2] y")
    feeds = {"x": np.float16([[[3, 4]] * 3]), "mask": np.ones((1, 3), np.float16)}
    [y] = run(l2norm.fuse(stock)[0], feeds, kernel=True)
    np.testing.assert_array_equal(y, np.float16([[0.6, 0.8]]))


@pytest.mark.parametrize(("before", "h", "casts"), [("", "x", 0), ("h = Abs(x)", "h", 2)])
def test_only_a_model_of_our_nodes_alone_gets_the_float16_kernel(before, h, casts, optimised):
    body = f"{before} n = ReduceL2<axes=[-1]>({h}) y = Div({h}, n)"
    fused, _ = l2norm.fuse(parse(body, "float16[b, 2] x", "float16[b, 2] y"))
    assert optimised(fused, kernel=True).count("Cast") == casts


def test_an_ort_file_that_has_a_float16_node_opens(tmp_path):
    stock = parse("n = ReduceL2<axes=[-1]>(x) y = Div(x, n)", "float16[b, 2] x", "float16[b, 2] y")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "model.ort")
    options.log_severity_level = 4
    l2norm.ort.session(l2norm.fuse(stock)[0], options)
    [y] = l2norm.ort.session(path).run(None, {"x": np.float16([[3, 4]])})
    np.testing.assert_array_equal(y, np.float16([[0.6, 0.8]]))


# Transposes

TO_FIRST, TO_LAST = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"


def on_channels(x, y, axes="1"):
    return f"{y}n = ReduceL2<axes=[{axes}]>({x}) {y}d = Max({y}n, eps) {y} = Div({x}, {y}d)"


GAIN = "gain = Constant<value=float[4, 1, 1] {2, -3, 5, 7}>()"
ROW_GAIN = "gain = Constant<value=float[2, 3] {2, -3, 5, 7, 1, 4}>()"
BETWEEN_TRANSPOSES = {
    "alone": on_channels("t", "v"),
    "after a Relu": f"h = Relu(t) {on_channels('h', 'v')}",
    "before a Relu": f"{on_channels('t', 'u')} v = Relu(u)",
    "between two": f"h = Tanh(t) {on_channels('h', 'u')} v = Relu(u)",
    "scaled": f"{GAIN} {on_channels('t', 'u')} v = Mul(u, gain)",
    "residual": f"{on_channels('t', 'u')} v = Add(u, t)",
    "twice": f"{on_channels('t', 'u')} h = Relu(u) {on_channels('h', 'v', '-2')}",
    "joined": f"j = Neg(t) h = Concat<axis=2>(t, j) {on_channels('h', 'v')}",
    "two axes": on_channels("t", "v", "2, 3"),
    "two axes, scaled": f"{ROW_GAIN} {on_channels('t', 'u', '2, 3')} v = Mul(u, gain)",
    "three axes": on_channels("t", "v", "1, 2, 3"),
}


def between_transposes(nodes):
    body = f"t = {TO_FIRST}(x) {nodes} y = {TO_LAST}(v)"
    return parse(body, "float[b, 2, 3, 4] x", "float[b, ?, 3, 4] y")


@pytest.mark.parametrize("name", BETWEEN_TRANSPOSES)
def test_two_transposes_still_cancel(name, optimised):
    fused, report = fuse_checked(between_transposes(BETWEEN_TRANSPOSES[name]))
    ours = Counter(optimised(fused, kernel=True))
    assert ours[spec.FORWARD] + ours[spec.SCALED_FORWARD] == len(report.sites) > 0
    assert not ours["Transpose"]


@pytest.mark.parametrize(
    "nodes",
    [
        on_channels("t", "v", "1, 2"),
        f"{on_channels('t', 'u')} s = Shape(u) v = Reshape(u, s)",
        f"s = Shape(t) h = Reshape(t, s) {on_channels('h', 'v')}",
    ],
)
def test_no_transpose_is_added_that_would_not_cancel(nodes):
    fused, report = fuse_checked(between_transposes(nodes))
    assert report.sites
    assert op_types(fused.graph).count("Transpose") == 2
