"""The inputs that `verify` and `bench` make up."""

import pytest

from l2norm.graph import load_model
from l2norm.inputs import model_inputs
from runtime_tests.cli.running import chain, run, write


def shape_for(body, declared, sizes=(), **weights):
    model = load_model(write("m.onnx", body, f"({declared} x) => (float[?] y)", **weights))
    return model_inputs(model, sizes=sizes)["x"].shape


@pytest.mark.parametrize(
    ("body", "declared", "weight", "shape"),
    [
        ("y = Conv(x, w)", "n, c, h, v", (8, 3, 3, 3), (2, 3, 32, 32)),
        ("y = Conv<group = 2>(x, w)", "?, ?, ?", (8, 3, 3), (2, 6, 32)),
        ("y = ConvTranspose(x, w)", "n, c, l", (5, 3, 3), (2, 5, 32)),
        (
            "t = Transpose<perm = [0, 3, 1, 2]>(x) f = Cast<to = 1>(t) y = Conv(f, w)",
            *("n, h, v, c", (8, 3, 3, 3), (2, 32, 32, 3)),
        ),
        ("e = Tanh(x) y = MatMul(e, w)", "n, l, d", (7, 9), (2, 32, 7)),
        ("y = Gemm<transB = 1>(x, w)", "n, d", (7, 9), (2, 9)),
        ("y = MatMul(x, w)", "d, d", (7, 9), (7, 7)),
    ],
)
def test_a_size_follows_from_the_first_weight(body, declared, weight, shape):
    assert shape_for(body, f"float[{declared}]", w=weight) == shape


def test_a_size_that_the_user_gives_wins():
    assert shape_for("y = MatMul(x, w)", "float[n, d]", ["d=5"], w=(7, 9)) == (2, 5)


@pytest.mark.parametrize("positions", ["p = Identity(table)", "p = Gather(table, ids)"])
def test_clip_with_every_size_named(positions):
    """As optimum exports it. Its 10 positions are 3 by 3 patches, and the class."""
    body = f"""patches = Conv<strides = [4, 4]>(pixel_values, w)
        s = Constant<value_ints = [0, 8, -1]>() flat = Reshape(patches, s)
        tokens = Transpose<perm = [0, 2, 1]>(flat) first = ReduceMax<axes = [1]>(tokens)
        all = Concat<axis = 1>(first, tokens) ids = Constant<value_ints = {list(range(10))}>()
        {positions} h = Add(all, p) {chain("h", "y")}"""
    inputs = "float[image_batch_size, num_channels, height, width] pixel_values"
    write("clip.onnx", body, f"({inputs}) => (float[?, 10, 8] y)", w=(8, 3, 4, 4), table=(10, 8))
    assert model_inputs(load_model("clip.onnx"))["pixel_values"].shape == (2, 3, 12, 12)
    run("fuse", "clip.onnx", "-o", "fused.onnx")
    run("verify", "fused.onnx", "--against", "clip.onnx")


def test_each_model_may_fix_another_size():
    ours, theirs = (
        load_model(write("m.onnx", None, f"(float[{shape}] x) => (float[{shape}] y)"))
        for shape in ("5, d", "n, 7")
    )
    assert model_inputs(ours, original=theirs)["x"].shape == (5, 7)


@pytest.mark.parametrize(
    "declared", ["int64[n, l]", "bool[1, 2]", "float[n, l, 1]", "float16[n, 1, l, l]", "int32[9]"]
)
def test_each_row_of_a_mask_hides_some_and_shows_some(declared):
    signature = f"({declared} attention_mask) => (float[?] y)"
    model = load_model(write("m.onnx", "y = Cast<to = 1>(attention_mask)", signature))
    mask = model_inputs(model)["attention_mask"].squeeze()
    assert mask[..., 0].all()
    assert not mask[..., -1].any()
