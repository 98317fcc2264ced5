"""The functions in every form that we write. Their accuracy is held by the parity table."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import l2norm
from l2norm import spec
from l2norm.bench.models import operator_model
from l2norm.graph import add_functions
from l2norm.graph.fallback import STYLE, Style
from runtime_tests.graph.support import fuse_checked, op_types, parse, run
from runtime_tests.parity import measure
from runtime_tests.parity.backends.onnx_file import OnnxFile, OnnxReference, OnnxRuntime, model_of
from runtime_tests.parity.cases import Case, sample

pytestmark = pytest.mark.every_onnxruntime

EVERY_STYLE = ~Style.SCALE_BROADCASTS
BY_POW = Style.STORES_SQUARES | Style.SCALES_THE_NORM
NEWEST_OPSET = onnx.defs.onnx_opset_version()


def rewritten(proto, opset, style=Style.PLAIN, has_rank=True):
    model = ir.from_proto(proto)
    model.opset_imports[""] = opset
    model.graph[0].attributes.add(ir.AttrInt64(STYLE, style.value))
    if not has_rank:
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = None
    add_functions(model)
    return ir.to_proto(model)


class Variant(OnnxFile):
    """A back end of the parity table, on a file that is written another way."""

    is_kernel = False

    def __init__(self, runtime, **form):
        self.runtime, self.form = runtime, form

    def load(self, model, case):
        return self.runtime.load(rewritten(model, **self.form), case)


STOCK = OnnxRuntime(is_kernel=False)
FORMS = {
    "opset 15": Variant(STOCK, opset=15),
    "by Pow": Variant(STOCK, opset=17, style=BY_POW),
    "by Mul": Variant(STOCK, opset=21, style=EVERY_STYLE),
    "scaled last": Variant(STOCK, opset=21, style=EVERY_STYLE & ~Style.SCALES_THE_NORM),
    "unknown rank": Variant(STOCK, opset=17, has_rank=False),
    "newest opset": Variant(OnnxReference(), opset=NEWEST_OPSET),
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
@pytest.mark.parametrize("axis", [1, -2])
def test_empty(axis, shape, scale, direction):
    case = Case("float32", shape, (axis,), scale=scale)
    model = rewritten(model_of(case, direction), opset=18, has_rank=False)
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
    case = Case("float32", (2, 3), (0,), "min_norm", scale)
    model = rewritten(model_of(case, "forward"), 18, style)
    feeds = {"X": np.array([[np.nan, 1], [np.inf, 1], [0, 2]], np.float32).T.copy()}
    (y,) = run(model, feeds | ({"S": np.ones(1, np.float32)} if scale else {}))
    np.testing.assert_array_equal(y.T, [[np.nan, np.nan], [np.nan, 0], [0, 1]])


def test_one_function_serves_nodes_of_two_types_and_any_epsilons():
    body = """n = ReduceL2<axes=[-1]>(x) d = Add(n, eps) y = Div(x, d)
        q = Mul(w, w) s = ReduceSum(q, last) m = Sqrt(s) z = Div(w, m)"""
    model = parse(body, "float[2, 2] x, double[2, 2] w", "float[2, 2] y, double[2, 2] z")
    fused, _ = l2norm.fuse(model)
    assert {"Add", "Mul"}.isdisjoint(op_types(fused.functions[0]))
    y, z = run(fused, {"x": np.float32([[3, 4], [0, 0]]), "w": np.array([[3e-99, 4e-99], [0, 0]])})
    np.testing.assert_allclose(y, [[3 / 5.25, 4 / 5.25], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(z, [[0.6, 0.8], [0, 0]], rtol=1e-15)


@pytest.mark.parametrize("style", [Style.PLAIN, BY_POW, EVERY_STYLE])
def test_scaled_zero_row_under_the_smallest_epsilon(style):
    attributes = spec.Attributes(min_norm=float(np.finfo(np.float32).tiny))
    model = operator_model(spec.SCALED_FORWARD, "float32", (1, 2), attributes, ())
    feeds = {"X": np.zeros((1, 2), np.float32), "S": np.array(64, np.float32)}
    (y,) = run(rewritten(model, 18, style), feeds)
    np.testing.assert_array_equal(y, 0)


@pytest.mark.parametrize("opset", range(13, NEWEST_OPSET + 1))
def test_full_checker(opset):
    for direction, scale in itertools.product(measure.DIRECTIONS, (None, "each")):
        model = rewritten(
            model_of(Case("bfloat16", (2, 3, 4), (1,), scale=scale), direction), opset
        )
        onnx.checker.check_model(model, full_check=True)
        onnx.checker.check_model(l2norm.unfuse(model), full_check=True)


def test_lp_normalization_stays_that_operator_while_the_nodes_share_an_axis():
    for axis, is_kept in ((1, True), (2, False)):
        body = f"u = LpNormalization<axis=1>(x) e = Exp(u) y = LpNormalization<axis={axis}>(e)"
        fused, _ = fuse_checked(parse(body))
        assert ("LpNormalization" in op_types(fused.functions[0])) == is_kept


def test_a_norm_in_double_divides_in_float32_and_keeps_its_range():
    body = """w = Cast<to=11>(x) q = Mul(w, w) s = ReduceSum(q, last) n = Sqrt(s)
        d = Cast<to=1>(n) y = Div(x, d)"""
    fused, _ = l2norm.fuse(parse(body, "float[3, 2] x", "float[3, 2] y"))
    for model in (fused, plain := l2norm.unfuse(fused)):
        (y,) = run(model, {"x": np.float32([[3e-36, 4e-36], [0, 0], [3e36, 4e36]])})
        np.testing.assert_allclose(y, [[0.6, 0.8], [0, 0], [0.6, 0.8]], rtol=1e-6)
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(plain)).graph
    assert [n.outputs[0].dtype for n in graph if n.op_type == "Div"] == [ir.DataType.FLOAT]
    assert l2norm.fuse(plain)[1].sites[0].attributes == spec.Attributes()


@pytest.mark.parametrize("style", [Style.PLAIN, EVERY_STYLE, EVERY_STYLE & ~Style.SCALES_BY_MUL])
@pytest.mark.parametrize(("min_product", "last"), [(0, 0.96), (0.5, 0.48)])
def test_cosine_in_each_form(min_product, last, style):
    attributes = spec.CosineAttributes(min_product=min_product)
    model = rewritten(operator_model(spec.COSINE, "float32", (4, 2), attributes), 18, style)
    a = np.float32([[3, 4], [0, 0], [1, 0], [0.3, 0.4]])
    b = np.float32([[-3, 0], [0, 0], [0, 0], [0.4, 0.3]])
    np.testing.assert_allclose(run(model, {"A": a, "B": b})[0], [-0.6, 0, 0, last], rtol=1e-6)
