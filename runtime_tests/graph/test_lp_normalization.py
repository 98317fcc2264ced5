"""`unfuse` with LpNormalization: the same results, but for the epsilons that it reports."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import l2norm
from l2norm import graph, reference, spec
from runtime_tests.graph.support import NORM, assert_same, make_feeds, op_types, parse, run
from runtime_tests.parity import measure
from runtime_tests.parity.backends.onnx_file import OnnxFile, OnnxRuntime, model_of
from runtime_tests.parity.cases import Case, Pair, sample

pytestmark = pytest.mark.every_onnxruntime

GUARDED = "n = ReduceL2<axes=[-1]>(x) e = Constant<value_float=1e-12>() d = Max(n, e) u = Div(x, d)"


def converted(proto):
    model = graph.from_proto(proto)
    report = graph.unfuse_model(model, lp_normalization=True)
    result = graph.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    assert spec.DOMAIN.encode() not in result.SerializeToString()
    return result, report


def converted_checked(proto, rtol=2e-5):
    result, report = converted(proto)
    feeds = make_feeds(proto)
    assert_same(run(result, feeds), run(proto, feeds), rtol)
    return result, report


class Converted(OnnxFile):
    is_kernel = False

    def load(self, model, case):
        result, report = converted(model)
        assert (len(report.sites), report.refusals, report.dropped_epsilons) == (1, [], [])
        assert op_types(result.graph).count("LpNormalization") == 1 + isinstance(case, Pair)
        return OnnxRuntime(is_kernel=False).load(result, case)


@pytest.mark.parametrize("direction", ["forward", "cosine"])
@pytest.mark.parametrize("type_name", ["float32", "float64"])
def test_every_layout_and_scale(type_name, direction):
    settings = {"min_product": 0} if direction == "cosine" else {}
    cases = [replace(case, form="none", **settings) for case in sample(type_name, 16, direction)]
    if direction == "cosine":  # LpNormalization ends ONNX Runtime 1.19 on an axis of length 0.
        cases = [case for case in cases if case.length]
    measure.assert_promise_kept(Converted(), cases, direction, ["ordinary", "zero rows"])


@pytest.mark.parametrize("opset", [11, 13, 17, 21])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_chain_becomes_one_node_and_its_scale(is_fused, opset):
    chain = GUARDED.replace("value_float=1e-12", "value=float {1e-12}")
    if opset >= 18:
        chain = chain.replace("<axes=[-1]>(x)", "(x, last)")
    model = parse(f"{chain} y = Mul(u, g4)", opset=opset)
    result, report = converted_checked(l2norm.fuse(model)[0] if is_fused else model)
    assert op_types(result.graph) == ["LpNormalization", "Mul"]
    assert [(entry.name, entry.epsilon) for entry in report.dropped_epsilons] == [("y", "min_norm")]


def test_a_newer_opset_names_the_runtime_that_it_needs():
    _, report = converted(parse("n = ReduceL2(x, last) y = Div(x, n)", opset=22, ir_version=10))
    assert "1.25" in report.notes[-1]


def test_float16_needs_no_casts_and_bfloat16_is_widened():
    half, _ = converted(model_of(Case("float16", (2, 2), scale="each"), "forward"))
    assert "Cast" not in op_types(half.graph)
    (y,) = run(half, {"X": np.float16([[3e4, 4e4], [0, 0]]), "S": np.float16([1, 2])})
    np.testing.assert_array_equal(y, np.float16([[0.6, 1.6], [0, 0]]))
    brain, _ = converted(model_of(Case("bfloat16", (2, 2)), "forward"))
    assert op_types(brain.graph) == ["Cast", "LpNormalization", "Cast"]


@pytest.mark.parametrize("axes", ["1, 2", "-1, -2", "-3, -2", "0, 1, 2"])
def test_several_axes_leave_only_reshapes_to_run(axes, tmp_path):
    body = f"n = ReduceL2<axes=[{axes}]>(x) y = Div(x, n)"
    dynamic, _ = converted_checked(parse(body))
    if axes in ("1, 2", "-1, -2"):
        assert run(dynamic, {"x": np.ones((0, 3, 4), np.float32)})[0].shape == (0, 3, 4)
    fixed, _ = converted(parse(body, "float[2, 3, 4] x", "float[2, 3, 4] y"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(fixed.SerializeToString(), options)
    assert op_types(onnx.load(path).graph) == ["Reshape", "LpNormalization", "Reshape"]


@pytest.mark.parametrize("name", spec.EPSILONS)
def test_rows_change_only_below_the_reported_norm(name):
    node = f"y = ai.l2norm.L2Normalization<{name}=1e-5>(x)"
    model = parse(node, "float[b, 2] x", "float[b, 2] y")
    model.opset_import.add(domain=spec.DOMAIN, version=1)
    result, report = converted(model)
    [entry] = report.dropped_epsilons
    assert (entry.epsilon, entry.value) == (name, np.float32(1e-5))
    x = np.float32([[0.6, 0.8]]) * np.float32([[1.01], [0.9]]) * np.float32(entry.changes_below)
    exact = reference.forward(x, spec.Attributes(**{name: entry.value}))
    above, below = np.abs(run(result, {"x": x})[0] / exact - 1).max(axis=1)
    assert above <= 1e-3 < below


def test_a_cosine_reports_its_clamp():
    _, report = converted(model_of(Pair("float32", (3, 4), (4,), min_product=1e-8), "cosine"))
    assert "min_product=1e-08, results change for products of norms" in str(report)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{NORM} d = Max(n, eps) y = Div(x, d)", "min_norm=0.25 is too large to drop"),
        ("n = ReduceL2<axes=[0, 2]>(x) y = Div(x, n)", "not adjacent"),
        ("y = ai.l2norm.L2NormalizationGrad(x, x)", "it is a gradient"),
        ("y = ai.l2norm.L2Normalization<axes=[1, -1]>(x)", "count from both ends"),
    ],
)
def test_what_cannot_be_written_so_keeps_its_results(body, reason):
    model = parse(body)
    model.opset_import.add(domain=spec.DOMAIN, version=1)
    result, report = converted_checked(l2norm.fuse(model)[0])
    [refusal] = report.refusals
    assert reason in refusal.reason
    assert not report.sites + report.dropped_epsilons
    assert "LpNormalization" not in op_types(result.graph)
    with pytest.warns(UserWarning, match=reason):
        assert l2norm.unfuse(l2norm.fuse(model)[0], lp_normalization=True) == result


def test_bodies_and_functions():
    functions = f"""<domain: "local", opset_import: ["": 17]> plain (x) => (u) {{ {GUARDED} }}"""
    body = f"""a = local.plain(x) yes = Constant<value=bool {{1}}>()
        y = If(yes) <then_branch = taken () => (float[b, 3, 4] u) {{ {GUARDED} }},
                     else_branch = other () => (float[b, 3, 4] v) {{ v = Neg(a) }}>"""
    result, report = converted_checked(parse(body, functions=functions))
    assert len(report.sites) == len(report.dropped_epsilons) == 2
    assert b"ReduceL2" not in result.SerializeToString()


def test_a_function_that_passes_on_its_attributes_is_decided_for_each_call():
    functions = """<domain: "local", opset_import: ["": 17, "ai.l2norm": 1]> f <least> (x) => (y) {
        y = ai.l2norm.L2Normalization<min_norm: float = @least>(x) }"""
    model = parse("a = local.f<least=4.0>(x) y = local.f<least=1e-9>(a)", functions=functions)
    model.opset_import.add(domain=spec.DOMAIN, version=1)
    _, report = converted_checked(l2norm.fuse(model)[0])
    assert len(report.sites) == len(report.refusals) == len(report.dropped_epsilons) == 1


def test_a_quantised_file_has_the_node_right_between_its_conversions():
    body = f"""z = Constant<value=int8 {{0}}>() step = Constant<value_float=0.01>()
        q = QuantizeLinear(given, step, z) x = DequantizeLinear(q, step, z) {GUARDED}
        r = QuantizeLinear(u, step, z) y = DequantizeLinear(r, step, z)"""
    fused, _ = l2norm.fuse(parse(body, "float[b, 3, 4] given"))
    assert "Size" in op_types(fused.graph)
    result, report = converted_checked(fused)
    pair = ["QuantizeLinear", "DequantizeLinear"]
    assert op_types(result.graph) == [*pair, "LpNormalization", *pair]
    assert "8 bits" in report.notes[-1]
