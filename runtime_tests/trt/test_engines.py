"""TensorRT-RTX parses files and builds engines with no GPU. None is run here."""

import re
import signal
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import l2norm
from l2norm import L2NormError, graph, spec, trt
from l2norm.bench.models import operator_model
from l2norm.inputs import model_inputs
from l2norm.native import cuda
from l2norm.trt import building, installation, registration
from l2norm.trt.profiles import Example, Profile, parse_shapes
from l2norm.trt.routes import Route, model_for
from runtime_tests import builds
from runtime_tests.cli import running as cli
from runtime_tests.cli.conftest import in_an_empty_folder  # noqa: F401
from runtime_tests.exporter.test_models import SITES, clip
from runtime_tests.trt.models import Normalize

pytestmark = pytest.mark.skipif(not cuda.is_built(), reason="built without nvcc")
STATIC = Profile({}, {}, {})


def save(op=spec.FORWARD, type_name="float32", shape=(2, 8), scale_shape=None, **attributes):
    model = operator_model(op, type_name, shape, spec.Attributes(**attributes), scale_shape)
    onnx.save(model, "site.onnx")
    return "site.onnx"


def plugin_layers(built):
    """We count them from our own plan, so the engine must bear that out."""
    assert (spec.DOMAIN.encode() in built.engine.data) == bool(built.plugin_layers)
    return built.plugin_layers


def files():
    return sorted(map(str, Path().iterdir()))


def test_the_command_line_shows_tensorrts_warnings():
    model = cli.write_fused(
        "unused.onnx", None, "(float[2, 8] x, int64[2] idle) => (float[2, 8] y)"
    )
    result = cli.run_process("engine", model, "-o", "x.engine")
    assert result.returncode == 0
    warnings = result.stderr.splitlines()
    assert any(line.startswith("warning: ") and "idle" in line for line in warnings)
    assert len(set(warnings)) == len(warnings)


