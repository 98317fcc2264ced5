from pathlib import Path

import numpy as np
import onnx
import pytest

from l2norm.graph import load_model
from l2norm.inputs import model_inputs
from runtime_tests.cli.running import chain, error_of, run, run_json, write, write_fused

TOKENS = "(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 8] y)"


def checks(*arguments, status):
    return run_json("verify", *arguments, status=status)["checks"]


def failed(*arguments):
    return [check for check in checks(*arguments, status=1) if check["verdict"] == "differs"]


def deep(epsilon):
    """No input can make this node's rows small."""
    return "e = Gather(table, ids)" + chain("e", "unit", epsilon) + "y = MatMul(unit, weight)"


def test_a_true_pair_agrees_on_each_back_end():
    found = checks(write_fused("fused.onnx"), "--against", write("original.onnx"), status=0)
    for backend in ("ONNX Runtime, CPU kernel", "ONNX Runtime, fallback"):
        cases = {check["case"] for check in found if check["backend"] == backend}
        assert {"inputs", "inputs * 0", "inputs * 1e-08", "inputs * 10000"} <= cases
    assert "result: agrees" in run("verify", "fused.onnx").stdout


@pytest.mark.parametrize(
    ("ours", "theirs"), [(1e-12, 1e-3), (1e-3, 1e-12), (1e-12, 1e-11), (1e-12, 0)]
)
def test_another_epsilon_differs(ours, theirs):
    write_fused("fused.onnx", chain("x", "y", ours))
    cases = {
        c["case"]
        for c in failed("fused.onnx", "--against", write("o.onnx", chain("x", "y", theirs)))
    }
    assert {"node y", "inputs * 1e-14"} <= cases
    assert "inputs" not in cases


@pytest.mark.parametrize(
    ("write_model", "case"), [(write, "weight unit_epsilon"), (write_fused, "node unit")]
)
def test_another_epsilon_deep_in_a_model_differs(write_model, case):
    weights = {"table": (50, 8), "weight": (8, 8)}
    write_model("model.onnx", deep(1e-12), TOKENS, **weights)
    run("verify", "model.onnx", "--against", write("true.onnx", deep(1e-12), TOKENS, **weights))
    (check,) = failed("model.onnx", "--against", write("false.onnx", deep(1e-3), TOKENS, **weights))
    assert check["case"] == case


def test_swapped_epsilons_under_other_names_differ():
    def two(first, second, name):
        return "a = Cos(x) b = Exp(a)" + chain("b", name, first) + chain(name, "y", second)

    write_fused("fused.onnx", two(1e-12, 1e-3, "u"))
    assert len(failed("fused.onnx", "--against", write("o.onnx", two(1e-3, 1e-12, "v")))) == 2


def test_another_epsilon_differs_when_the_original_repeats_the_node():
    start = "a = Cos(x) b = Exp(a)"
    write_fused("fused.onnx", start + chain("b", "u") + "y = Add(u, u)")
    write("o.onnx", start + chain("b", "v", 1e-3) + chain("b", "w", 1e-3) + "y = Add(v, w)")
    assert [check["case"] for check in failed("fused.onnx", "--against", "o.onnx")] == ["node u"]


def test_other_weights_or_outputs_differ():
    write_fused("fused.onnx")
    write("scaled.onnx", chain("x", "u") + "c = Constant<value_float = 1.001>() y = Mul(u, c)")
    assert "inputs" in {check["case"] for check in failed("fused.onnx", "--against", "scaled.onnx")}
    run("verify", "fused.onnx", "--against", "scaled.onnx", "--tolerance", "0.01")
    write("turned.onnx", chain("x", "u") + "y = Transpose(u)", "(float[n, 8] x) => (float[8, n] y)")
    assert "another shape" in failed("fused.onnx", "--against", "turned.onnx")[0]["detail"]


def test_a_wrong_fallback_function_differs():
    model = onnx.load(write_fused("fused.onnx"))
    division = next(node for node in model.functions[0].node if node.op_type == "Div")
    division.op_type = "Mul"
    onnx.save(model, "fused.onnx")
    assert {c["backend"] for c in failed("fused.onnx", "--against", write("o.onnx"))} == {
        "ONNX Runtime, fallback"
    }
    run("verify", "fused.onnx", status=1)


def test_nan_in_the_original_is_not_our_failure():
    write_fused("fused.onnx", chain("x", "y", 0))
    shown = run("verify", "fused.onnx", "--against", write("o.onnx", chain("x", "y", 0))).stdout
    assert "the reference gives 16 NaN or Inf, and this 0" in shown


