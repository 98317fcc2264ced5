"""Fused files that `onnx.compose` has renamed or merged."""

import onnx
import pytest
from onnx import compose

import l2norm
from l2norm import graph, spec
from runtime_tests.graph.support import NORM, assert_same, make_feeds, op_types, parse, run
from runtime_tests.verify.pairs import failures, verified

PLAIN = f"{NORM} d = Max(n, eps) y = Div(x, d)"
SCALED = f"{NORM} d = Add(n, half) u = Div(x, d) y = Mul(u, g4)"


def fused(body):
    return l2norm.fuse(parse(body))[0]


def merged(first, second):
    return compose.merge_models(first, second, [("y", "x")], prefix1="a_", prefix2="Second")


@pytest.mark.parametrize(
    ("combine", "bodies", "operators"),
    [
        (lambda model: compose.add_prefix(model, "a/"), [PLAIN], [spec.FORWARD]),
        (merged, [SCALED, SCALED], [spec.SCALED_FORWARD] * 2),
        (merged, [PLAIN, SCALED], [spec.FORWARD, spec.SCALED_FORWARD]),
        (merged, [SCALED, PLAIN], [spec.SCALED_FORWARD, spec.FORWARD]),
    ],
)
def test_fuse_restores_our_nodes(combine, bodies, operators):
    stock, renamed = (combine(*map(make, bodies)) for make in (parse, fused))
    restored, report = l2norm.fuse(renamed)
    assert [site.op for site in report.sites] == op_types(restored.graph) == operators
    assert {function.name for function in restored.functions} == set(operators)
    onnx.checker.check_model(restored, full_check=True)
    unfused = l2norm.unfuse(renamed)
    assert spec.DOMAIN.encode() not in unfused.SerializeToString()
    expected = run(stock, feeds := make_feeds(stock))
    for actual in run(restored, feeds), run(restored, feeds, kernel=True), run(unfused, feeds):
        assert_same(actual, expected)
    assert not failures(verified(restored, stock, feeds))


def test_until_then_they_are_ordinary_functions():
    renamed = merged(fused(PLAIN), fused(SCALED))
    loaded = graph.from_proto(renamed)
    assert not graph.our_nodes(loaded)
    feeds = make_feeds(renamed)
    assert_same(run(graph.to_proto(loaded), feeds, kernel=True), run(renamed, feeds))