@pytest.mark.parametrize("type_name", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_an_exported_site_is_one_plugin_layer_and_nothing_else(type_name, dim, dynamic):
    x = torch.ones(2, 16, 5, 7, dtype=getattr(torch, type_name))
    dimensions = {"x": {0: "batch", 3: "width"}} if dynamic else None
    l2norm.export(Normalize(dim).eval(), (x,), "site.onnx", dynamic_shapes=dimensions)
    shapes = [(1, 16, 5, 1), x.shape, (8, 16, 5, 64)] if dynamic else [x.shape] * 3
    built = building.build("site.onnx", Profile(*({"x": shape} for shape in shapes)), True)
    assert (plugin_layers(built), len(built.engine.kernels)) == (1, 1)
    assert struct.pack("d", np.float32(1e-12)) in built.engine.data
    assert not built.reason.count("failed")


@pytest.mark.parametrize(
    ("op", "scale_shape"),
    [
        (spec.SCALED_FORWARD, ()),
        (spec.SCALED_FORWARD, (8, 1)),
        (spec.GRADIENT, None),
        (spec.SCALED_GRADIENT, (8,)),
    ],
)
@pytest.mark.parametrize("type_name", ["float16", "bfloat16", "float64"])
def test_the_other_operators_build_by_every_route(op, scale_shape, type_name, caplog):
    path = save(op, type_name, ("batch", 8, 3, 2), scale_shape, axes=(1,), min_norm=0.5)
    names = [name for name in spec.OPERATORS[op].inputs if name != "S"]
    profile = Profile(*(dict.fromkeys(names, (batch, 8, 3, 2)) for batch in (1, 2, 4)))
    built = building.build(path, profile)
    routes = {route for attempt in built.attempts for route in attempt.routes}
    assert len(routes) == (4 if type_name == "float64" else 3), built.reason
    assert "Clamping" not in caplog.text


# What a user of TensorRT alone does, but for the library that stops RTX's parser from aborting.
WITHOUT_PLUGIN = """
from l2norm.trt.installation import tensorrt
trt = tensorrt()
builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
parser = trt.OnnxParser(network := builder.create_network(), logger)
assert parser.parse_from_file("clip.onnx")
assert builder.build_serialized_network(network, builder.create_builder_config())
print(sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in network))
"""


def test_a_whole_model_builds_with_the_plugin_and_without():
    l2norm.export(*clip(), "clip.onnx", external_data=True)
    report = cli.run_json("engine", "clip.onnx", "-o", "clip.engine", "--plugin")
    assert report["plugin_layers"] == report["sites"] == SITES[clip]
    assert report["bytes"] == Path("clip.engine").stat().st_size
    assert builds.run(sys.executable, "-c", WITHOUT_PLUGIN).split() == ["0"]


def test_no_plugin_builds_standard_layers_although_the_plugin_is_registered(monkeypatch):
    trt.register()
    built = building.build(save(spec.SCALED_FORWARD, scale_shape=(8,)), STATIC, plugin=False)
    assert plugin_layers(built) == 0
    monkeypatch.setattr("l2norm.trt.running.register", pytest.fail)
    monkeypatch.setattr(cuda, "devices", list)
    with pytest.raises(L2NormError, match="no NVIDIA GPU"):
        trt.load_engine(built.engine.data)


def test_the_plugin_is_counted_without_asking_the_bindings(monkeypatch):
    """Those of 10.3 give None for each interface of a C++ plugin."""
    plugin = SimpleNamespace(get_capability_interface=lambda capability: None)
    monkeypatch.setattr(installation.tensorrt().IPluginV3Layer, "plugin", plugin)
    assert cli.run_json("engine", save(), "-o", "x.engine", "--plugin")["plugin_layers"] == 1


def test_a_builder_that_cannot_start_gives_tensorrts_cause(monkeypatch):
    def fail(logger):
        logger.log(logger.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(installation.tensorrt(), "Builder", fail)
    assert "CUDA initialization failure" in cli.error_of("engine", save(), "-o", "x.engine")


def test_a_node_that_omits_every_attribute_is_still_a_plugin():
    model = onnx.load(save())
    del model.graph.node[0].attribute[:]
    onnx.save(model, "bare.onnx")
    assert plugin_layers(building.build("bare.onnx", STATIC, True)) == 1


def test_loading_without_the_plugin_says_what_to_load():
    Path("site.engine").write_bytes(trt.build_engine(save(), plugin=True))
    code = (
        "import l2norm.native, l2norm.trt\n"
        "l2norm.trt.installation.tensorrt()\n"
        "l2norm.native.libraries.find_library = lambda name: None\n"
        "l2norm.trt.installation.find_library = lambda name: None\n"
        "l2norm.trt.load_engine('site.engine')"
    )
    with pytest.raises(AssertionError, match=r"libl2norm_trt or the Python plugin.*nvcc"):
        builds.run(sys.executable, "-c", code)


def test_errors_name_the_layer_and_leave_the_old_engine():
    Path("old.engine").write_text("old")
    message = cli.error_of("engine", save(axes=(5,)), "-o", "old.engine", "--plugin")
    assert "L2Normalization layer 'normalisation': axes [5] are out of range" in message
    assert Path("old.engine").read_text() == "old"
    assert files() == ["old.engine", "site.onnx"]


@pytest.mark.parametrize(
    ("plugin", "cause"), [(True, "the scale must hold"), (None, "(?i)reshape")]
)
def test_a_scale_that_cannot_fit_fails_the_build_although_the_batch_is_dynamic(plugin, cause):
    path = save(spec.SCALED_FORWARD, shape=("batch", 8), scale_shape=(9,))
    with pytest.raises(L2NormError, match=cause):
        trt.build_engine(path, opt_shapes={"X": (2, 8)}, plugin=plugin)


def test_tensorrts_own_plugins_are_registered_before_parsing_and_before_loading(monkeypatch):
    """RoiAlign would show it, but its plugin cannot be created without a GPU."""
    module, calls = installation.tensorrt(), []
    monkeypatch.setattr(module, "init_libnvinfer_plugins", lambda _, name: calls.append(name))
    monkeypatch.setattr(cuda, "devices", list)
    unsupported = cli.write("det.onnx", "y = Det(x)", "(float[2, 2] x) => (float y)")
    for call in (lambda: trt.build_engine(unsupported), lambda: trt.load_engine(b"")):
        registration.register_standard_plugins.cache_clear()
        with pytest.raises(L2NormError):
            call()
    registration.register_standard_plugins.cache_clear()
    assert calls == ["", ""]


def test_a_file_that_is_not_fused_builds_as_it_is_unless_the_plugin_is_asked_for():
    path = cli.write("chain.onnx", signature="(float[2, 8] x) => (float[2, 8] y)")
    assert "run `l2norm fuse` first" in cli.error_of("engine", path, "-o", "x.engine", "--plugin")
    assert files() == [path]
    assert "has no fused node" in cli.run("engine", path, "-o", "x.engine").stdout


def test_the_plugin_is_not_embedded_in_an_engine_that_has_no_use_for_it(monkeypatch):
    """The engine would load only where host code is allowed."""
    monkeypatch.setattr(building, "library_fits", lambda: True)
    monkeypatch.setattr(building, "library_path", lambda: pytest.fail("it was embedded"))
    onnx.save(operator_model(spec.COSINE, "float32", (2, 8), spec.CosineAttributes()), "c.onnx")
    said = cli.run("engine", "c.onnx", "-o", "x.engine", "--embed-plugin").stdout
    assert "CosineSimilarity has no plugin.\nIt needs nothing of ours" in said


def test_an_operator_with_no_plugin_takes_standard_layers_beside_one_that_has():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18, "ai.l2norm": 1]>
        g (float[4, 8] a, float[8] b) => (float[4] c) {
            y = ai.l2norm.L2Normalization(a)
            c = ai.l2norm.CosineSimilarity<min_product = 0.5>(y, b)
        }""")
    onnx.save(model, "both.onnx")
    built = building.build("both.onnx", STATIC, plugin=True)
    assert [attempt.routes for attempt in built.attempts] == [
        {"the plugin": 1, "standard layers": 1}
    ]
    assert "CosineSimilarity has no plugin" in built.reason


def test_each_call_of_a_local_function_is_a_node_of_its_own(caplog):
    header = '<domain: "local", opset_import: ["": 17, "ai.l2norm": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "ai.l2norm": 1, "local": 1]>
        g (float[2, 2] x) => (float[2, 2] y) {{
            columns = local.Outer<along = [0]>(x)
            y = local.Outer<along = [1]>(columns)
        }}
        {header} Outer <along> (p) => (q) {{ q = local.In<along: ints = @along>(p) }}
        {header} In <along> (p) => (q) {{ q = ai.l2norm.L2Normalization<axes: ints = @along>(p) }}
        {header} Idle <along> (p) => (q) {{ q = ai.l2norm.L2Normalization<axes: ints = @along>(p) }}
    """)
    onnx.save(model, "calls.onnx")
    for plugin, route in (True, "the plugin"), (False, "standard layers"):
        built = building.build("calls.onnx", STATIC, plugin)
        assert plugin_layers(built) == 2 * plugin
        assert {route: 2} in [attempt.routes for attempt in built.attempts]
    assert not caplog.text
    x = np.array([[3, 0], [4, 1]], np.float32)
    [y] = ReferenceEvaluator(trt.with_standard_layers(model)).run(None, {"x": x})
    np.testing.assert_allclose(y, [[1, 0], np.divide([0.8, 1], 1.64**0.5)], rtol=1e-6)


