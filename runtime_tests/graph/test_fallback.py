"""The functions in every form that we write. Their accuracy is held by the parity table."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import l2norm
from l2norm import spec
from l2norm.bench.models import operator_model
from l2norm.graph import add_functions
from l2norm.graph.fallback import STYLE, Style
from runtime_tests.graph.support import run
from runtime_tests.parity import measure
from runtime_tests.parity.cases import Case, sample

pytestmark = pytest.mark.every_onnxruntime

EVERY_STYLE = Style.SUM_IN_ONE_PASS | Style.MULTIPLY_BY_INVERSE
OPS = {
    ("forward", False): spec.FORWARD,
    ("forward", True): spec.SCALED_FORWARD,
    ("gradient", False): spec.GRADIENT,
    ("gradient", True): spec.SCALED_GRADIENT,
}


def make_model(case, direction, opset, style=Style.PLAIN, has_rank=True):
    op = OPS[direction, case.scale is not None]
    shapes = (case.shape, case.scale_shape) if has_rank else (None, None)
    model = ir.from_proto(operator_model(op, case.type, shapes[0], case.attributes, shapes[1]))
    model.opset_imports[""] = opset
    model.graph[0].meta[STYLE] = style
    add_functions(model)
    return ir.to_proto(model)


def run_any_type(model, feeds):
    """NumPy cannot hand bfloat16 to ONNX Runtime, so it crosses as float32."""
    dtype = next(iter(feeds.values())).dtype
    if dtype.name != "bfloat16":
        return run(model, feeds)
    outer = ir.from_proto(model)
    graph = outer.graph
    for position, value in enumerate(list(graph.inputs)):
        wide = ir.val(value.name, ir.DataType.FLOAT, value.shape)
        cast = ir.node("Cast", [wide], {"to": int(ir.DataType.BFLOAT16)})
        graph[0].prepend(cast)
        value.replace_all_uses_with(cast.outputs[0])
        graph.inputs[position] = wide
    for position, value in enumerate(list(graph.outputs)):
        result = ir.val(f"wide_{value.name}", ir.DataType.FLOAT)
        graph.append(ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)}, outputs=[result]))
        graph.outputs[position] = result
    results = run(ir.to_proto(outer), {name: a.astype(np.float32) for name, a in feeds.items()})
    return [result.astype(dtype) for result in results]


class Backend:
    is_kernel = False

    def __init__(self, execute, **form):
        self.execute, self.form = execute, form

    def _prepare(self, case, direction):
        model = make_model(case, direction, **self.form)
        names = [value.name for value in model.graph.input]
        return lambda *arrays: self.execute(model, dict(zip(names, arrays, strict=False)))

    def forward(self, case):
        call = self._prepare(case, "forward")
        return lambda *arrays: call(*arrays)[0]

    def gradient(self, case):
        call = self._prepare(case, "gradient")
        return lambda *arrays: (*call(*arrays), None)[:2]


@np.errstate(all="ignore")
def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def run_unfused(model, feeds):
    return run_any_type(l2norm.unfuse(model), feeds)


FORMS = {
    "opset 13": Backend(run_any_type, opset=13),
    "opset 14, other style": Backend(run_any_type, opset=14, style=EVERY_STYLE),
    "opset 21, other style": Backend(run_any_type, opset=21, style=EVERY_STYLE),
    "unknown rank": Backend(run_any_type, opset=17, has_rank=False),
    "unfused": Backend(run_unfused, opset=13),
    "newest opset": Backend(run_reference, opset=onnx.defs.onnx_opset_version()),
}


@pytest.mark.parametrize("direction", measure.DIRECTIONS)
@pytest.mark.parametrize("type_name", spec.TYPES)
@pytest.mark.parametrize("form", FORMS)
def test_values(form, type_name, direction):
    kinds = ["zero rows", "around the clamp"]
    measure.assert_promise_kept(FORMS[form], sample(type_name, 6), direction, kinds)


@pytest.mark.parametrize("direction", measure.DIRECTIONS)
@pytest.mark.parametrize("scale", [None, "one", "each"])
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty(shape, scale, direction):
    case = Case("float32", shape, (1,), scale=scale)
    model = make_model(case, direction, opset=18, has_rank=False)
    feeds = {
        value.name: np.ones(case.scale_shape if value.name == "S" else shape, np.float32)
        for value in model.graph.input
    }
    first, *dscale = run(model, feeds)
    assert first.shape == shape
    for result in dscale:
        np.testing.assert_array_equal(result, np.zeros(case.scale_shape, np.float32), strict=True)


@pytest.mark.parametrize("style", [Style.PLAIN, EVERY_STYLE])
@pytest.mark.parametrize("scale", [None, "one"])
def test_nan_and_infinity_stay_in_their_rows(scale, style):
    model = make_model(Case("float32", (3, 2), form="min_norm", scale=scale), "forward", 18, style)
    feeds = {"X": np.array([[np.nan, 1], [np.inf, 1], [0, 2]], np.float32)}
    (y,) = run(model, feeds | ({"S": np.ones(1, np.float32)} if scale else {}))
    np.testing.assert_array_equal(y, [[np.nan, np.nan], [np.nan, 0], [0, 1]])


def test_scaled_zero_row_under_the_smallest_epsilon():
    attributes = spec.Attributes(min_norm=float(np.finfo(np.float32).tiny))
    model = operator_model(spec.SCALED_FORWARD, "float32", (1, 2), attributes, ())
    (y,) = run(model, {"X": np.zeros((1, 2), np.float32), "S": np.array(64, np.float32)})
    np.testing.assert_array_equal(y, 0)


@pytest.mark.parametrize("opset", range(13, onnx.defs.onnx_opset_version() + 1))
def test_full_checker(opset):
    for direction, is_scaled in OPS:
        case = Case("bfloat16", (2, 3, 4), (1,), scale="each" if is_scaled else None)
        onnx.checker.check_model(make_model(case, direction, opset), full_check=True)
