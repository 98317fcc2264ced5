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


def test_an_epsilon_outside_our_nodes_that_the_stock_export_loses(path, dynamo):
    model = Function(lambda x: x / (x.abs().sum(-1, True) + 1e-9))
    assert not failures(verify(path, export_both(model, randn(2, 8), path, dynamo)))


def _cosines(x, table):
    return (
        cosine_similarity(x, x.flip(0), eps=1e-6).argmax(),
        cosine_similarity(x[:1], x.exp()).topk(2).indices,
        cosine_similarity(x.sin()[:, None], x.sin()[None], -1).acos(),
        cosine_similarity(x.cos()[:, None], table[None], -1).topk(2).indices,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_cosines_agree_until_the_matcher_errs(dtype, path, dynamo, monkeypatch):
    model, x = Function(_cosines, (7, 8)).to(dtype), randn(5, 8).to(dtype)
    stock = export_both(model, x, path, dynamo)
    assert_proven(result := verify(path, stock))
    assert dynamo or "clamps the product" in " ".join(result.notes)
    plant(monkeypatch, min_norm=1e-4)
    l2norm.export(model, (x,), path, dynamo=dynamo)
    assert len([c for c in failures(verify(path, stock)) if c.case.startswith("node ")]) >= 4


def test_a_clamp_that_the_program_has_on_the_product_must_stay_there(path, monkeypatch):
    def quotient(x):
        z = x.flip(0)
        return (x * z).sum(-1, True) / (norm(x) * norm(z)).clamp_min(1e-8)

    stock = export_both(Function(quotient), randn(2, 8), path, dynamo=False)
    assert_proven(verify(path, stock))
    plant(monkeypatch, min_norm=1e-8, min_product=0.0)
    l2norm.export(Function(quotient), (randn(2, 8),), path, dynamo=False)
    assert_node_differs(verify(path, stock))


@pytest.mark.parametrize("name", sorted({*SPELLINGS, *TRAPS} - {"in_a_branch"}))
def test_each_spelling_agrees(name, path):
    """With the TorchScript exporter, which is the quick one."""
    model, shape, *_ = {**SPELLINGS, **TRAPS}[name]
    result = verify(path, export_both(model, randn(*shape), path, dynamo=False))
    assert not failures(result)
    assert "match no part" not in " ".join(result.notes)