def test_nan_of_our_own_differs():
    write_fused("fused.onnx", chain("x", "u") + "one = Div(x, x) y = Mul(u, one)")
    assert "inputs * 0" in {c["case"] for c in failed("fused.onnx", "--against", write("o.onnx"))}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "double"])
def test_other_types(dtype):
    signature = f"({dtype}[n, 8] x) => ({dtype}[n, 8] y)"
    write_fused("fused.onnx", None, signature)
    run("verify", "fused.onnx", "--against", write("true.onnx", None, signature))
    assert failed("fused.onnx", "--against", write("false.onnx", chain("x", "y", 1e-3), signature))


def test_inputs_with_other_names_and_a_fixed_size():
    write("o.onnx", chain("a", "b"), "(float[5, 8] a) => (float[5, 8] b)")
    run("verify", write_fused("fused.onnx"), "--against", "o.onnx")


def test_given_inputs_that_overflow_the_original():
    np.savez("inputs.npz", x=np.full((3, 8), 1e30))
    arguments = ("--against", write("o.onnx"), "--inputs", "inputs.npz")
    assert "due to the nodes" in run("verify", write_fused("fused.onnx"), *arguments).stdout


@pytest.mark.parametrize("factor", ["1e-8", "1e16"])
def test_squares_that_leave_their_range_inside_the_model(factor):
    body = f"c = Constant<value_float = {factor}>() s = Mul(x, c)" + chain("s", "y", 0)
    run("verify", write_fused("fused.onnx", body), "--against", write("o.onnx", body))
    run("verify", "fused.onnx")


def test_large_integer_outputs_must_be_equal():
    signature = "(float[2, 8] x) => (float[2, 8] y, int64 index)"
    write_fused("fused.onnx", chain("x", "y") + "index = Constant<value_int = 50000>()", signature)
    write("o.onnx", chain("x", "y") + "index = Constant<value_int = 50001>()", signature)
    assert failed("fused.onnx", "--against", "o.onnx")


def test_masked_logits_hide_no_difference():
    masked = "m = Constant<value_floats = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1e9]>()"
    write_fused("fused.onnx", chain("x", "u") + masked + "y = Add(m, u)")
    write("o.onnx", chain("x", "u") + masked + "y = Sub(m, u)")
    assert "inputs" in {check["case"] for check in failed("fused.onnx", "--against", "o.onnx")}


@pytest.mark.parametrize("size", ["n=0", "n=2"])
def test_outputs_that_are_empty_or_all_nan_are_no_agreement(size):
    write_fused("fused.onnx", "a = Abs(x) b = Neg(a) c = Sqrt(b)" + chain("c", "y"))
    assert "no finite value" in error_of("verify", "fused.onnx", "--size", size)


@pytest.mark.parametrize("name", ["model.ort", "model\udcff.onnx"], ids=["ort", "not_utf8"])
def test_names_that_onnx_runtime_cannot_open(name):
    run("verify", Path(write_fused("fused.onnx")).rename(name))


def test_infinity_is_null_in_json():
    assert checks(write_fused("fused.onnx"), "--tolerance", "inf", status=0)[1]["limit"] is None


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"z": np.ones((3, 8))}, "needs ['x']"),
        ({"x": np.ones((3, 7))}, "shape [3, 7]"),
        ({"x": np.array([print], object)}, "allow_pickle"),
        ({"x": np.full((3, 8), 1e300)}, "float32 cannot"),
        ({"x": np.ones((3, 8), complex)}, "complex128"),
    ],
)
def test_bad_inputs_get_one_message(arrays, cause):
    np.savez("inputs.npz", **arrays)
    assert cause in error_of("verify", write_fused("fused.onnx"), "--inputs", "inputs.npz")


@pytest.mark.parametrize(
    ("size", "cause"),
    [("n", "NAME=SIZE"), ("m=3", "['n']"), ("n=999999999", "limit"), ("x=2x7", "--size NAME")],
)
def test_bad_sizes_get_one_message(size, cause):
    assert cause in error_of("verify", write_fused("fused.onnx"), "--size", size)


def test_a_model_that_cannot_run_is_status_2():
    write_fused("fused.onnx", chain("x", "u") + "y = Unheard(u)")
    found = checks("fused.onnx", "--against", write("o.onnx"), status=2)
    assert "Unheard" in found[-1]["detail"]


def test_generated_inputs_fit_the_model():
    model = load_model(write("model.onnx", deep(0), TOKENS, table=(5, 8), weight=(8, 8)))
    feeds = model_inputs(model, sizes=["length=100"])
    assert feeds["ids"].shape == feeds["mask"].shape == (2, 100)
    assert set(feeds["ids"].flat) == {0, 1, 2, 3, 4}
    assert feeds["mask"].sum(axis=1).tolist() == [75, 50]
