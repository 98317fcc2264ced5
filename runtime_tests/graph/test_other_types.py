"""Classical models: `ai.onnx.ml`, and values that are not tensors."""

import numpy as np
import onnx
import onnx.parser
import pytest

import l2norm
from l2norm import graph, spec
from runtime_tests.graph.support import op_types, run

X = np.float32([[3, -4], [0, 0]])
Y = np.float32([[0.6, -0.8], [0, 0]])
CHAIN = "n = ReduceL2<axes=[-1]>(x) e = Constant<value=float {1e-12}>() d = Max(n, e) u = Div(x, d)"
ZIP = "z = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 9]>(u)"


def parse(signature, body, opset=17):
    imports = '"ai.onnx.ml": 1' + (f', "": {opset}' if opset else "")
    return onnx.parser.parse_model(
        f"<ir_version: 8, opset_import: [{imports}]> g {signature} {{ {body} }}"
    )


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_zip_map_passes_through(opset, tmp_path):
    model = parse("(float[b, 2] x) => (seq(map(int64, float)) z)", f"{CHAIN} {ZIP}", opset)
    before = model.SerializeToString()
    onnx.save(model, path := tmp_path / "model.onnx")
    graph.fuse_model(loaded := graph.load_model(path))
    graph.save_model(loaded, path)
    fused, report = l2norm.fuse(model)
    assert report.sites
    assert model.SerializeToString() == before
    for result in (fused, onnx.load(path), l2norm.unfuse(fused)):
        assert result.graph.output == model.graph.output
        assert run(result, {"x": X})[0][0] == pytest.approx({7: 0.6, 9: -0.8})


@pytest.mark.parametrize("opset", [11, 17])
def test_map_input_and_sequence_output(opset):
    body = f"""x = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(m) {CHAIN}
        s = SequenceConstruct(u, x)"""
    model = parse("(map(string, float) m) => (seq(float[1, 2]) s)", body, opset)
    fused, report = l2norm.fuse(model)
    assert report.sites
    assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
    np.testing.assert_allclose(run(fused, {"m": {"a": 3.0, "b": -4.0}}, True)[0][0], Y[:1], 1e-6)


def test_optional_and_sequence_inputs():
    body = f"a = OptionalGetElement(o) i = Constant<value_int=0>() x = SequenceAt(a, i) {CHAIN}"
    model = parse("(optional(seq(float[b, 2])) o) => (float[b, 2] u)", body)
    fused, report = l2norm.fuse(model)
    assert report.sites
    assert fused.graph.input == model.graph.input
    np.testing.assert_allclose(run(fused, {"o": [X]}, True)[0], Y, 1e-6)


@pytest.mark.parametrize("opset", [None, 1, 11, 17])
@pytest.mark.parametrize("shape", ["b, 2", "2"])
@pytest.mark.parametrize("dtype", ["float", "double", "int64"])
def test_normalizer(dtype, shape, opset):
    body = 'y = ai.onnx.ml.Normalizer<norm="L2">(x)'
    model = parse(f"({dtype}[{shape}] x) => (float[{shape}] y)", body, opset)
    fused, _ = l2norm.fuse(model)
    onnx.checker.check_model(fused, full_check=True)
    assert op_types(fused.graph) == ["Cast"] * (dtype != "float") + [spec.FORWARD]
    x, y = (X, Y) if "b" in shape else (X[0], Y[0])
    feeds = {"x": x.astype(np.float32 if dtype == "float" else dtype)}
    for result in (run(model, feeds), run(fused, feeds), run(fused, feeds, kernel=True)):
        np.testing.assert_allclose(result[0], y, 1e-6, strict=True)


@pytest.mark.parametrize("attribute", ['<norm="L1">', ""])
def test_other_normalizers_are_listed(attribute):
    model = parse("(float[2] x) => (float[2] y)", f"y = ai.onnx.ml.Normalizer{attribute}(x)")
    assert "not an L2 normalisation" in l2norm.fuse(model)[1].refusals[0].reason


def test_scikit_learn_pipeline():
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer, StandardScaler

    x = np.random.default_rng(0).standard_normal((30, 5), np.float32)
    pipeline = make_pipeline(StandardScaler(), Normalizer(), LogisticRegression())
    fused, report = l2norm.fuse(to_onnx(pipeline.fit(x, np.arange(30) % 3), x))
    assert len(report.sites) == 1
    for kernel in (False, True):
        labels, probabilities = run(fused, {"X": x}, kernel)
        np.testing.assert_array_equal(labels, pipeline.predict(x))
        rows = [list(row.values()) for row in probabilities]
        np.testing.assert_allclose(rows, pipeline.predict_proba(x), atol=1e-6)