def test_no_tensor_of_the_model_has_the_name_of_a_functions_input():
    """Before 10.8, TensorRT would take that tensor in place of the node's input."""
    model = onnx.load(save(spec.SCALED_FORWARD, scale_shape=(8,)))
    for _ in range(2):
        [function] = model.functions
        assert not {value.name for value in model.graph.input}.intersection(function.input)
        for value, name in zip(model.graph.input, function.input, strict=True):
            value.name = name
        model.graph.node[0].input[:] = function.input
        graph.add_functions(working := graph.from_proto(model))
        model = graph.to_proto(working)


def test_the_parser_gets_no_function_that_it_could_prefer_to_the_plugin():
    """As it would before 10.7."""
    model = onnx.load_from_string(model_for(Path(save()), (Route.PLUGIN,)))
    assert ([node.op_type for node in model.graph.node], model.functions) == ([spec.FORWARD], [])


def test_a_plugin_that_is_missing_fails_the_build_only_if_it_was_asked_for():
    code = (
        "import sys, l2norm.cli, l2norm.native.cuda, l2norm.trt.registration as registration\n"
        "registration.library_fits = bool\n"
        "l2norm.native.cuda.library = lambda: l2norm.native.require_library('absent', 'Get it.')\n"
        "l2norm.cli.main()"
    )
    command = sys.executable, "-c", code, "engine", save(), "-o", "x.engine"
    assert re.search("Another way failed: .*Get it", builds.run(*command))
    with pytest.raises(AssertionError, match=r"error: .*Get it"):
        builds.run(*command, "--plugin")


