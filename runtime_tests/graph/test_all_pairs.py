"""Cosines of all pairs of rows, other broadcasts, and tables that are narrow or constant."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import numpy_helper

import l2norm
from l2norm import spec
from l2norm.graph import fuse_model
from runtime_tests.graph.support import assert_same, fuse_checked, make_feeds, op_types, parse, run
from runtime_tests.graph.test_cosines import (
    FLAT_NORMS,
    NORMS,
    ROWS,
    SPELLINGS,
    TOTAL,
    UNITS,
    fused_ops,
    heavy,
)

SETS = "float[b, 4] x, float[rows, 4] z"
PAIRS = "float[b, 4] w, float[rows, 4] k"
CROSSED = "x = Unsqueeze(w, second) z = Unsqueeze(k, first)"
EXPANDED = """w3 = Unsqueeze(w, second) k3 = Unsqueeze(k, first) i = Shape<end=1>(w) j = Shape(k)
    both = Concat<axis=0>(i, j) x = Expand(w3, both) z = Expand(k3, both)"""
PRODUCT = f"{UNITS} r = Transpose(v) y = MatMul(u, r)"
DOTS = "r = Transpose(z) o = MatMul(x, r)"
BROADCAST_FORMS = [
    name for name in SPELLINGS if name not in ("channels", "two axes", "einsum", "row times column")
]

PRODUCTS = {
    "MatMul": PRODUCT,
    "Gemm": f"{UNITS} y = Gemm<transB=1>(u, v)",
    "Gemm with an idle bias": f"{UNITS} r = Transpose(u) "
    "y = Gemm<transA=1, transB=1, beta=0.0>(r, v, one)",
    "Einsum": f'{UNITS} y = Einsum<equation="nd,md->nm">(u, v)',
    "Einsum, turned": f'{UNITS} y = Einsum<equation="nd,md->mn">(u, v)',
    "columns normalised": "c = Transpose(z) u = LpNormalization(x) v = LpNormalization<axis=0>(c) "
    "y = MatMul(u, v)",
    "clipped": f"{UNITS} o = Gemm<transB=1>(u, v) low = Neg(one) y = Clip(o, low, one)",
    "outer product by Mul": f"{NORMS} {DOTS} t = Transpose(m) d = Mul(n, t) y = Div(o, d)",
    "outer product by MatMul": f"{NORMS} {DOTS} t = Transpose(m) d = MatMul(n, t) e = Max(d, eps) "
    "y = Div(o, e)",
    "outer product by Einsum": f'{FLAT_NORMS} {DOTS} d = Einsum<equation="j,i->ij">(m, n) '
    "y = Div(o, d)",
    "divided twice": f"{NORMS} {DOTS} t = Transpose(m) h = Div(o, n) y = Div(h, t)",
}
NEAR_MISSES = {
    "a bias": f"{UNITS} y = Gemm<transB=1>(u, v, one)",
    "a factor": f"{UNITS} y = Gemm<transB=1, alpha=2.0>(u, v)",
    "summed over the rows": f"{UNITS} y = Gemm<transA=1>(u, v)",
    "no Transpose": f"{UNITS} y = MatMul(u, v)",
    "one side": f"{NORMS} u = Div(x, n) y = Gemm<transB=1>(u, z)",
    "a unit is read again": f"{UNITS} o = Gemm<transB=1>(u, v) y = Add(o, v)",
    "norms the other way round": f'{FLAT_NORMS} {DOTS} d = Einsum<equation="i,j->ij">(m, n) '
    "y = Div(o, d)",
    "both norms down the rows": f"{NORMS} {DOTS} d = Mul(n, m) y = Div(o, d)",
    "inner product of the norms": f"{NORMS} {DOTS} d = Gemm<transA=1>(n, m) y = Div(o, d)",
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_matrix_product_becomes_one_node(name):
    ops, report, fused = fused_ops(PRODUCTS[name], SETS)
    assert (ops, report.refusals) == ([spec.PAIRWISE], [])
    assert op_types(l2norm.fuse(l2norm.unfuse(fused))[0].graph) == ops


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_result(name):
    ops, *_ = fused_ops(NEAR_MISSES[name], "float[4, 4] x, float[4, 4] z")
    assert set(spec.COSINES).isdisjoint(ops)


def test_a_narrower_clip_stays():
    body = f"{UNITS} o = Gemm<transB=1>(u, v) y = Clip(o, minus_half, one)"
    assert fused_ops(body, SETS)[0] == [spec.PAIRWISE, "Clip"]


@pytest.mark.parametrize(
    ("a", "b", "is_left"),
    [
        ("b, 3, 64, 32", "b, 3, 64, 32", True),
        ("2, 3, tokens, 32", "2, 3, tokens, 32", True),
        ("1, 1, 2048, 16", "1, 1, 512, 16", True),
        ("1, 1, 2048, 16", "1, 1, queries, 16", False),
        ("b, 1, queries, 32", "b, 1, rows, 32", False),
        ("b, 3, 4, 8", "b, 3, 4, 8", True),
        ("b, 3, 50, 32", "b, 3, 77, 32", True),
        ("b, 3, 48, 4096", "b, 3, 40, 4096", False),
    ],
)
def test_attention_and_two_large_sets_keep_their_matmul(a, b, is_left):
    body = f"{UNITS} r = Transpose<perm=[0, 1, 3, 2]>(v) y = MatMul(u, r)"
    fused, _ = l2norm.fuse(parse(body, f"float[{a}] x, float[{b}] z", "float[] y"))
    left = [spec.FORWARD, spec.FORWARD, "Transpose", "MatMul"]
    assert op_types(fused.graph) == (left if is_left else [spec.PAIRWISE])


def test_a_table_of_columns_is_not_transposed():
    body = "u = LpNormalization(x) v = LpNormalization<axis=0>(z) y = MatMul(u, v)"
    ops, *_ = fused_ops(body, "float[b, 4] x, float[4, 6] z")
    assert ops == [spec.FORWARD, spec.FORWARD, "MatMul"]


@pytest.mark.parametrize("spread", [EXPANDED, CROSSED])
@pytest.mark.parametrize("name", BROADCAST_FORMS)
def test_a_broadcast_of_all_pairs_becomes_one_node(name, spread):
    ops, report, _ = fused_ops(f"{spread} {SPELLINGS[name][0]}", PAIRS)
    assert (heavy(ops), report.refusals) == ([spec.PAIRWISE], [])


@pytest.mark.parametrize(
    "body",
    [
        f"x = Unsqueeze(w, second) z = Unsqueeze(w, first) {SPELLINGS['torchscript'][0]}",
        "n = ReduceL2<axes=[1]>(w) d = Gemm<transB=1>(n, n) o = Gemm<transB=1>(w, w) y = Div(o, d)",
    ],
)
def test_a_set_against_itself(body):
    ops, report, _ = fused_ops(body, "float[b, 4] w")
    assert (heavy(ops), report.refusals) == ([spec.PAIRWISE], [])


def test_rows_that_something_else_reads_need_no_tensor_of_all_pairs():
    body = f"t = LpNormalization(x) u = Unsqueeze(t, second) v = Unsqueeze(t, first) {TOTAL}"
    assert fused_ops(body, "float[b, 4] x")[0] == [spec.PAIRWISE]


@pytest.mark.parametrize(
    ("a", "b", "axis", "expected"),
    [
        ([3, 1, 4, 2, 5], [1, 2, 4, 2, 5], 2, [spec.COSINE]),
        ([3, 1, 2, 4], [1, 5, 2, 4], -1, [spec.COSINE]),
        ([6, 1, 1, 1, 4], [1, 7, 1, 1, 4], -1, [spec.PAIRWISE]),
        ([2, 3, 1, 4], [2, 1, 5, 4], -1, [spec.PAIRWISE]),
        ([3, 1, 2, 4], [1, 5, 1, 4], -1, [spec.PAIRWISE]),
    ],
)
def test_no_broadcast_moves_an_input(a, b, axis, expected):
    body = f"""u = LpNormalization<axis={axis}>(x) v = LpNormalization<axis={axis}>(z)
        k = Constant<value_ints=[{axis}]>() p = Mul(u, v) y = ReduceSum<keepdims=0>(p, k)"""
    ops, *_ = fused_ops(body, f"float{a} x, float{b} z")
    assert heavy(ops) == expected
    assert ops == expected or expected != [spec.COSINE]


def test_no_expand_stays_where_either_size_may_be_1():
    body = f"i = Shape(k) x = Expand(w, i) j = Shape(x) z = Expand(k, j) {UNITS} {TOTAL}"
    model = parse(body, PAIRS, "float[?] y")
    for sizes in ((1, 6), (6, 1), (6, 6)):
        feeds = {
            name: np.float32(np.random.rand(n, 4)) for name, n in zip("wk", sizes, strict=True)
        }
        assert op_types(fuse_checked(model, feeds)[0].graph) == [spec.COSINE]


def test_an_expand_that_makes_the_result_larger_stays():
    body = f"i = Constant<value_ints=[3, 5, 4]>() x = Expand(w, i) {UNITS} {TOTAL}"
    assert fused_ops(body, "float[5, 4] w, float[5, 4] z")[0].count("Expand") == 1


# Narrow tables


def input_types(model):
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph
    (node,) = (node for node in graph if node.domain == spec.DOMAIN)
    return [value.dtype.name.lower() for value in node.inputs]


def cast_table(form, narrow, cast="z = Cast<to=1>(k)"):
    model = parse(f"{cast} {form}", f"float[1, 4] x, {narrow}[b, 4] k", "float[] y")
    model.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(model).graph.output[0])
    table = np.arange(20).reshape(5, 4) ** 2 % 97
    return model, {"x": np.float32([[1, -2, 3, 5]]), "k": table.astype(narrow)}


@pytest.mark.parametrize("narrow", ["float16", "int8", "uint8"])
@pytest.mark.parametrize(
    "form",
    [PRODUCT, f"{UNITS} y = Gemm<transB=1>(v, u)", f"{UNITS} {TOTAL}", SPELLINGS["paddle"][0]],
    ids=["queries first", "table first", "broadcast", "quotient"],
)
def test_a_widening_cast_is_absorbed(form, narrow):
    fused, _ = fuse_checked(*cast_table(form, narrow))
    assert "Cast" not in op_types(fused.graph)
    assert input_types(fused) == ["float", narrow]


@pytest.mark.parametrize(
    ("narrow", "cast"),
    [
        ("float16", "h = Sin(k) z = Cast<to=1>(h)"),  # ONNX Runtime never rounds h
        ("int32", "z = Cast<to=1>(k)"),
        ("int8", "h = Cast<to=1>(k) g = Mul(h, half) i = Cast<to=6>(g) z = Cast<to=1>(i)"),
    ],
)
def test_another_cast_stays(narrow, cast):
    fused, _ = fuse_checked(*cast_table(PRODUCT, narrow, cast))
    assert input_types(fused) == ["float", "float"]


def test_of_two_narrow_inputs_the_smaller_is_widened():
    body = f"x = Cast<to=1>(w) z = Cast<to=1>(k) {PRODUCT}"
    model = parse(body, "int8[6, 4] w, float16[2, 4] k", "float[6, 2] y")
    feeds = {"w": np.arange(24, dtype=np.int8).reshape(6, 4), "k": np.eye(2, 4, dtype=np.float16)}
    assert input_types(fuse_checked(model, feeds)[0]) == ["float", "int8"]


# Constant tables

TABLE = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)


def with_constants(body, inputs="float[b, 4] w", result="float[b, 6] y", **constants):
    model = parse(body, inputs, result)
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in constants.items()
    )
    return model


def ops_at_run_time(model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    l2norm.ort.session(model, options)
    return op_types(onnx.load(options.optimized_model_filepath).graph)


@pytest.mark.parametrize(
    ("table", "source", "is_folded"),
    [
        (TABLE, "z = Identity(k)", True),
        (np.int8(TABLE * 9), "z = DequantizeLinear(k, half)", False),
        (np.float16(TABLE), "h = Sqrt(k) z = Cast<to=1>(h)", False),
    ],
)
def test_once_at_load_is_said_only_of_what_is_folded(table, source, is_folded, tmp_path):
    model = with_constants(f"{source} {PRODUCT}", "float[b, 4] x", k=abs(table))
    assert (ops_at_run_time(model, tmp_path).count("ReduceL2") == 1) == is_folded
    fused, report = fuse_checked(model)
    assert ("once at load" in str(report)) == is_folded
    assert (spec.PAIRWISE in op_types(fused.graph)) != is_folded


@pytest.mark.parametrize(("rows", "is_folded"), [(2**26, True), (2**26 + 1, False)])
def test_a_constant_table_above_1_gib_is_not_folded(rows, is_folded):
    model = ir.from_proto(parse(PRODUCT, f"float[b, 4] x, float[{rows}, 4] z", "float[] y"))
    table = model.graph.inputs.pop()
    table.const_value = ir.ExternalTensor("unread", 0, 0, table.dtype, shape=table.shape, name="z")
    model.graph.register_initializer(table)
    assert ("once at load" in str(fuse_model(model))) == is_folded


def test_a_constant_table_of_a_float16_model_is_read_as_it_lies(tmp_path):
    body = "u = LpNormalization(x) m = ReduceL2<axes=[1]>(z) v = Div(z, m) y = Gemm<transB=1>(u, v)"
    model = with_constants(body, "float16[2, 4] x", "float16[2, 6] y", z=np.float16(TABLE))
    assert "ReduceL2" in ops_at_run_time(model, tmp_path)
    fused, report = l2norm.fuse(model)
    assert not report.refusals
    assert input_types(fused) == ["float", "float16"]
    assert ops_at_run_time(fused, tmp_path) == ["Cast", spec.PAIRWISE, "Cast"]
    feeds = make_feeds(model)
    assert_same(run(fused, feeds, kernel=True), run(model, feeds), rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("spread", [EXPANDED, CROSSED])
def test_a_broadcast_against_a_constant_table_becomes_one_node(spread):
    fused, report = fuse_checked(with_constants(f"{spread} {UNITS} {TOTAL}", k=TABLE))
    assert (op_types(fused.graph), report.refusals) == ([spec.PAIRWISE], [])


@pytest.mark.parametrize("error", [0, 1e-5])
def test_a_table_that_the_exporter_normalised_or_squared(error):
    units = TABLE / np.linalg.norm(TABLE, axis=1, keepdims=True)
    units[-1] *= 1 + error
    normalised = f"x = Unsqueeze(w, second) u = LpNormalization(x) {TOTAL}"
    squared = "x = Unsqueeze(w, second) " + SPELLINGS["paddle"][0].replace("zz = Mul(z, z)", "")
    for model in (
        with_constants(normalised, v=units),
        with_constants(
            squared, result="float[b, 6, 1] y", z=TABLE, zz=TABLE * TABLE * np.float32(1 + error)
        ),
    ):
        assert (spec.PAIRWISE in op_types(fuse_checked(model)[0].graph)) == (error == 0)


@pytest.mark.parametrize(
    "body",
    [
        f"{CROSSED} {UNITS} {TOTAL}",
        f"{CROSSED} {SPELLINGS['quotient'][0]}",
        f"t = LpNormalization(w) u = Unsqueeze(t, second) v = LpNormalization(k) {TOTAL}",
        f"x = Identity(w) z = Cast<to=1>(h) {PRODUCT}",
    ],
)
def test_one_query_can_be_edited_into_a_batch(body):
    inputs = "float[1, 4] w, float16[6, 4] h"
    model = with_constants(body, inputs, "float[1, 6] y", k=TABLE)
    fused, _ = l2norm.fuse(model)
    for edited in (model, fused):
        del edited.graph.value_info[:]
        for value in (edited.graph.input[0], edited.graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_param = "b"
    feeds = make_feeds(model, batch=6)
    for kernel in (True, False):
        assert_same(run(fused, feeds, kernel), run(model, feeds))


@pytest.mark.parametrize(
    ("body", "inputs", "product"),
    [
        (f"{UNITS} {TOTAL}", ROWS, "Mul"),
        (f"{EXPANDED} {UNITS} {TOTAL}", PAIRS, "MatMul"),
        (f"{CROSSED} {UNITS} {TOTAL}", PAIRS, "MatMul"),
        (PRODUCT, SETS, "MatMul"),
    ],
)
def test_training_keeps_nodes_that_have_a_gradient(body, inputs, product):
    body = body.replace(UNITS, "u = LpNormalization(x) v = LpNormalization(z)")
    original = parse(body, inputs, "float[] y")
    model = ir.from_proto(parse(body, inputs, "float[] y"))
    assert [site.op for site in fuse_model(model, trainable=True).sites] == [spec.FORWARD] * 2
    assert {product, "Expand"}.intersection(node.op_type for node in model.graph) == {product}
    feeds = make_feeds(original)
    assert_same(run(ir.to_proto(model), feeds), run(original, feeds))
