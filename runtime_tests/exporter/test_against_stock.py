"""`verify` on an export, against the stock export of the same model."""

import onnx
import pytest
import torch
from torch.nn.functional import cosine_similarity, linear, normalize

import l2norm
from l2norm import spec
from l2norm.verify import verify
from runtime_tests.exporter.modules import Function, norm, randn, squares
from runtime_tests.exporter.spellings import SPELLINGS, TRAPS
from runtime_tests.verify.pairs import assert_node_differs, assert_proven, failures, plant


def _head(x, weight, gain):
    hidden = linear(x, weight)
    unit = normalize(hidden, dim=-1)
    added = hidden / (norm(hidden, 1) + 1e-8)
    return (
        (unit @ unit.transpose(1, 2)).topk(2).indices,
        added * gain,
        x * torch.rsqrt(squares(x) + 1e-6),
    )


def export_both(model, x, path, dynamo):
    stock = path.with_name("stock.onnx")
    torch.onnx.export(model, (x,), stock, dynamo=dynamo, verbose=False, input_names=["other"])
    l2norm.export(model, (x,), path, dynamo=dynamo)
    return stock


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_export_agrees_until_the_matcher_errs(dtype, path, dynamo, monkeypatch):
    model, x = Function(_head, (16, 8), (16,)).to(dtype), randn(2, 5, 8).to(dtype)
    stock = export_both(model, x, path, dynamo)
    assert_proven(verify(path, stock))
    plant(monkeypatch, sum_epsilon=1e-9)
    l2norm.export(model, (x,), path, dynamo=dynamo)
    assert_node_differs(verify(path, stock))


def test_a_lost_epsilon_is_excused_only_with_its_record(path):
    stock = export_both(Function(lambda x: x / (norm(x) + 1e-8)), randn(2, 8), path, dynamo=True)
    result = verify(path, stock)
    assert_proven(result)
    assert "lost norm_epsilon=1e-08" in result.notes[0]
    model = onnx.load(path)
    (node,) = model.graph.node
    (record,) = (entry for entry in node.metadata_props if entry.key == spec.KEPT_EPSILONS)
    node.metadata_props.remove(record)
    onnx.save(model, path)
    assert_node_differs(verify(path, stock))


@pytest.mark.parametrize(
    "function",
    [lambda x: cosine_similarity(x, x.flip(0)), lambda x: x / (x.abs().sum(-1, True) + 1e-9)],
    ids=["cosine_similarity", "epsilon_outside_our_nodes"],
)
def test_other_places_where_the_stock_export_is_wrong_on_tiny_inputs(function, path, dynamo):
    assert not failures(verify(path, export_both(Function(function), randn(2, 8), path, dynamo)))


@pytest.mark.parametrize("name", sorted({*SPELLINGS, *TRAPS} - {"in_a_branch"}))
def test_each_spelling_agrees(name, path):
    """With the TorchScript exporter, which is the quick one."""
    model, shape, *_ = {**SPELLINGS, **TRAPS}[name]
    result = verify(path, export_both(model, randn(*shape), path, dynamo=False))
    assert not failures(result)
    assert name == "cosine_similarity" or "match no part" not in " ".join(result.notes)
