"""What `fuse` wrote, against what it read."""

import ast
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16

import l2norm
import l2norm.verify
from l2norm.verify import verify
from runtime_tests.verify.pairs import assert_node_differs, assert_proven, failures, plant, verified

TYPES = ["float", "float16", "bfloat16"]


def chain(x="x", y="y", epsilon=1e-3, scale=4):
    return f"""
        {y}_e = Constant<value_float = {epsilon:e}>() {y}_g = CastLike({y}_e, {x})
        {y}_c = Constant<value_float = {scale:e}>() {y}_s = CastLike({y}_c, {x})
        {y}_n = ReduceL2<axes = [-1]>({x}) {y}_d = Max({y}_n, {y}_g)
        {y}_u = Div({x}, {y}_d) {y} = Mul({y}_u, {y}_s)"""


def parse(body, dtype="float", x="T[n, 6, 8] x", y="T[n, 6, 8] y", functions="", **weights):
    imports = '"": 17, "local": 1, "ai.onnx.ml": 1'
    text = f"<ir_version: 8, opset_import: [{imports}]> g ({x}) => ({y}) {{ {body} }} {functions}"
    model = onnx.parser.parse_model(text.replace("T[", f"{dtype}["))
    element = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    for name, shape in weights.items():
        values = np.random.default_rng(0).standard_normal(shape).astype(element)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def fused(model):
    result, report = l2norm.fuse(model)
    assert report.sites
    return result


def unreached(body):
    return f"""c = Constant<value = bool {{1}}>() y = If(c) <
        then_branch = a () => (T[n, 6, 8] v) {{ v = Identity(x) }},
        else_branch = b () => (T[n, 6, 8] w) {{ {body} }}>"""


