"""`verify` says "agrees" only for what it compared."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from l2norm.verify import backends, verification, verify
from runtime_tests.verify.pairs import assert_proven, failures, verified
from runtime_tests.verify.test_fused_files import chain, fused, parse, with_tail


def cases_that_fail(result):
    return {check.case for check in failures(result)}


@pytest.fixture
def kernel_with_a_nan(monkeypatch):
    """Whole models get a NaN from the kernel, as when a value is narrowed for it. Nodes do not."""
    real = backends.cpu_kernel

    def spoiled(path, example):
        run = real(path, example)

        def run_spoiled(feeds):
            results = run(feeds)
            if "x" in feeds:
                results[0].flat[-1] = np.nan
            return results

        return run_spoiled

    monkeypatch.setattr(backends, "cpu_kernel", spoiled)


@pytest.mark.usefixtures("kernel_with_a_nan")
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize("rows", [None, [[300, 400]], [[0, 0], [3, 4]]], ids=str)
def test_a_nan_where_the_original_is_finite_differs(rows, dtype, tmp_path):
    """Also beside a NaN of the original's own, which a zero row gives."""
    body = "h = Neg(x) n = ReduceL2<axes = [-1]>(h) y = Div(h, n)"
    model = parse(body, dtype, "T[n, 2] x", "T[n, 2] y")
    onnx.save(fused(model), tmp_path / "fused.onnx")
    for result in (
        verified(fused(model), model, rows and {"x": np.array(rows)}),
        verify(tmp_path / "fused.onnx"),
    ):
        (check,) = (check for check in failures(result) if check.case == "inputs")
        assert check.detail == "1 NaN or Inf where the reference is finite"
        assert result.verdict == "differs"


def test_with_no_original_the_kernel_does_not_vouch_for_itself(tmp_path):
    onnx.save(fused(with_tail("quantiser")), tmp_path / "model.onnx")
    result = verify(tmp_path / "model.onnx")
    assert "inputs" not in {check.case for check in result.checks}
    assert any(
        note.startswith(("inputs,", "inputs:")) and "not compared" in note for note in result.notes
    )


@pytest.mark.parametrize("batch", ["n", "1"])
def test_pooling_that_ignores_the_mask_differs(batch):
    def encoder(pooled):
        body = f"""k = Cast<to = 1>(attention_mask) a = Constant<value_ints = [2]>()
            m = Unsqueeze(k, a) kept = Mul(x, m) p = ReduceMean<axes = [1]>({pooled})"""
        inputs = f"T[{batch}, l, 8] x, int64[{batch}, l] attention_mask"
        return parse(body + chain("p"), x=inputs, y=f"T[{batch}, 1, 8] y")

    assert_proven(verified(fused(encoder("kept")), encoder("kept")))
    assert "inputs" in cases_that_fail(verified(fused(encoder("x")), encoder("kept")))


def embedder(layer, change=lambda name, values: values):
    inputs = "T[n, 8] x, int64[n] ids"
    body = f"e = Gather(table, ids) s = Add(e, x) {layer} {chain('h')}"
    model = parse(body, x=inputs, y="T[n, 16] y", table=(3000, 8), w=(8, 16))
    for tensor in model.graph.initializer:
        values = change(tensor.name, numpy_helper.to_array(tensor).copy())
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def turned(name, values):
    return values.T if name == "w" else values


# The layer `s @ w` as other exporters write it, and how they then store the weights.
OTHER_EXPORTS = {
    "gemm": ("h = Gemm<transB = 1>(s, w)", turned),
    "not_folded": ("t = Transpose(w) h = MatMul(s, t)", turned),
    "not_scaled": (
        "two = Constant<value_float = 2.0>() t = Mul(w, two) h = Gemm(s, t)",
        lambda name, values: values / 2 if name == "w" else values,
    ),
}


def shift_ten_rows(name, values):
    values[1000:1010] += name == "table"
    return values


def swap_two_rows(name, values):
    if name == "table":
        values[[1000, 1001]] = values[[1001, 1000]]
    return values


@pytest.mark.parametrize("export", OTHER_EXPORTS)
def test_weights_are_compared_when_the_operators_differ(export):
    original = embedder(*OTHER_EXPORTS[export])
    result = verified(fused(embedder("h = MatMul(s, w)")), original)
    assert not failures(result)
    assert "2 weights" in {check.case for check in result.checks}
    for change in (shift_ten_rows, swap_two_rows):
        result = verified(fused(embedder("h = MatMul(s, w)", change)), original)
        assert cases_that_fail(result) == {"weight table"}


def test_a_weight_that_matches_none_is_named():
    scaled = "p = MatMul(s, w) two = Constant<value_float = 2.0>() h = Mul(p, two)"
    original = embedder(scaled, OTHER_EXPORTS["not_scaled"][1])
    result = verified(fused(embedder("h = MatMul(s, w)")), original)
    assert not failures(result)
    assert "only the outputs check these weights, which match no other: 'w'" in result.notes


@pytest.mark.parametrize(
    ("ours", "theirs", "effect"),
    [
        ("4", "n", "[4, 6, 8], and the original's takes the shape [any, 6, 8]: it rejects"),
        ("n", "4", "[any, 6, 8], and the original's takes the shape [4, 6, 8]: its other shapes"),
        ("n", "batch", None),
    ],
)
def test_a_fixed_batch_against_a_variable_one_is_reported(ours, theirs, effect):
    model, original = (
        parse(chain(), x=f"T[{batch}, 6, 8] x", y=f"T[{batch}, 6, 8] y") for batch in (ours, theirs)
    )
    notes = verified(fused(model), original).notes
    assert [effect in note for note in notes] == ([True] if effect else [])


def test_a_batch_that_is_variable_only_in_name_differs():
    traced = parse("s = Constant<value_ints = [2, 6, 8]>() r = Reshape(x, s)" + chain("r"))
    result = verified(fused(traced), parse(chain()))
    assert cases_that_fail(result) == {"inputs in a batch of 1"}
    assert result.verdict == "differs"


def test_a_fault_in_verify_itself_is_not_taken_for_a_finding(monkeypatch):
    monkeypatch.setattr(verification.Probe, "kind", property(lambda probe: {}["kind"]))
    with pytest.raises(KeyError):
        verified(fused(parse(chain())), parse(chain()))
