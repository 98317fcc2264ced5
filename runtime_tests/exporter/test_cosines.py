"""Cosines from PyTorch code: the graphs that they become, and what other tools then do to them."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quant_pre_process, quantize_dynamic
from torch import nn
from torch.nn.functional import cosine_similarity, linear, normalize

import l2norm
from l2norm import spec
from runtime_tests.exporter.modules import Function, assert_matches, nodes, randn, results


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, q, table):
        return self.function(q, table)


def all_pairs(q, table):
    return cosine_similarity(q[:, None], table[None], dim=-1)


def product(q, table):
    return normalize(q) @ normalize(table).T


def ops(path):
    return [node.op_type for node in nodes(path) if node.op_type != "Constant"]


def export_variable(export, model, inputs, path, dynamo):
    """With every size variable."""
    sizes = {name: {0: f"{name}_rows", 1: "width"} for name in ("q", "table")}
    options = {"dynamic_shapes" if dynamo else "dynamic_axes": sizes, "input_names": [*sizes]}
    export(model, inputs, path, dynamo=dynamo, verbose=False, **options)


def stock_then_fuse(model, inputs, path, **options):
    torch.onnx.export(model, inputs, path, external_data=False, **options)
    fused, report = l2norm.fuse(onnx.load(path))
    onnx.save(fused, path)
    return report


both_routes = pytest.mark.parametrize("export", [l2norm.export, stock_then_fuse])

FORMS = {
    "product": (product, torch.float32),
    "linear": (lambda q, table: linear(normalize(q), normalize(table.float())), torch.float16),
    "broadcast": (lambda q, table: all_pairs(q, table.float()), torch.int8),
    "repeated": (
        lambda q, t: cosine_similarity(
            q[:, None].repeat(1, t.shape[0], 1), t[None].expand(q.shape[0], -1, -1), dim=-1
        ),
        torch.float32,
    ),
    "outer": (lambda q, t: q @ t.T / torch.outer(q.norm(dim=1), t.norm(dim=1)), torch.float32),
}


@both_routes
@pytest.mark.parametrize("form", FORMS)
def test_the_table_goes_straight_into_one_node(form, export, path, dynamo):
    function, dtype = FORMS[form]
    model = Pair(function)
    export_variable(export, model, (randn(3, 8), (9 * randn(7, 8)).to(dtype)), path, dynamo)
    assert ops(path) == [spec.PAIRWISE]
    assert_matches(path, model, randn(1, 20), (9 * randn(6, 20)).to(dtype))


@both_routes
def test_all_pairs_of_maps_keep_their_shapes(export, path, dynamo):
    model = Pair(lambda a, b: cosine_similarity(a[:, None], b[None], dim=2))
    inputs = randn(3, 8, 4, 5), randn(2, 8, 4, 5).sin()
    assert not export(model, inputs, path, dynamo=dynamo, verbose=False).refusals
    assert ops(path) == ["Unsqueeze", "Unsqueeze", spec.COSINE]
    assert_matches(path, model, *inputs)


@both_routes
def test_the_angle_of_a_row_with_itself_is_no_nan(export, path, dynamo):
    model, x = Function(lambda x: all_pairs(x, x).acos()), randn(100, 48)
    report = export(model, (x,), path, dynamo=dynamo, verbose=False)
    assert ([site.op for site in report.sites], report.refusals) == ([spec.PAIRWISE], [])
    for (angles,) in results(path, x):
        np.testing.assert_allclose(angles.diagonal(), 0, atol=2e-3)


def test_float32_scores_of_float16_rows_keep_their_precision(path, dynamo):
    table = (1 + randn(2000, 64) / 8).half()
    inputs, stock = (table[:1].clone(), table), path.with_name("stock.onnx")
    torch.onnx.export(Pair(cosine_similarity), inputs, stock, dynamo=dynamo, verbose=False)
    onnx.save(l2norm.fuse(onnx.load(stock))[0], path)
    assert ops(path) == ["Cast", spec.COSINE]
    exact = cosine_similarity(*(x.double() for x in inputs))
    for (scores,) in results(path, *inputs):
        assert scores.dtype == np.float32
        np.testing.assert_allclose(scores, exact, 0, 1e-6)


class Gallery(nn.Module):
    """Rows so alike that 8 bits cannot tell them apart."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("table", 1 + randn(300, 64) / 30)
        self.eval()

    def forward(self, q):
        return self.function(q, self.table)


@both_routes
@pytest.mark.parametrize("is_inlined", [False, True])
def test_dynamic_quantisation_leaves_a_constant_table_in_float(is_inlined, export, path, dynamo):
    model = Gallery(all_pairs)
    queries = model.table[:200].clone()
    assert not export(model, (queries,), path, dynamo=dynamo, verbose=False).refusals
    assert ops(path)[-1] == spec.PAIRWISE
    if is_inlined:
        quant_pre_process(path, path := path.with_name("inlined.onnx"), skip_symbolic_shape=True)
    quantize_dynamic(path, quantised := path.with_name("quantised.onnx"))
    for (scores,) in results(quantised, queries):
        np.testing.assert_array_equal(scores.argmax(1), range(200))


def test_a_product_with_a_constant_table_is_left_only_if_it_is_folded(path, dynamo):
    model, q = Gallery(product), randn(3, 64)
    assert "once at load" in str(l2norm.export(model, (q,), path, dynamo=dynamo))
    assert spec.PAIRWISE not in ops(path)
    assert not l2norm.export(model.half(), (q.half(),), path, dynamo=dynamo).refusals
    assert ops(path) == ["Cast", spec.PAIRWISE, "Cast"]
    assert_matches(path, model, q.half(), tolerance=2e-3)


def test_weights_as_inputs_still_get_the_operator(path):
    l2norm.export(Gallery(all_pairs), (randn(3, 64),), path, keep_initializers_as_inputs=True)
    assert ops(path) == [spec.PAIRWISE]


@pytest.mark.parametrize("function", [all_pairs, product])
def test_a_trainable_export_has_two_normalisations_and_a_matmul(function, path, dynamo):
    model, x = Function(function, (7, 8)), randn(3, 8)
    l2norm.export(model, (x,), path, trainable=True, dynamo=dynamo)
    heavy = [op for op in ops(path) if op not in ("Reshape", "Squeeze", "Transpose", "Unsqueeze")]
    assert heavy == [spec.FORWARD, spec.FORWARD, "MatMul"]
    assert_matches(path, model, x)
