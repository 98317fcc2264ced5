"""`l2norm.export` as a stand-in for `torch.onnx.export`."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, normalize
from torch.onnx._internal.torchscript_exporter import registration

import l2norm
from runtime_tests.exporter.modules import (
    Function,
    assert_matches,
    fused_nodes,
    needs_jit,
    nodes,
    norm,
    randn,
    results,
)

X = randn(3, 4)


def encoder():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 512), Function(normalize)).eval()


def test_names_and_dynamic_shapes(path, dynamo):
    sizes = {0: "batch", 1: "tokens"}
    dynamic = {"dynamic_shapes": (sizes,)} if dynamo else {"dynamic_axes": {"linear": sizes}}
    model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: normalize(x, dim=-1))).eval()
    # Both names are also names of values inside the graph.
    names = {"input_names": ["linear"], "output_names": ["expand"]}
    report = l2norm.export(model, randn(2, 3, 4), path, dynamo=dynamo, **names, **dynamic)
    graph = onnx.load(path).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["linear", "expand"]
    assert [d.dim_param for d in graph.input[0].type.tensor_type.shape.dim[:2]] == [
        "batch",
        "tokens",
    ]
    assert [site.module for site in report.sites] == ["1"]
    assert_matches(path, model, randn(5, 7, 4))


def test_keyword_inputs(path, dynamo):
    l2norm.export(Function(normalize), (), path, kwargs={"x": X}, dynamo=dynamo)
    assert_matches(path, Function(normalize), X)


def test_a_file_object(path, dynamo):
    with path.open("wb") as file:
        l2norm.export(encoder(), (X,), file, dynamo=dynamo)
    assert_matches(path, encoder(), X)


def test_modules_as_functions(path):
    model = nn.Sequential(encoder(), Function(lambda x: normalize(x + 1, eps=0.5)))
    l2norm.export(model, (X,), path, dynamo=False, export_modules_as_functions={nn.Linear})
    assert {function.name for function in onnx.load(path).functions} == {
        "Linear",
        "L2Normalization",
    }
    assert_matches(path, model, X)


def test_an_exported_program_is_used_and_not_changed(path):
    program = torch.export.export(encoder(), (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    before = str(program)
    assert len(l2norm.export(program, (), path).sites) == 1
    assert str(program) == before
    assert_matches(path, encoder(), randn(7, 4))


@needs_jit
def test_a_scripted_model(path):
    model = torch.jit.script(nn.CosineSimilarity())
    assert len(l2norm.export(model, (X, X + 1), path, dynamo=False).sites) == 1
    assert_matches(path, model, X, X + 1)


@pytest.mark.parametrize("other", [(4,), (5, 1, 4), (3, 1)])
def test_cosine_similarity_broadcasts_under_torchscript(other, path):
    model = Function(lambda x, y: cosine_similarity(x, y, dim=-1), other)
    l2norm.export(model, (X,), path, dynamo=False)
    assert_matches(path, model, X)


def test_cosine_similarity_takes_integers_under_torchscript(path):
    model = Function(lambda x: cosine_similarity(x, (9 * x).long()))
    l2norm.export(model, (X,), path, dynamo=False)
    assert_matches(path, model, X)


@pytest.mark.parametrize(
    ("use_dynamo", "opset", "written"),
    [(False, 11, 15), (False, 17, 17), (True, 17, 18), (True, 21, 21), (True, 23, 23)],
)
def test_opsets(use_dynamo, opset, written, path):
    report = l2norm.export(encoder(), (X,), path, dynamo=use_dynamo, opset_version=opset)
    assert any("not the requested" in note for note in report.notes) == (opset != written)
    model = onnx.load(path)
    assert {entry.domain: entry.version for entry in model.opset_import}[""] == written
    assert 8 <= model.ir_version <= (10 if opset <= 21 else 11)
    assert len(fused_nodes(path)) == 1
    assert_matches(path, encoder(), X)


@pytest.mark.parametrize("external", [True, False])
def test_external_data(external, path):
    l2norm.export(encoder(), (X,), path, external_data=external)
    assert (
        sorted(file.name for file in path.parent.iterdir())
        == [path.name, f"{path.name}.data"][: 1 + external]
    )
    assert_matches(path, encoder(), X)


@pytest.mark.parametrize("with_values", [True, False])
def test_weights_as_inputs_can_be_replaced(with_values, path, dynamo):
    model = Function(lambda x, epsilon: normalize(x) + x / (norm(x) + epsilon), (1,))
    options = {"keep_initializers_as_inputs": True, "export_params": with_values}
    l2norm.export(model, (X,), path, dynamo=dynamo, input_names=["x"], **options)
    assert (
        "weights.0" in {tensor.name for tensor in onnx.load(path).graph.initializer}
    ) == with_values
    (y,) = l2norm.ort.session(path).run(None, {"x": X.numpy(), "weights.0": np.float32([7])})
    np.testing.assert_allclose(y, model.function(X, 7), rtol=1e-6)


def test_optimize_false_leaves_the_rest_of_the_graph(path):
    model = Function(lambda x: normalize(x) + 0.0)
    l2norm.export(model, (X,), path, optimize=False)
    assert "Add" in {node.op_type for node in nodes(path)}
    assert_matches(path, model, X)


def test_the_report_counts_the_nodes_in_the_file(path):
    report = l2norm.export(Function(lambda x: normalize(x) + normalize(x)), (X,), path)
    assert [site.name for site in report.sites] == [node.name for node in fused_nodes(path)]


def test_the_users_translations_are_used(path):
    from onnxscript import opset18

    table = {torch.ops.aten.sin.default: lambda x: opset18.Cos(x)}
    l2norm.export(
        Function(lambda x: normalize(x.sin())), (X,), path, custom_translation_table=table
    )
    assert_matches(path, Function(lambda x: normalize(x.cos())), X)


def test_the_users_torchscript_translations_are_used_and_kept(path):
    def subtract(g, a, b, alpha):
        return g.op("Sub", a, b)

    torch.onnx.register_custom_op_symbolic("aten::add", subtract, 17)
    try:
        l2norm.export(Function(lambda x: x + 1.0), (X,), path, dynamo=False, opset_version=17)
        assert registration.registry.get_function_group("aten::add").get(17) is subtract
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::add", 17)
    assert_matches(path, Function(lambda x: x - 1.0), X)


@pytest.mark.parametrize("trainable", [False, True])
def test_our_own_pytorch_operator(trainable, path, dynamo):
    model = nn.Sequential(nn.Linear(4, 4), Function(l2norm.torch.normalize)).eval()
    report = l2norm.export(model, (X,), path, dynamo=dynamo, trainable=trainable)
    assert len(report.sites) == len(fused_nodes(path)) == 1
    assert_matches(path, model, X)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_model_and_pytorch_are_left_as_they_were(trainable, path, dynamo):
    layers = (nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4).eval(), Function(normalize))
    model = nn.Sequential(*layers)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    symbolics = registration.registry.get_function_group("aten::cosine_similarity")
    mode = {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING}
    l2norm.export(model, (X,), path, dynamo=dynamo, trainable=trainable, **mode)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, False, False]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert registration.registry.get_function_group("aten::cosine_similarity") is symbolics


class Caching(nn.Module):
    """Its first forward pass leaves a buffer and an attribute that belong together."""

    def __init__(self):
        super().__init__()
        self.weight, self.unit = nn.Parameter(randn(4, 4)), None
        self.eval()

    def forward(self, x):
        if self.unit is None:
            self.unit = normalize(self.weight)
            self.register_buffer("offset", torch.ones(4), persistent=False)
        return x @ self.unit + self.offset


def test_a_cache_neither_stays_in_the_model_nor_freezes_a_parameter(path, dynamo):
    model = Caching()
    l2norm.export(model, (X,), path, dynamo=dynamo, trainable=True)
    assert model.unit is None
    assert not list(model.buffers())
    assert [node.input[0] for node in fused_nodes(path)] == ["weight"]
    assert_matches(path, model, X)


def test_a_failed_export_names_the_operator_and_keeps_the_old_file(path, dynamo):
    l2norm.export(encoder(), (X,), path)
    with pytest.raises(l2norm.L2NormError, match="digamma"):
        l2norm.export(Function(torch.digamma), (X,), path, dynamo=dynamo)
    assert next(results(path, X))[0].shape == (3, 512)


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(l2norm.L2NormError, match="not None"):
        l2norm.export(None, (), None)
    with pytest.raises(l2norm.L2NormError, match="folder"):
        l2norm.export(None, (), tmp_path / "missing" / "model.onnx")
