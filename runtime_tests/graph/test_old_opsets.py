"""Raising an old opset keeps what each operator computes, or is refused."""

import numpy as np
import onnx
import pytest

import l2norm
from l2norm.graph import fuse_model, load_model, save_model
from runtime_tests.graph.support import assert_same, fuse_checked, make_feeds, parse, run

CHAIN = "n = ReduceL2<axes=[-1]>(x) d = Clip<min=0.25>(n) u = Div(x, d)"
SHAPE = "b, 2, 5, 4"


def after_chain(nodes, opset, rank=4, type_name="float"):
    chain = CHAIN if opset < 11 else "n = ReduceL2<axes=[-1]>(x) d = Max(n, eps) u = Div(x, d)"
    y = f"{type_name}[{', '.join('?' * rank)}] y"
    return parse(f"{chain} {nodes}", f"{type_name}[{SHAPE}] x", y, opset)


def scales(text):
    return f"s = Constant<value=float[4] {{1, 1, {text}}}>()"


STATISTICS = "c = Constant<value=float[2] {1, 2}>() k = Constant<value=float[2] {2, 3}>()"
TENSORFLOW_RESIZE = """r = Constant<value=float[0] {}>() y = Resize<nearest_mode="floor",
    coordinate_transformation_mode="tf_half_pixel_for_nn">(u, r, s)"""
OPERATORS = [
    *((f"y = {op}(u)", 11, 4) for op in ("Hardmax", "Softmax", "LogSoftmax")),
    *((f"y = Hardmax<axis={axis}>(u)", 11, 4) for axis in (0, 2, 3, -1, -2)),
    *(
        (f'{scales(text)} y = Resize<mode="{mode}">(u, s)', 10, 4)
        for text in ("0.7, 0.6", "1.5, 2.5")
        for mode in ("nearest", "linear")
    ),
    (f'{scales("0.7, 2")} y = Resize<mode="linear">(u, s)', 10, 4),
    *((f"{scales(text)} {TENSORFLOW_RESIZE}", 11, 4) for text in ("2, 1.5", "0.6, 0.5")),
    *(
        case
        for mode in ("nearest", "linear")
        for case in (
            (f'y = Upsample<mode="{mode}", scales=[1.0, 1.0, 2.0, 1.5]>(u)', 7, 4),
            (f'{scales("2, 1.5")} y = Upsample<mode="{mode}">(u, s)', 9, 4),
        )
    ),
    (
        """empty = Constant<value=float16[0] {}>() e = Cast<to=1>(empty) n4 = Shape(x)
        y = Resize(u, e, e, n4)""",
        11,
        4,
    ),
    ("y = Clip<max=0.1>(u)", 10, 4),
    ("y = Clip(u)", 10, 4),
    ("y = Dropout<ratio=0.5>(u)", 10, 4),
    ("y, mask = Dropout<ratio=0.5>(u)", 7, 4),
    ("y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=7.0>(u)", 10, 4),
    ('y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], mode="reflect">(u)', 7, 4),
    ("y = Slice<starts=[1], ends=[-1], axes=[2]>(u)", 9, 4),
    ("y = Slice<starts=[1, 1], ends=[3, 9]>(u)", 9, 4),
    ("y, i = TopK<k=2>(u)", 9, 4),
    ("t, i = TopK<k=2>(u) y = Scatter<axis=3>(x, i, t)", 9, 4),
    ("a, y = Split<axis=2, split=[1, 4]>(u)", 12, 4),
    ("a, y = Split<axis=3>(u)", 11, 4),
    ("y = ReduceSum<axes=[1, 2], keepdims=0>(u)", 12, 2),
    ("y = ReduceSum(u)", 11, 4),
    ("v = Unsqueeze<axes=[0, 2]>(u) y = Squeeze<axes=[0]>(v)", 11, 5),
    (f"{STATISTICS} y = BatchNormalization<spatial=1>(u, c, c, c, k)", 7, 4),
    (f"{STATISTICS} y = BatchNormalization(u, c, c, c, k)", 13, 4),
    (f"{STATISTICS} y, m, v, saved_m, saved_v = BatchNormalization(u, c, c, c, k)", 13, 4),
    (
        """t = Constant<value=bool {1}>() y = If(t) <
        then_branch = a () => (float[b, 2, 5, 4] p) { p = Hardmax<axis=2>(u) },
        else_branch = e () => (float[b, 2, 5, 4] q) { q = Softmax(u) }>""",
        11,
        4,
    ),
]


@pytest.mark.parametrize(("nodes", "opset", "rank"), OPERATORS)
def test_each_operator_keeps_its_meaning(nodes, opset, rank):
    assert fuse_checked(after_chain(nodes, opset, rank))[1].sites


@pytest.mark.parametrize("opset", [9, 12])
def test_an_operator_that_onnx_runtime_s_optimiser_wrote(opset):
    model = after_chain("y = LayerNormalization(u, g4)", opset)
    fused, report = l2norm.fuse(model)
    assert report.sites
    assert_same(run(fused, feeds := make_feeds(model)), run(model, feeds), atol=1e-5)


def test_an_epsilon_that_float16_cannot_hold_is_kept():
    nodes = "c = Sub(u, u) e = Clip<min=1e-9>(c) y = Div(e, e)"
    fused, report = l2norm.fuse(model := after_chain(nodes, 10, type_name="float16"))
    assert report.sites
    for kernel in (False, True):
        np.testing.assert_array_equal(run(fused, make_feeds(model), kernel)[0], 1)


def test_constants_take_the_type_of_a_float64_model():
    nodes = "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=7.0>(u)"
    fused, report = l2norm.fuse(after_chain(nodes, 10, type_name="double"))
    assert report.sites
    onnx.checker.check_model(fused, full_check=True)


def test_an_opset_that_onnx_runtime_does_not_run():
    model = after_chain("y = Add<broadcast=1>(u, g4)", 6)
    feeds = make_feeds(model)
    assert_same(run(l2norm.fuse(model)[0], feeds), run(after_chain("y = Add(u, g4)", 7), feeds))


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        (f"{scales('0.7, 1.5')} y = Resize(u, s)", 10, "Resize 'y'.*opset 11"),
        (f"{STATISTICS} y = BatchNormalization<spatial=0>(u, c, c, c, k)", 7, "each position"),
        (f"{STATISTICS} a, m, v, y, w = BatchNormalization(u, c, c, c, k)", 13, "evaluation mode"),
        ("a, y = Dropout(u)", 9, "its mask"),
        ("y = ImageScaler<scale=2.0>(u)", 8, "ImageScaler 'y'.*experimental"),
        ("y = Add<broadcast=1, axis=1>(u, g4)", 6, "Add 'y'.*another definition"),
        ("y = PRelu(u, g4)", 6, "PRelu 'y'.*another definition"),
    ],
)
def test_what_no_later_opset_can_express_is_refused(nodes, opset, message):
    with pytest.raises(l2norm.L2NormError, match=message):
        l2norm.fuse(after_chain(nodes, opset))


@pytest.mark.parametrize("is_external", [False, True])
def test_fusing_in_place_keeps_the_weights(tmp_path, is_external):
    model = after_chain("y = MatMul(u, w)", 11)
    weight = np.random.default_rng(0).standard_normal((4, 1024), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    expected = run(model, feeds := make_feeds(model))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    loaded = load_model(path)
    assert fuse_model(loaded).sites
    save_model(loaded, path)
    assert_same(run(path, feeds), expected, atol=1e-6)