@pytest.mark.parametrize("plugin", [False, True])
def test_a_released_file_builds(plugin, caplog):
    path = builds.ROOT / "runtime_tests" / "stored" / "v1" / "opset14_scaled.onnx"
    feeds = model_inputs(graph.load_model(path))
    assert plugin_layers(building.build(path, Example(feeds), plugin)) == plugin
    assert "not found in plugin node" not in caplog.text


def test_an_operator_that_tensorrt_lacks_is_named_with_the_cause():
    path = cli.write_fused("det.onnx", "[volume] y = Det(x)", "(float[2, 2] x) => (float y)")
    with pytest.raises(L2NormError, match="Det node 'volume': UNSUPPORTED_NODE"):
        trt.build_engine(path)


def test_an_example_needs_every_input():
    with pytest.raises(L2NormError, match=r"needs the inputs \['X'\]"):
        trt.runner_for(save(), {})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--optShapes=X:1x8"),
        (["--optShapes=Z:2x8"], "'Z' is none of the model's inputs ['X']"),
        (["--optShapes=X:2x9"], "fit its shape [-1, 8]"),
        (["--optShapes=X:2"], "fit its shape [-1, 8]"),
        (["--optShapes=X:4x8", "--maxShapes=X:2x8"], "must be in that order"),
        (["--optShapes=X:2,8"], "not of the form"),
        (["--optShapes=X:2x8", "--embed-plugin", "--no-plugin"], "both embedded and left out"),
        (["-o", "site.onnx"], "it is the model"),
        (["-o", "absent/x.engine"], "cannot write"),
    ],
)
def test_bad_flags_get_one_line(flags, cause):
    assert cause in cli.error_of("engine", save(shape=("batch", 8)), "-o", "x.engine", *flags)


def test_unfuse_writes_one_form_at_a_time():
    flags = "--tensorrt", "--lp-normalization"
    assert "give either" in cli.error_of("unfuse", save(), "-o", "plain.onnx", *flags)


def test_a_file_that_is_no_model_gets_one_line():
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS" in cli.error_of("engine", "lfs.onnx", "-o", "x.engine")


def test_shapes_are_spelled_as_for_trtexec():
    text = "a:1x2,'b:0,c':3,d:0:4x5,e:scalar"
    assert parse_shapes(text) == {"a": (1, 2), "b:0,c": (3,), "d:0": (4, 5), "e": ()}
    flags = "--minShapes=*:1x8", "--shapes=X:4x8", "--maxShapes=X:9x8", "--saveEngine=x.engine"
    assert "Chose standard layers" in cli.run("engine", save(shape=("batch", 8)), *flags).stdout


def test_an_input_that_holds_a_shape_takes_its_values():
    signature = "(float[n] x, int64[2] to) => (float[a, b] y)"
    path = cli.write_fused("shape.onnx", "r = Reshape(x, to)" + cli.chain("r", "y"), signature)
    feeds = {"x": np.ones(6, np.float32), "to": np.array([2, 3])}
    for profile in (Profile({}, {"x": (6,), "to": (2, 3)}, {}), Example(feeds)):
        assert plugin_layers(building.build(path, profile, True)) == 1


def test_ctrl_c_stops_the_build_and_writes_nothing(monkeypatch):
    def register_and_interrupt():
        registration.register()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(building, "register", register_and_interrupt)
    cli.run("engine", save(), "-o", "x.engine", status=130)
    assert files() == ["site.onnx"]


def test_progress_is_reported_to_the_end():
    calls = []
    building.build(save(), STATIC, on_progress=lambda *call: calls.append(call) or True)
    (phase, done, total), last = calls[1], calls[-1]
    assert (done, last) == (0, (phase, total, total))
