"""Both cosine operators in standard ones: as a function, unfused, and as TensorRT's layers."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import l2norm
from l2norm import reference, spec
from l2norm.errors import L2NormError
from l2norm.graph import add_functions
from l2norm.graph.fallback import STYLE, Style
from l2norm.graph.unfusion import expand_nodes
from l2norm.trt.standard_layers import StandardLayers
from runtime_tests.graph.support import op_types, parse, run

pytestmark = pytest.mark.every_onnxruntime

NAMES = {np.float64: "double", np.float32: "float", np.float16: "float16", np.int8: "int8"}
TOLERANCES = {np.float64: 1e-14, np.float32: 1e-6, np.float16: 1e-3}


def rows(shape, dtype):
    values = np.random.default_rng(len(shape)).integers(-99, 99, shape).astype(dtype)
    values[..., :1, :] = 0
    return values


def model_of(op, *pairs, style=Style.PLAIN, has_rank=True, **attributes):
    """A node for each pair of arrays, and the feeds."""

    def declared(dtype, shape):
        return f"{NAMES[dtype.type]}{list(shape) if has_rank else []}"

    feeds = {f"{side}{i}": x for i, pair in enumerate(pairs) for side, x in zip("ab", pair)}  # noqa: B905
    settings = ", ".join(f"{k}={v}" for k, v in {**attributes, STYLE: style.value}.items())
    proto = parse(
        " ".join(f"c{i} = ai.l2norm.{op}<{settings}>(a{i}, b{i})" for i in range(len(pairs))),
        ", ".join(f"{declared(x.dtype, x.shape)} {name}" for name, x in feeds.items()),
        ", ".join(f"{NAMES[np.result_type(*pair).type]}[] c{i}" for i, pair in enumerate(pairs)),
    )
    model = ir.from_proto(proto)
    add_functions(model)
    return ir.to_proto(model), feeds


def forms(model):
    yield model
    yield l2norm.unfuse(model)
    if all(
        value.type.tensor_type.elem_type != onnx.TensorProto.DOUBLE for value in model.graph.input
    ):
        expand_nodes(layers := ir.from_proto(model), lambda _: StandardLayers)
        yield ir.to_proto(layers)


def assert_right(op, *pairs, min_product=0.0, **options):
    model, feeds = model_of(op, *pairs, min_product=min_product, **options)
    exact = (
        reference.cosine_similarity if op == spec.COSINE else reference.pairwise_cosine_similarity
    )
    for form in forms(model):
        for c, (a, b) in zip(run(form, feeds), pairs, strict=True):
            expected = exact(a, b, spec.Attributes(), min_product)
            assert (c.dtype, c.shape) == (np.result_type(a, b), expected.shape)
            np.testing.assert_allclose(c, expected, 0, TOLERANCES[c.dtype.type])
            assert (np.abs(c) <= 1).all()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("has_rank", [True, False])
@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 5), (4, 5)), ((2, 3, 5), (4, 5)), ((3, 5), (2, 4, 5)), ((2, 1, 3, 5), (1, 6, 4, 5))],
)
def test_all_pairs_at_each_rank(a, b, has_rank, dtype):
    assert_right(spec.PAIRWISE, (rows(a, dtype), rows(b, dtype)), has_rank=has_rank)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("min_product", [0.0, 16384.0])
@pytest.mark.parametrize("op", spec.COSINES)
@pytest.mark.parametrize("style", [Style.PLAIN, ~Style.PLAIN, ~Style.MULTIPLIES_A_BY_B])
def test_equal_rows_do_not_pass_1_in_any_style(style, op, min_product, dtype):
    x = rows((100, 5), dtype)
    assert_right(op, (x, x), min_product=min_product, style=style & ~Style.NARROWS_THE_NORM)


@pytest.mark.parametrize("op", spec.COSINES)
@pytest.mark.parametrize("types", list(itertools.permutations(NAMES, 2)))
def test_a_narrower_input(op, types):
    assert_right(op, tuple(rows((4, 5), dtype) for dtype in types))


def test_one_function_serves_nodes_of_other_types_and_ranks():
    matrices = rows((3, 5), np.float32), rows((4, 5), np.int8)
    assert_right(spec.PAIRWISE, matrices, (rows((2, 3, 5), np.float64),) * 2)
    assert_right(spec.PAIRWISE, matrices, (rows((3, 5), np.float64),) * 2, style=Style.IS_A_MATMUL)
    with pytest.raises(L2NormError, match="swap the inputs"):
        model_of(spec.PAIRWISE, matrices, matrices[::-1])


@pytest.mark.parametrize(("a", "b"), [((0, 5), (4, 5)), ((3, 5), (0, 5)), ((2, 0, 5), (4, 5))])
@pytest.mark.parametrize("style", [Style.PLAIN, Style.IS_A_MATMUL])
def test_an_empty_set(a, b, style):
    model, feeds = model_of(spec.PAIRWISE, (rows(a, np.float32), rows(b, np.float32)), style=style)
    assert run(model, feeds)[0].shape == (*a[:-1], b[0])


@pytest.mark.parametrize("op", spec.COSINES)
def test_a_nan_stays_in_its_pairs(op):
    x = np.float32([[np.nan, 1], [3, 4]])
    model, feeds = model_of(op, (x, x))
    for form in forms(model):
        np.testing.assert_allclose(run(form, feeds)[0].ravel()[[0, -1]], [np.nan, 1], 1e-6)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_float64_broadcast_of_all_pairs_loads_once_it_is_fused(batch):
    a, b = rows((*batch, 3, 1, 5), np.float64) + 1, rows((*batch, 1, 4, 5), np.float64) + 1
    body = "u = LpNormalization(a) v = LpNormalization(b) p = Mul(u, v) y = ReduceSum(p, last)"
    model = parse(body, f"double{list(a.shape)} a, double{list(b.shape)} b", "double[] y")
    fused, report = l2norm.fuse(model)
    assert [site.op for site in report.sites] == [spec.PAIRWISE]
    (expected,) = run(model, feeds := {"a": a, "b": b})
    for kernel in (True, False):
        np.testing.assert_allclose(run(fused, feeds, kernel)[0], expected, 0, 1e-14)


def test_all_pairs_for_an_accelerator():
    a, b = rows((3, 5), np.float32), rows((4, 5), np.int8)
    model, feeds = model_of(spec.PAIRWISE, (a, b))
    plain = l2norm.unfuse(model, lp_normalization=True)
    assert {"LpNormalization", "MatMul"} < set(op_types(plain.graph))
    np.testing.assert_allclose(run(plain, feeds)[0], run(model, feeds)[0], 0, 1e-6)
