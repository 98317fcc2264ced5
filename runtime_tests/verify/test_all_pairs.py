"""The operator for all pairs, cosines that absorbed a Cast, and all pairs as a MatMul."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from l2norm import spec
from l2norm.verify import verify
from runtime_tests.verify.pairs import assert_node_differs, assert_proven, failures, plant, verified
from runtime_tests.verify.test_dot_products import NORMS, UNITS, UNITS_FIRST
from runtime_tests.verify.test_fused_files import fused, parse

STORED = Path(__file__).parents[1] / "stored"
# Each computes s from p and q. All sizes are equal, so that no fault shows in a shape.
FORMS = {
    "matmul": f"{UNITS} t = Transpose(v) s = MatMul(u, t)",
    "gemm": f"{UNITS} s = Gemm<transB = 1>(u, v)",
    "table_first": f"{UNITS} s = Gemm<transB = 1>(v, u)",
    "outer_product": f"""{NORMS} dp = Max(np, eps) dq = Max(nq, eps) d = Gemm<transB = 1>(dp, dq)
        o = Gemm<transB = 1>(p, q) s = Div(o, d)""",
    "rows": UNITS_FIRST,
}
NARROW = ["float16", "bfloat16", "int8", "uint8"]


def search(form, table="float"):
    body = f"p = Identity(x) q = Cast<to = 1>(table) {FORMS[form]} y = Neg(s)"
    scores = "T[8] y" if form == "rows" else "T[8, 8] y"
    return parse(body, x=f"T[8, 8] x, {table}[8, 8] table", y=scores)


def our_node(model):
    (node,) = (node for node in model.graph.node if node.domain == spec.DOMAIN)
    return node


@pytest.mark.parametrize(
    ("form", "table"),
    [
        *((form, "int8") for form in ("gemm", "table_first", "outer_product")),
        *((form, table) for form in ("matmul", "rows") for table in ("float", *NARROW)),
    ],
)
def test_a_search_agrees_until_its_epsilon_is_wrong(form, table, monkeypatch):
    model = search(form, table)
    result = verified(written := fused(model), model)
    assert_proven(result)
    assert our_node(written).op_type == (spec.COSINE if form == "rows" else spec.PAIRWISE)
    rows = {check.case for check in result.checks if check.case.startswith("zero to large")}
    assert [f" with {table}" in case for case in rows] == [True]
    plant(monkeypatch, min_norm=1.1e-3)
    assert_node_differs(verified(fused(model), model))


def test_swapped_operands_differ():
    edited = fused(model := search("matmul"))
    our_node(edited).input.reverse()
    assert_node_differs(verified(edited, model))


@pytest.mark.parametrize("table", ["float", "int8"])
@pytest.mark.parametrize("operand", [0, 1])
def test_rows_taken_along_the_wrong_axis_differ(operand, table):
    edited = fused(model := search("matmul", table))
    node = our_node(edited)
    edited.graph.node.append(onnx.helper.make_node("Transpose", [node.input[operand]], ["turned"]))
    node.input[operand] = "turned"
    assert_node_differs(verified(edited, model))


def test_one_changed_row_of_a_constant_table_differs():
    def against(table):
        body = f"p = Identity(x) q = Cast<to = 1>(table) {UNITS_FIRST} y = ArgMax<axis = 1>(s)"
        model = parse(body, x="T[n, 1, 8] x", y="int64[n, 1] y")
        model.graph.initializer.append(numpy_helper.from_array(table, "table"))
        return model

    table = np.random.default_rng(0).integers(-99, 99, (3000, 8), np.int8)
    model = against(table)
    assert_proven(verified(fused(model), model))
    table[1234, 0] += 1
    assert_node_differs(verified(fused(against(table)), model))


def test_a_function_that_reads_bytes_without_their_sign_differs(tmp_path):
    model = fused(search("matmul", "int8"))
    (function,) = model.functions
    for node in function.node:
        node.input[:] = ["unsigned" if name == function.input[1] else name for name in node.input]
    cast = onnx.helper.make_node("Cast", [function.input[1]], ["unsigned"], to=2)
    function.node.insert(0, cast)
    onnx.save(model, tmp_path / "model.onnx")
    (check,) = failures(verify(tmp_path / "model.onnx"))
    assert (check.backend, check.verdict) == ("ONNX Runtime, fallback", "differs")


@pytest.mark.parametrize(
    "name", ["jax_outer", "keras_dot_layer", "keras_gallery", "paddle_broadcast"]
)
def test_other_frameworks_files_are_proven(name):
    model = onnx.load(STORED / "frameworks" / f"{name}.onnx")
    assert_proven(verified(fused(model), model))


@pytest.mark.parametrize("fault", ["epsilon", "axis"])
def test_a_fault_in_a_stored_matmul_differs(fault):
    model, original = (onnx.load(STORED / f"v1/all_pairs_{n}.onnx") for n in ("matmul", "original"))
    node = next(node for node in model.graph.node if node.domain == spec.DOMAIN)
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if fault == "epsilon":
        attributes["min_norm"].f = 1e-3
    else:
        attributes["axes"].ints[:] = [0]
    assert_node_differs(verified(model, original))
