"""What `torch.compile` is given on a GPU that is fast at float64, with the CPU in its place."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from l2norm import L2NormError, spec
from l2norm.torch import L2Normalization, devices, formula, normalize, ops
from runtime_tests.cuda.shapes import WithEpsilon
from runtime_tests.parity.backends import pytorch
from runtime_tests.parity.cases import EPSILON_FORMS, SCALES, Case
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept

NARROW_TYPES = ["float32", "float16", "bfloat16"]


class InFloat64(pytorch.Eager):
    def function(self, case):
        attributes = case.axes, *case.attributes.epsilons
        return lambda x, scale=None: formula.forward_in_float64(x, scale, *attributes)


@pytest.fixture
def fast_at_float64(monkeypatch):
    monkeypatch.setattr(devices, "has_fast_float64", lambda x: True)


def calls_the_kernel(function, *inputs):
    targets = []

    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    return ops.FORWARD in targets


@pytest.mark.parametrize("type_name", NARROW_TYPES)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_formula_meets_the_kernels_bounds_on_every_kind_of_value(type_name, direction):
    variety = itertools.product([(9, 301, 1), (3, 20, 5)], EPSILON_FORMS, SCALES)
    cases = [Case(type_name, shape, (1,), form, scale) for shape, form, scale in variety]
    for name, value in itertools.product(spec.EPSILONS, [5e-324, 1e-50, 1e50, 1e308]):
        cases.append(WithEpsilon(type_name, (8, 12), (1,), name, "each", value))
    assert_promise_kept(InFloat64(), cases, direction)


def test_inductor_keeps_those_bounds(fast_at_float64):
    case = Case("float32", (9, 301), (1,), "min_norm", "each")
    for direction in DIRECTIONS:
        assert_promise_kept(pytorch.Compiled(), [case], direction)


def test_the_compiler_sees_the_formula_unless_the_type_is_float64(fast_at_float64):
    def model(x, scale):
        return normalize(F.gelu(x), scale=scale)

    x, scale = torch.randn(3, 4, 5), torch.randn(4)
    assert not calls_the_kernel(model, x, scale)
    assert calls_the_kernel(model, x.double(), scale.double())


def test_the_cpu_keeps_its_kernel():
    assert calls_the_kernel(normalize, torch.randn(3, 4))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_the_operator(fast_at_float64, strict):
    program = torch.export.export(L2Normalization(), (torch.randn(3, 4),), strict=strict)
    assert ops.FORWARD in [node.target for node in program.graph.nodes]


def test_bad_operands_are_still_refused(fast_at_float64):
    for options, cause in [({"eps": -1.0}, "min_norm"), ({"scale": torch.ones(3)}, "1 or 4")]:
        torch.compiler.reset()
        with pytest.raises(L2NormError, match=cause):
            torch.compile(normalize, backend="eager")(torch.ones(2, 4), **options)
