"""Small models in ONNX's text syntax, and the checks that every rewrite must pass."""

import re

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import l2norm
from l2norm import spec
from runtime_tests.verify.pairs import failures, verified

CONSTANTS = {
    "eps": "float eps = {0.25}",
    "eps1": "float[1] eps1 = {0.25}",
    "zero": "float zero = {0}",
    "one": "float one = {1}",
    "two": "float two = {2}",
    "four": "float four = {4}",
    "half": "float half = {0.5}",
    "minus_half": "float minus_half = {-0.5}",
    "last": "int64[1] last = {-1}",
    "first": "int64[1] first = {0}",
    "second": "int64[1] second = {1}",
    "third": "int64[1] third = {2}",
    "g3": "float[3, 1] g3 = {2, -3, 5}",
    "g4": "float[4] g4 = {2, -3, 5, 7}",
}
NORM = "n = ReduceL2<axes=[-1]>(x)"
SUM = "q = Mul(x, x) s = ReduceSum(q, last)"


def parse(body, x="float[b, 3, 4] x", y="float[b, 3, 4] y", opset=17, functions="", ir_version=8):
    """A model with these nodes, and those of CONSTANTS that they name."""
    used = ", ".join(text for name, text in CONSTANTS.items() if re.search(rf"\b{name}\b", body))
    imports = f'"": {opset}' + (', "local": 1' if functions else "")
    return onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{imports}]>"
        f"model ({x}) => ({y}) {f'<{used}>' if used else ''} {{ {body} }} {functions}"
    )


def run(model, feeds, kernel=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if kernel:
        l2norm.ort.register(options)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def make_feeds(model, batch=5):
    """Each input's slices differ in size, so that rows fall on both sides of an epsilon."""
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or batch for dim in tensor.shape.dim]
        sizes = np.resize([1, 0.1, 0, 1e-3, 9], shape[:1]).reshape(shape[:1] + [1] * len(shape[1:]))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[value.name] = np.asarray(rng.standard_normal(shape) * sizes, dtype)
    return feeds


def assert_same(actual, expected, rtol=2e-5, atol=None):
    """Where the original divides 0 by 0, we give 0."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        defined = ~np.isnan(theirs)
        np.testing.assert_allclose(
            ours[defined], theirs[defined], rtol=rtol, atol=atol or rtol * 1e-2
        )


def fuse_checked(model, feeds=None, rtol=2e-5):
    """Fuse; the result is valid, stable, and computes the same with kernel, function or neither."""
    before = model.SerializeToString()
    fused, report = l2norm.fuse(model)
    assert model.SerializeToString() == before
    if not (report.sites or report.notes):
        assert fused == model
        return fused, report
    again, second_report = l2norm.fuse(fused)
    assert again == fused
    assert not second_report.sites
    unfused = l2norm.unfuse(fused)
    assert spec.DOMAIN.encode() not in unfused.SerializeToString()
    if all(value.type.tensor_type.HasField("shape") for value in model.graph.input):
        onnx.checker.check_model(fused, full_check=True)
        onnx.checker.check_model(unfused, full_check=True)
    feeds = feeds or make_feeds(model)
    expected = run(model, feeds)
    for actual in (run(fused, feeds), run(fused, feeds, kernel=True), run(unfused, feeds)):
        assert_same(actual, expected, rtol)
    assert not failures(verified(fused, model, feeds))
    return fused, report


def op_types(graph):
    return [node.op_type for node in graph.node if node.op_type != "Constant"]