PLACES = {
    "alone": {"body": chain()},
    "branch_not_taken": {"body": unreached(chain("x", "w"))},
    "beside_thousands": {
        "body": chain("x", "u") + "k = Constant<value_float = 9e3>() t = CastLike(k, x) "
        "big = Mul(x, t) tiny = Div(u, t) y = Concat<axis = 0>(big, tiny)",
        "y": "T[m, 6, 8] y",
    },
    "loop_of_no_turns": {
        "body": f"""k = Constant<value_int = 0>() y = Loop(k, "", x) <
            body = a (int64 i, bool go, T[n, 6, 8] v) => (bool on, T[n, 6, 8] w) {{
                on = Identity(go) {chain("v", "w")} }}>"""
    },
    "scan": {
        "body": f"""y = Scan(x) <num_scan_inputs = 1,
            body = a (T[6, 8] v) => (T[6, 8] w) {{ {chain("v", "w")} }}>"""
    },
    "function": {
        "body": "u = local.F(x) y = local.F(u)",
        "functions": f"""<domain: "local", opset_import: ["": 17]>
            F (v) => (w) {{ {chain("v", "w")} }}""",
    },
    "times_zero": {"body": chain("x", "u") + "z = Sub(x, x) y = Min(u, z)"},
}
FAULTS = {
    "axis": {"axes": (-2,)},
    "no_epsilon": {"min_norm": 0.0},
    "larger_epsilon": {"min_norm": 1.1e-3},
    "epsilon_added": {"min_norm": 0.0, "norm_epsilon": 1e-3},
    "epsilon_in_the_sum": {"min_norm": 0.0, "sum_epsilon": 1e-6},
    "scale": {"factor": 1.03},
    "no_scale": {"factor": 0.25},
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_matcher_differs(fault, dtype, monkeypatch):
    plant(monkeypatch, **FAULTS[fault])
    model = parse(chain(), dtype)
    assert_node_differs(verified(fused(model), model))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("place", PLACES)
def test_a_node_is_checked_wherever_it_lies(place, dtype, monkeypatch):
    model = parse(dtype=dtype, **PLACES[place])
    assert_proven(verified(fused(model), model))
    plant(monkeypatch, axes=(-2,))
    assert_node_differs(verified(fused(model), model))


def test_verify_imports_nothing_of_the_matcher():
    allowed = {
        "l2norm.graph": {"load_model", "save_model"},
        # The raised original is used only if it still runs as the file itself does.
        "l2norm.graph.opset": {"FUNCTION_OPSET", "raise_opset"},
        "l2norm.graph.report": {"in_short"},
        "l2norm.graph.tensors": {"external_like", "is_weight", "read_array"},
    }
    for file in Path(l2norm.verify.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            module = getattr(node, "module", "")
            if module.startswith("l2norm.graph") and module != "l2norm.graph.nodes":
                assert {name.name for name in node.names} <= allowed.get(module, set()), file


@pytest.mark.parametrize("name", ["sum_epsilon", "norm_epsilon"])
def test_an_epsilon_that_the_original_never_had_differs(name, monkeypatch):
    plant(monkeypatch, **{name: 1e-8})
    model = parse("n = ReduceL2<axes = [-1]>(x) y = Div(x, n)")
    rows = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32) * 1e-5
    assert_node_differs(verified(fused(model), model, {"x": rows}))


SIMILARITY = "t = Transpose<perm = [0, 2, 1]>(u) s = MatMul(u, t)"
OWN_COSINE = "q = Mul(u, u) a = Constant<value_ints = [-1]>() s = ReduceSum(q, a)"
TAILS = {
    "top_k": (
        f"{OWN_COSINE} k = Constant<value_ints = [3]>() v, y = TopK<axis = 1>(s, k)",
        "int64[n, 3, 1] y",
    ),
    "arg_max": (f"{OWN_COSINE} y = ArgMax<axis = 1>(s)", "int64[n, 1, 1] y"),
    "acos": (f"{SIMILARITY} f = Cast<to = 1>(s) y = Acos(f)", "float[n, 64, 64] y"),
    "sine": (
        f"{SIMILARITY} i = Constant<value_int = 1>() one = CastLike(i, s) d = Sub(one, s) "
        "y = Sqrt(d)",
        "T[n, 64, 64] y",
    ),
    "quantiser": (
        "f = Cast<to = 1>(u) step = Constant<value_float = 1e-7>() g = Div(f, step) "
        "y = Cast<to = 6>(g)",
        "int32[n, 64, 96] y",
    ),
}


def with_tail(tail, dtype="float"):
    body, y = TAILS[tail]
    head = "h = MatMul(x, weight)" + chain("h", "u", 1e-12, scale=1)
    return parse(head + body, dtype, "T[n, 64, 8] x", y, weight=(8, 96))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("tail", TAILS)
def test_a_right_fusion_agrees_ahead_of_a_tail_that_magnifies_rounding(tail, dtype):
    model = with_tail(tail, dtype)
    result = verified(fused(model), model)
    assert_proven(result)
    if dtype == "float":
        assert any(check.detail for check in result.checks if check.case == "inputs")


def test_such_a_tail_needs_no_original(tmp_path):
    onnx.save(fused(with_tail("top_k")), tmp_path / "model.onnx")
    assert_proven(verify(tmp_path / "model.onnx"))


def test_such_a_tail_hides_no_changed_weight():
    model = with_tail("top_k")
    edited = fused(model)
    (weight,) = (tensor for tensor in edited.graph.initializer if tensor.name == "weight")
    values = numpy_helper.to_array(weight).copy()
    values[0, 0] += 1e-3
    weight.CopyFrom(numpy_helper.from_array(values, "weight"))
    assert "weight weight" in {check.case for check in failures(verified(edited, model))}


def test_such_a_tail_hides_no_changed_attribute():
    model = with_tail("arg_max")
    edited = fused(model)
    edited.graph.node[-1].op_type = "ArgMin"
    assert verified(edited, model).verdict == "differs"


def test_an_edit_in_a_branch_not_taken_differs():
    model, edited = (parse(unreached(chain("x", "u") + f"w = {op}(u, x)")) for op in ("Add", "Sub"))
    assert [check.case for check in failures(verified(fused(edited), model))] == ["body b"]


def test_a_branch_that_the_inputs_do_not_suit_is_still_checked(monkeypatch):
    body = "s = Constant<value_ints = [5, 6, 8]>() r = Reshape(x, s)" + chain("r", "w")
    model = onnx.shape_inference.infer_shapes(parse(unreached(body), y="T[?, 6, 8] y"))
    assert_proven(verified(fused(model), model))
    plant(monkeypatch, axes=(1,))
    assert_node_differs(verified(fused(model), model))


def test_a_scale_that_depends_on_the_inputs(monkeypatch):
    body = "n = ReduceL2<axes = [-1]>(x) u = Div(x, n) s = Exp(z) y = Mul(u, s)"
    model = parse(body, x="T[n, 6, 8] x, T[8] z")
    assert_proven(verified(fused(model), model))
    plant(monkeypatch, factor=1.001)
    assert_node_differs(verified(fused(model), model))


def test_a_scale_that_does_not_fit_wrong_axes_differs(monkeypatch):
    model = parse("n = ReduceL2<axes = [-1]>(x) u = Div(x, n) y = Mul(u, gain)", gain=(8,))
    plant(monkeypatch, axes=(1,))
    assert_node_differs(verified(fused(model), model))


def test_two_nodes_that_meet_under_other_names():
    def product(a, b):
        return parse("e = Exp(x)" + chain("x", a) + chain("e", b) + f"y = Mul({a}, {b})")

    assert_proven(verified(fused(product("a", "b")), product("c", "d")))


@pytest.mark.parametrize(
    ("tail", "y"),
    [
        ("y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(u)", "seq(map(int64, float)) y"),
        ("y = SplitToSequence(u)", "seq(float[1, 2]) y"),
    ],
)
def test_map_and_sequence_outputs(tail, y):
    model = parse(chain("x", "u") + tail, x="T[n, 2] x", y=y)
    assert_proven(verified(fused(model), model))
    other = parse(chain("x", "v") + "u = Neg(v)" + tail, x="T[n, 2] x", y=y)
    assert verified(fused(model), other).verdict == "differs"


@pytest.mark.parametrize("opset", [9, 17])
def test_a_scikit_learn_pipeline(opset, monkeypatch):
    body = """u = ai.onnx.ml.Normalizer<norm = "L2">(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(u)"""
    model = parse(body, x="T[n, 2] x", y="seq(map(int64, float)) y")
    model.opset_import[0].version = opset
    result = verified(fused(model), model, {"x": np.array([[3, 4], [1e30, 1e30]], np.float32)})
    assert_proven(result)
    plant(monkeypatch, axes=(0,))
    assert_node_differs(verified(fused(model), model))


def test_a_fallback_that_another_tool_inlined():
    inlined = onnx.inliner.inline_local_functions(fused(layers()))
    assert_proven(verified(fused(inlined), inlined))


def layers(dtype="float"):
    body = "h = MatMul(x, first)" + chain("h", "u", 1e-12) + "y = MatMul(u, second)"
    return parse(body, dtype, first=(8, 256), second=(256, 8))


@pytest.mark.parametrize("opset", [11, 17])
def test_external_weights(opset, tmp_path):
    body = "h = MatMul(x, first) n = ReduceL2<axes = [-1]>(h) u = Div(h, n) y = ArgMax(u)"
    model = parse(body, y="int64[1, 6, 256] y", first=(8, 256))
    model.opset_import[0].version = opset
    onnx.save(model, original := tmp_path / "original.onnx", save_as_external_data=True)
    l2norm.graph.fuse_model(loaded := l2norm.graph.load_model(original))
    l2norm.graph.save_model(loaded, tmp_path / "fused.onnx")
    assert_proven(verify(tmp_path / "fused.onnx", original, sizes=["n=5"]))


class Calibration(CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": np.random.default_rng(0).standard_normal((9, 6, 8), "f4")}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_quantised_file(is_static, tmp_path):
    onnx.save(layers(), source := tmp_path / "float.onnx")
    target = tmp_path / "int8.onnx"
    if is_static:
        quantize_static(source, target, Calibration(), op_types_to_quantize=["MatMul"])
    else:
        quantize_dynamic(source, target)
    model = onnx.load(target)
    assert_proven(verified(fused(model), model))
    assert verified(fused(model), layers()).verdict == "differs"


def test_files_converted_to_float16():
    body = "h = MatMul(x, w) e = Constant<value = float {1e-12}>() n = ReduceL2<axes = [-1]>(h) "
    body += "d = Add(n, e) y = Div(h, d)"
    model = parse(body, w=(8, 8))
    stock, ours = (convert_float_to_float16(m) for m in (parse(body, w=(8, 8)), fused(model)))
    assert_proven(verified(fused(stock), stock))
    assert_proven(verified(ours, stock))


def test_the_stored_file_against_itself_unfused():
    stored = onnx.load(Path(__file__).parents[1] / "stored/v1/fused.onnx")
    assert_proven(verified(stored, l2norm.unfuse(stored)))
    assert_proven(verified(stored, stored))


def test_a_tensor_that_is_normalised_twice_and_scaled_once(monkeypatch):
    again = "n = ReduceL2<axes = [-1]>(x) d = Max(n, y_g) z = Div(x, d)"
    original = parse(f"{chain()} {again}", y="T[n, 6, 8] y, T[n, 6, 8] z")
    assert not failures(verified(fused(original), original))
    plant(monkeypatch, factor=2)
    assert_node_differs(verified(fused(original), original))


def test_a_node_that_also_stands_for_two_transposes():
    turned = "t = Transpose<perm = [0, 2, 1]>(x)" + chain("t", "u", scale=1)
    original = parse(
        f"{turned} y = Transpose<perm = [0, 2, 1]>(u)", x="T[n, 8, 8] x", y="T[n, 8, 8] y"
    )
    for axis, assertion in ((1, assert_proven), (2, assert_node_differs)):
        body = chain(scale=1).replace("[-1]", f"[{axis}]")
        assertion(verified(fused(parse(body, x="T[n, 8, 8] x", y="T[n, 8, 8] y")), original))
