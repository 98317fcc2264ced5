"""A fused file comes through other tools as well as the stock file does, and `fuse` restores it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import l2norm
from l2norm import spec
from runtime_tests.graph.support import NORM, parse, run
from runtime_tests.graph.tools import PIPELINES, through

NEWEST_OPSET = 26  # that ONNX Runtime runs
STORED = Path(__file__).parents[1] / "stored" / "v1"
WIDTH = 16
CHAINS = {
    "max": "n = ReduceL2{axes} d = Max(n, tiny) u = Div(h, d)",
    "normalize": "n = ReduceL2{axes} c = Clip(n, tiny) k = Shape(h) d = Expand(c, k) u = Div(h, d)",
    "added": "n = ReduceL2{axes} d = Add(n, tiny) u = Div(h, d)",
    "bare": "n = ReduceL2{axes} u = Div(h, n)",
    "power": "q = Pow(h, two) s = ReduceSum(q, axis) n = Sqrt(s) d = Add(n, tiny) u = Div(h, d)",
    "tensorflow": "q = Mul(h, h) s = ReduceSum(q, axis) m = Max(s, tiny) n = Sqrt(m) "
    "r = Reciprocal(n) u = Mul(h, r)",
}
ENDINGS = {"plain": "y = Neg(u)", "scaled": "y = Mul(u, g)", "temperature": "y = Div(u, eps)"}

COSINE = """m = ReduceL2<axes=[-1]>(x) e = Max(m, tiny) v = Div(x, e) p = Mul(u, v)
    y = ReduceSum(p, axis)"""


def layer_and_chain(chain, ending, on_channels, opset):
    """A MatMul or a Conv, and feeds that give it rows with norms from 20 down to 0.5."""
    rng, axis = np.random.default_rng(0), 1 if on_channels else -1
    tail = (3, 2) if on_channels else ()
    axes = "(h, axis)" if opset >= 18 else f"<axes=[{axis}]>(h)"
    last = COSINE if ending == "cosine" else ENDINGS[ending]
    body = f"h = {'Conv' if on_channels else 'MatMul'}(x, w) {CHAINS[chain]} {last}"
    signature = f"float[{', '.join(map(str, ('b', WIDTH, *tail)))}]"
    result = "float[b, 1]" if ending == "cosine" else signature
    model = parse(body.replace("{axes}", axes), f"{signature} x", f"{result} y", opset)
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    units = (1,) * len(tail)
    arrays = {
        "w": np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0].reshape(WIDTH, WIDTH, *units),
        "g": rng.uniform(5, 20, (WIDTH, *units)),
        "tiny": np.array(1e-12),
    }
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    read = {name for node in model.graph.node for name in node.input}
    for name, array in {**arrays, "axis": np.array([axis])}.items():
        if name in read:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    x = rng.normal(size=(64, WIDTH, *tail))
    norms = np.geomspace(20, 0.5, 64).reshape(64, 1, *units)
    return model, {"x": (x / np.linalg.norm(x, axis=1, keepdims=True) * norms).astype(np.float32)}


def output(path, feeds, kernel=False):
    is_half = str(path).endswith(".onnx") and (
        onnx.load(path).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    )
    feeds = {name: x.astype(np.float16) if is_half else x for name, x in feeds.items()}
    return run(path, feeds, kernel)[0].astype(np.float32)


def our_ops(model):
    return [node.op_type for node in model.graph.node if node.domain == spec.DOMAIN]


def check_pipeline(pipeline, stock, feeds, folder, fused=None, is_restored=True):
    (exact,) = run(stock, feeds)
    stock_path = through(pipeline, stock, feeds, folder / "stock")
    path = through(pipeline, fused or l2norm.fuse(stock)[0], feeds, folder / "fused")

    def error(result):
        return np.sqrt(np.mean((result - exact) ** 2))

    # Where a tool changes no value, the stock file's error is 0, and ours is a rounding.
    limit = max(1.5 * error(output(stock_path, feeds)), 2**-23 * np.abs(exact).max())
    assert error(before := output(path, feeds, kernel=True)) <= limit
    if pipeline not in ("optimised with the library", "version converter", "ort with the library"):
        assert error(output(path, feeds)) <= limit
    if path.suffix == ".ort":
        return
    mended, report = l2norm.fuse(onnx.load(path))
    assert len(our_ops(mended)) == is_restored, report
    assert len(report.refusals) == (not is_restored), report
    assert [function.name for function in mended.functions] == our_ops(mended)
    onnx.save(mended, path := folder / "mended.onnx")
    for kernel in (False, True):
        assert error(after := output(path, feeds, kernel)) <= limit
        assert np.sqrt(np.mean((after - before) ** 2)) <= limit


@pytest.mark.parametrize("opset", [11, 14, 17, NEWEST_OPSET])
@pytest.mark.parametrize("ending", ["plain", "scaled"])
@pytest.mark.parametrize("on_channels", [False, True])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_pipeline(pipeline, on_channels, ending, opset, tmp_path):
    check_pipeline(pipeline, *layer_and_chain("max", ending, on_channels, opset), tmp_path)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(
    "pipeline", ["pre-process, QDQ", "pre-process, QOperator", "optimised, float16"]
)
def test_other_chains_once_they_are_inlined(pipeline, chain, ending, tmp_path):
    is_restored = chain != "tensorflow" or "float16" in pipeline
    model, feeds = layer_and_chain(chain, ending, False, 17)
    check_pipeline(pipeline, model, feeds, tmp_path, is_restored=is_restored)


@pytest.mark.parametrize(
    "pipeline", [name for name in PIPELINES if "Q" in name or name.endswith(("float16", "dynamic"))]
)
def test_cosine(pipeline, tmp_path):
    check_pipeline(pipeline, *layer_and_chain("max", "cosine", False, 17), tmp_path)


def test_the_cosine_s_kernel_gets_unrounded_rows_between_float32_ends(tmp_path):
    """The function does not: ONNX Runtime keeps a Cast to float16 that its own Cast reads."""
    stock, feeds = layer_and_chain("max", "cosine", False, 17)
    ours, theirs = (
        output(through("float16, float32 ends", model, feeds, tmp_path / name), feeds, kernel=True)
        for name, model in (("fused", l2norm.fuse(stock)[0]), ("stock", stock))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("ending", ["plain", "scaled"])
@pytest.mark.parametrize("pipeline", ["pre-process, QDQ", "float16", "common float16"])
def test_unfused_file(pipeline, ending, tmp_path):
    stock, feeds = layer_and_chain("added", ending, False, 13)
    check_pipeline(pipeline, stock, feeds, tmp_path, l2norm.unfuse(l2norm.fuse(stock)[0]))


@pytest.mark.parametrize("pipeline", ["QDQ", "QOperator", "dynamic", "float16", "common float16"])
@pytest.mark.parametrize("chain", CHAINS)
def test_fusing_last(chain, pipeline, tmp_path):
    """The order that the manual advises. What cannot be fused is listed, and no result changes."""
    stock, feeds = layer_and_chain(chain, "scaled", False, 17)
    path = through(pipeline, stock, feeds, tmp_path / "stock")
    fused, report = l2norm.fuse(onnx.load(path))
    is_quantised = pipeline.startswith("Q") and chain in ("added", "power", "tensorflow")
    assert (len(report.sites), len(report.refusals)) == ((0, 1) if is_quantised else (1, 0))
    assert all("nodes_to_exclude" in refusal.reason for refusal in report.refusals)
    onnx.save(fused, tmp_path / "fused.onnx")
    expected = output(path, feeds)
    for kernel in (False, True):
        actual = output(tmp_path / "fused.onnx", feeds, kernel)
        np.testing.assert_allclose(actual, expected, rtol=2e-3 if "16" in pipeline else 1e-6)


@pytest.mark.parametrize(
    "pipeline", [name for name in PIPELINES if not name.startswith(("ort", "inlined"))]
)
@pytest.mark.parametrize("ending", ["plain", "scaled"])
def test_stored_file_is_mended(ending, pipeline, tmp_path):
    """v1/opset14_*.onnx are the "max" chain as the first release fused it. Never rewrite them."""
    stock, feeds = layer_and_chain("max", ending, False, 14)
    stored = onnx.load(STORED / f"opset14_{ending}.onnx")
    check_pipeline(pipeline, stock, feeds, tmp_path, l2norm.fuse(stored)[0])

    # Or the tool comes first. The old function's squares are then quantised beyond repair.
    mended, report = l2norm.fuse(onnx.load(through(pipeline, stored, feeds, tmp_path / "old")))
    if pipeline in ("pre-process, QDQ", "pre-process, QOperator"):
        assert "quantise again" in report.refusals[0].reason
        return
    assert len(our_ops(mended)) == len(mended.functions) == 1
    onnx.save(mended, path := tmp_path / "old" / "mended.onnx")
    for kernel in (False, True):
        error = np.abs(output(path, feeds, kernel) - run(stock, feeds)[0])
        assert error.mean() < 0.05 * (20 if ending == "scaled" else 1)


@pytest.mark.parametrize("opset", [11, 13, 14])
@pytest.mark.parametrize("pipeline", ["float16", "common float16"])
def test_float16_without_the_library(pipeline, opset, tmp_path):
    model = parse(f"{NORM} d = Max(n, eps) y = Div(x, d)", "float[3, 2] x", "float[3, 2] y", opset)
    path = through(pipeline, l2norm.fuse(model)[0], {}, tmp_path / "half")
    (y,) = run(path, {"x": np.float16([[3, 4], [0, 0], [3e4, 4e4]])})
    np.testing.assert_array_equal(y, np.float16([[0.6, 0.8], [0, 0], [0.6, 0.8]]))


@pytest.mark.quantises
@pytest.mark.parametrize("is_fused_first", [False, True])
@pytest.mark.parametrize("pipeline", ["QDQ", "pre-process, QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("ending", "on_channels"), [("plain", False), ("scaled", True), ("cosine", False)]
)
def test_quantising_on_this_cpu(ending, on_channels, pipeline, is_fused_first, tmp_path):
    """8-bit kernels saturate only without VNNI, so `test_emulated.py` runs this on such a CPU."""
    stock, feeds = layer_and_chain("max", ending, on_channels, 17)
    if is_fused_first:
        check_pipeline(pipeline, stock, feeds, tmp_path)
    else:
        path = through(pipeline, stock, feeds, tmp_path / "stock")
        [actual] = run(l2norm.fuse(onnx.load(path))[0], feeds, kernel=True)
        np.testing.assert_allclose(actual, output(path, feeds), atol=1e-5)
