"""The form that a node takes in an engine without the plugin, run where there is no GPU."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from l2norm import spec, trt
from l2norm.bench.models import operator_model
from l2norm.trt import standard_layers
from l2norm.trt.standard_layers import StandardLayers, ThreeSums
from runtime_tests.parity import cases, values
from runtime_tests.parity.backends.onnx_file import OnnxReference, OnnxRuntime
from runtime_tests.parity.backends.tensorrt import TYPES
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept


@pytest.fixture(autouse=True, params=[StandardLayers, ThreeSums])
def form(request, monkeypatch):
    monkeypatch.setattr(standard_layers, "StandardLayers", request.param)


class InOnnxRuntime(OnnxRuntime):
    def session(self, model):
        rewritten = trt.with_standard_layers(onnx.load_from_string(model))
        return super().session(rewritten.SerializeToString())


class InReference(OnnxReference):
    def load(self, model, case):
        return super().load(trt.with_standard_layers(model), case)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("backend", [InOnnxRuntime(False), InReference()], ids=["ORT", "reference"])
def test_it_is_right_on_every_kind_of_value(backend, type_name, direction):
    assert_promise_kept(backend, cases.sample(type_name, 12), direction, values.KINDS)


@pytest.mark.parametrize("name", spec.EPSILONS)
@pytest.mark.parametrize("epsilon", [2.0**-140, 2.0**-70, 2.0**70, 2.0**127])
def test_it_is_right_with_any_epsilon(monkeypatch, name, epsilon):
    monkeypatch.setitem(cases.EPSILON_FORMS, "extreme", {name: epsilon})
    case = cases.Case("float32", (60, 5), (1,), "extreme")
    assert_promise_kept(InReference(), [case], "forward", values.KINDS)


def test_a_small_element_beside_a_huge_one_is_kept():
    x = np.array([2.0**50, 2.0**-70], np.float32)
    model = operator_model(spec.FORWARD, "float32", x.shape, spec.Attributes())
    [y] = InReference().load(model, None)({"X": x})
    np.testing.assert_array_equal(y, x / np.float32(2.0**50))


@pytest.mark.parametrize("backend", [InOnnxRuntime(False), InReference()], ids=["ORT", "reference"])
@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("epsilons", [{}, {"min_norm": 0.5}, {"min_product": 0.25}], ids=str)
@np.errstate(all="ignore")
def test_the_cosine_is_right_on_every_kind_of_value(backend, type_name, epsilons):
    case, attributes = cases.Case(type_name, (40, 7)), spec.CosineAttributes(**epsilons)
    run = backend.load(operator_model(spec.COSINE, type_name, case.shape, attributes), case)
    for kind in values.KINDS:
        a, b, _ = values.make(case, kind)
        wide = a.astype(np.float64), b.astype(np.float64)
        d_a, d_b = (np.maximum(np.linalg.norm(x, axis=1), attributes.min_norm) for x in wide)
        divisor = np.maximum(d_a * d_b, attributes.min_product)
        exact = np.where(divisor == 0, 0, np.multiply(*wide).sum(axis=1) / divisor)
        [cosine] = run({"A": a, "B": b})
        bound = 8 * 2.0**-24 + (a.itemsize == 2) * float(ml_dtypes.finfo(a.dtype).eps) / 2
        np.testing.assert_allclose(cosine.astype(np.float64), exact, 0, bound, err_msg=kind)


@np.errstate(all="ignore")
def run_narrowed(model, x):
    """With every layer and constant in float16, as a weakly typed build is free to choose."""
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "to":
            attribute.i = onnx.TensorProto.FLOAT16
        elif attribute.t.data_type == onnx.TensorProto.FLOAT:
            narrow = onnx.numpy_helper.to_array(attribute.t).astype(np.float16)
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(narrow))
    return ReferenceEvaluator(model).run(None, {"X": x.astype(np.float16)})[0]


@pytest.mark.parametrize("type_name", ["float32", "float16"])
@pytest.mark.parametrize("epsilons", [{}, *({name: 1e-12} for name in spec.EPSILONS)], ids=str)
def test_zero_rows_stay_zero_when_it_is_narrowed_to_float16(type_name, epsilons):
    x = np.array([[0, 0], [3, 4]])
    model = operator_model(spec.FORWARD, type_name, x.shape, spec.Attributes(**epsilons))
    np.testing.assert_allclose(run_narrowed(trt.with_standard_layers(model), x), x / 5, rtol=2e-3)
