"""Cosines, all pairs as a MatMul, and normalisations that moved above an Expand."""

import onnx
import pytest

import l2norm
from l2norm.verify import verify
from runtime_tests.verify.pairs import assert_node_differs, assert_proven, failures, plant, verified
from runtime_tests.verify.test_fused_files import TYPES, fused, parse

NORMS = """e = Constant<value_float = 1e-3>() eps = CastLike(e, p)
    last = Constant<value_ints = [-1]>()
    np = ReduceL2<axes = [-1]>(p) nq = ReduceL2<axes = [-1]>(q)"""
UNITS = f"{NORMS} dp = Max(np, eps) dq = Max(nq, eps) u = Div(p, dp) v = Div(q, dq)"
UNITS_FIRST = f"{UNITS} uv = Mul(u, v) s = ReduceSum<keepdims = 0>(uv, last)"
CLAMPED_PRODUCT = f"""{NORMS} pq = Mul(p, q) dot = ReduceSum(pq, last) nn = Mul(np, nq)
    d = Max(nn, eps) kept = Div(dot, d) s = Squeeze(kept, last)"""

ROWS = "p = Identity(x) q = Tanh(x)"
QUERY = "p = ReduceMax<axes = [1]>(x) q = Identity(x)"
CROSSED = """z = Tanh(x) i = Constant<value_ints = [2]>() j = Constant<value_ints = [1]>()
    p = Unsqueeze(x, i) q = Unsqueeze(z, j)"""
EXPANDED = (
    CROSSED.replace("p =", "a =").replace("q =", "b =")
    + " k = Constant<value_ints = [1, 8, 8, 8]>() p = Expand(a, k) q = Expand(b, k)"
)
# Each body computes s, of this rank, from x. Rows and columns are equally long, so that a wrong
# axis does not show in a shape.
FORMS = {
    "rows": (f"{ROWS} {UNITS_FIRST}", 2),
    "query": (f"{QUERY} {UNITS_FIRST}", 2),
    "clamped_product": (f"{ROWS} {CLAMPED_PRODUCT}", 2),
    "all_pairs": (f"{CROSSED} {UNITS_FIRST}", 3),
    "all_pairs_expanded": (f"{EXPANDED} {UNITS_FIRST}", 3),
    "all_pairs_of_one_tensor": (f"{EXPANDED.replace('Tanh', 'Identity')} {UNITS_FIRST}", 3),
    "all_pairs_clamped_product": (f"{CROSSED} {CLAMPED_PRODUCT}", 3),
    "constant_table": (f"p = Identity(x) q = Identity(table) {UNITS_FIRST}", 2),
    "moved": (f"{EXPANDED} {UNITS} s = Add(u, v)", 4),
}
TAILS = {
    "none": "y = Cast<to = 1>(s)",
    "magnifying": """f = Cast<to = 1>(s) top = Constant<value_ints = [3]>() w, at = TopK(f, top)
        best = ArgMax<axis = -1>(f) angle = Acos(f) step = Constant<value_float = 1e-8>()
        fine = Div(f, step) level = Cast<to = 7>(fine) all = Concat<axis = -1>(at, best, level)
        y = Cast<to = 1>(all)""",
}


def model_of(form, dtype="float", tail="none", is_reached=True):
    body, rank = FORMS[form]
    declared = f"float[{', '.join('?' * rank)}]"
    body, outputs = f"{body} {TAILS[tail]}", f"{declared} y"
    if tail == "magnifying":
        outputs += f", int64{declared[5:]} at, int64{declared[5:]} level, {declared} angle"
    if not is_reached:
        filler = f"Constant<value = float[{', '.join('1' * rank)}] {{1}}>()"
        body = f"""c = Constant<value = bool {{1}}>() result = If(c) <
            then_branch = yes () => ({declared} o) {{ o = {filler} }},
            else_branch = no () => ({declared} y) {{ {body} }}>"""
        outputs = f"{declared} result"
    return parse(body, dtype, "T[2, 8, 8] x", outputs, table=(8, 8))


def rewritten(model):
    result, report = l2norm.fuse(model)
    assert report.sites or report.notes
    return result


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("form", FORMS)
def test_a_right_rewrite_agrees_ahead_of_a_tail_that_magnifies_rounding(form, dtype):
    model = model_of(form, dtype, "magnifying")
    assert_proven(verified(rewritten(model), model))


FAULTS = [
    *((form, {"min_norm": 1.1e-3}) for form in FORMS if "clamped" not in form),
    ("rows", {"axes": (-2,)}),
    ("rows", {"min_norm": 0.0}),
    ("rows", {"min_norm": 0.0, "min_product": 1e-6}),
    ("rows", {"min_product": 1e-5}),
    ("query", {"min_norm": 0.0, "norm_epsilon": 1e-3}),
    ("clamped_product", {"min_product": 0.0}),
    ("clamped_product", {"min_product": 1.1e-3}),
    ("clamped_product", {"min_product": 0.0, "min_norm": 1e-3}),
    ("clamped_product", {"min_product": 0.0, "min_norm": 1e-3**0.5}),
    ("moved", {"axes": (-2,)}),
]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("form", "fault"), FAULTS, ids=str)
def test_a_fault_differs_in_a_branch_not_taken(form, fault, dtype, monkeypatch):
    plant(monkeypatch, **fault)
    model = model_of(form, dtype, is_reached=False)
    assert_node_differs(verified(rewritten(model), model))


@pytest.mark.parametrize("form", FORMS)
def test_a_right_rewrite_agrees_in_a_branch_not_taken(form):
    model = model_of(form, is_reached=False)
    assert_proven(verified(rewritten(model), model))


def test_the_cosine_of_a_tensor_with_itself():
    model = parse(f"p = Identity(x) q = Identity(x) {UNITS_FIRST}", y="T[n, 6] s")
    assert not failures(verified(fused(model), model))


def test_long_rows_that_nearly_cancel_agree_and_hide_no_epsilon(monkeypatch):
    inputs = "T[3, 20000] p, T[3, 20000] q"
    model = parse(UNITS_FIRST, x=inputs, y="T[3] s")
    assert_proven(verified(fused(model), model))
    plant(monkeypatch, min_norm=1.1e-3)
    model = parse(UNITS_FIRST, "bfloat16", inputs, "T[3] s")
    assert_node_differs(verified(fused(model), model))


def test_a_wrong_function_is_found_without_an_original(tmp_path):
    onnx.save(model := fused(model_of("rows")), path := tmp_path / "model.onnx")
    assert_proven(verify(path))
    (function,) = model.functions
    [*_, last] = (node for node in function.node if node.op_type == "Div")
    last.op_type = "Mul"
    onnx.save(model, path)
    found = {(check.backend, check.case.split(",")[0]) for check in failures(verify(path))}
    assert found == {("ONNX Runtime, fallback", "zero to large rows")}
