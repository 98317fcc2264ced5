"""ONNX Runtime's real GPU providers, over stand-ins. The parity tests check their results."""

import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import l2norm
from l2norm import spec
from l2norm.bench.models import operator_model
from l2norm.ort.providers import CPU, CUDA
from runtime_tests.cli import running as cli
from runtime_tests.cli.conftest import in_an_empty_folder  # noqa: F401
from runtime_tests.cuda import provider_calls, stand_ins
from runtime_tests.trt.models import MODELS, export

TENSORRT = "TensorrtExecutionProvider"
every_model = pytest.mark.parametrize(
    ("name", "type_name"), [(name, kind) for name in MODELS for kind in ("float16", "float32")]
)


def on(machine, model, providers, **arguments):
    model = Path(model).absolute() if isinstance(model, str) else model
    return stand_ins.machine(machine).run(
        functools.partial(provider_calls.open_model, **arguments), model, providers, Path.cwd()
    )


def copies(opened):
    return [op for op in opened.nodes if op.startswith("Memcpy")]


def ours(model):
    return [node.op_type for node in model.graph.node if node.domain == spec.DOMAIN]


def write_head():
    """Its weights lie in a file of their own."""
    cli.write_fused("head.onnx", "h = MatMul(x, w)" + cli.chain("h", "y"), HEAD, w=(8, 64))
    onnx.save(onnx.load("head.onnx"), "head.onnx", save_as_external_data=True, location="weights")
    return "head.onnx"


HEAD = "(float[n, 8] x) => (float[n, 64] y)"


@every_model
def test_no_tensor_leaves_the_gpu_and_each_node_that_has_a_kernel_keeps_it(name, type_name):
    opened = on("cuda", export(name, type_name), [CUDA])
    assert list(opened.providers) == [CUDA, CPU]
    assert not copies(opened)
    model = onnx.load("fused.onnx")
    constants = {tensor.name for tensor in model.graph.initializer}
    not_folded = [node.op_type for node in model.graph.node if constants.isdisjoint(node.input[:1])]
    kept = [op for op in opened.nodes if op in spec.OPERATORS]
    assert sorted(kept) == sorted(op for op in not_folded if op in spec.CUDA_OPERATORS)


@pytest.mark.parametrize("type_name", ["float16", "float32"])
@pytest.mark.parametrize("op", spec.COSINES)
def test_a_cosine_stays_on_the_gpu_through_its_function(op, type_name):
    attributes = spec.OPERATORS[op].attributes(min_norm=1e-8, min_product=1e-6)
    model = operator_model(op, type_name, ("rows", 8), attributes)
    opened = on("cuda", model.SerializeToString(), [CUDA])
    assert op not in opened.nodes
    assert not copies(opened)


def test_the_second_reader_of_a_layers_output_copies_nothing():
    quantised = """h = MatMul(x, w) step = Constant<value_float = 0.1>()
        zero = Constant<value = int8 {0}>() q = QuantizeLinear(h, step, zero)
        d = DequantizeLinear(q, step, zero)"""
    path = cli.write_fused("head.onnx", quantised + cli.chain("d", "y"), HEAD, w=(8, 64))
    [reader] = (node for node in onnx.load(path).graph.node if "second_reader" in node.output[0])
    opened = on("cuda", path, [CUDA])
    assert reader.op_type in opened.nodes
    assert not copies(opened)


def test_a_kernel_on_the_cpu_alone_would_be_seen_to_copy():
    body = "a = Relu(x) b = Det(a) y = Relu(b)"
    model = cli.write("det.onnx", body, "(float[2, 2] x) => (float y)")
    assert len(copies(on("cuda", model, [CUDA]))) == 2


def test_the_second_gpu_runs_a_row_that_needs_workspace():
    x = np.full((1, 40_000), 3e30, np.float32)
    model = operator_model(spec.FORWARD, "float32", x.shape, spec.Attributes()).SerializeToString()
    [y] = stand_ins.machine("cuda").run(provider_calls.run_on_the_gpu, model, {"X": x}, 1)
    np.testing.assert_allclose(y, 1 / 200, rtol=1e-6)


@every_model
def test_tensorrt_is_offered_the_whole_model_as_it_is_the_stock_file(name, type_name):
    fused = on("tensorrt", export(name, type_name), [TENSORRT, CUDA])
    stock = on("tensorrt", "stock.onnx", [TENSORRT, CUDA], plain=True)
    assert fused.providers == stock.providers
    assert TENSORRT in fused.providers
    [offered], [stock_offered] = fused.parsed, stock.parsed
    assert not ours(offered)
    assert not [node for node in offered.graph.node if "second_reader" in node.output[0]]
    for side in ("input", "output"):
        ends, stock_ends = (getattr(model.graph, side) for model in (offered, stock_offered))
        assert {value.name for value in ends} == {value.name for value in stock_ends}


@pytest.mark.parametrize("form", ["path", "bytes", "command", "options", "after CUDA"])
def test_tensorrt_gets_layers_that_hold_on_huge_rows_and_finds_the_weights(form):
    path, providers = write_head(), [CUDA, TENSORRT] if form == "after CUDA" else [TENSORRT, CUDA]
    model = onnx.load(path).SerializeToString() if form == "bytes" else path
    if form == "command":
        cli.run("unfuse", path, "-o", model := "standard.onnx", "--tensorrt")
    files = set(Path().iterdir())
    opened = on("tensorrt", model, providers, plain=form == "command", in_options=form == "options")
    assert list(opened.providers) == [*providers, CPU]
    assert set(Path().iterdir()) == {*files, Path("placed.onnx")}
    x = np.ones((1, 8), np.float32)
    [y] = ReferenceEvaluator(opened.parsed[0]).run(["y"], {"x": x * 1e30})
    np.testing.assert_allclose(y, l2norm.ort.session(path).run(None, {"x": x})[0], atol=1e-6)


def test_the_copy_has_the_models_name_and_lives_as_long_as_the_session():
    arguments = Path(write_head()).absolute(), [TENSORRT, CUDA], [CUDA]
    copy = stand_ins.machine("tensorrt").run(provider_calls.change_providers, *arguments)
    assert copy.name == "head.onnx"
    assert not copy.parent.exists()


def test_a_fused_file_itself_does_not_open_on_tensorrt():
    """The reason for the copy."""
    with pytest.raises(RuntimeError, match=r"L2Normalization.* is not a registered function"):
        on("tensorrt", write_head(), [TENSORRT, CUDA], plain=True)


@pytest.mark.parametrize(
    ("providers", "arguments"),
    [
        ([TENSORRT, (CUDA, {"device_id": 1})], {}),
        ([TENSORRT, CUDA], {"provider_options": [{}, {"device_id": 1}]}),
    ],
)
def test_without_tensorrts_libraries_the_cuda_provider_gets_the_kernel(providers, arguments):
    opened = on("cuda", write_head(), providers, **arguments)
    assert list(opened.providers) == [CUDA, CPU]
    assert opened.providers[CUDA]["device_id"] == "1"
    assert spec.FORWARD in opened.nodes


def test_options_that_name_only_cuda_get_the_kernel():
    """We cannot read those names, so TensorRT is assumed until the session shows otherwise."""
    opened = on("tensorrt", write_head(), [CUDA], in_options=True)
    assert list(opened.providers) == [CUDA, CPU]
    assert spec.FORWARD in opened.nodes
