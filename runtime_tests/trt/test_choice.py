"""The choice of route: by TensorRT-RTX's kernels, and by time on stand-ins for the engines."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from l2norm import L2NormError, graph, spec
from l2norm.native import cuda
from l2norm.trt import building, choice
from l2norm.trt.network import Engine
from l2norm.trt.routes import Route
from l2norm.verify import backends
from runtime_tests.cli import running as cli
from runtime_tests.cli.conftest import in_an_empty_folder  # noqa: F401
from runtime_tests.trt.models import MODELS, export
from runtime_tests.trt.test_engines import STATIC

pytestmark = pytest.mark.skipif(not cuda.is_built(), reason="built without nvcc")
STANDARD, PLUGIN = Route.STANDARD, Route.PLUGIN
LONG_ROW = "attention, then one long row"
# Where TensorRT gives a reduction kernels of its own, the search for a row's unit needs one more.
UNIT_COSTS_A_KERNEL = {("channels alone", "float32"), (LONG_ROW, "float32")}
PLUGIN_WINS = {
    *((name, kind) for name in ("channels alone", "NetVLAD") for kind in ("float16", "float32")),
    (LONG_ROW, "float32"),
}


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "devices", list)


@pytest.mark.parametrize("type_name", ["float16", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_the_default_engine_has_no_more_kernels_than_the_stock_exports(
    name, type_name, monkeypatch
):
    monkeypatch.setattr(building, "compile_model", compiler := Mock(wraps=building.compile_model))
    built = building.build(export(name, type_name), STATIC)
    assert compiler.call_count <= 4
    assert "failed" not in built.reason
    stock = building.build("stock.onnx", STATIC)
    assert 0 < len(built.engine.kernels) <= len(stock.engine.kernels)
    needs_plugin = spec.DOMAIN.encode() in built.engine.data
    assert needs_plugin == bool(built.plugin_layers) == ((name, type_name) in PLUGIN_WINS)
    # ONNX Runtime's TensorRT providers get these, with no choice.
    [standard] = (each.kernels for each in built.attempts if [*each.routes] == [STANDARD.value])
    assert standard <= len(stock.engine.kernels) + ((name, type_name) in UNIT_COSTS_A_KERNEL)


def test_the_plugin_needs_no_transpose_between_convolutions():
    built = building.build(path := export("between convolutions"), STATIC, plugin=True)
    first, normalisation, second = built.engine.kernels[1:4]
    assert "Conv" in first
    assert normalisation.startswith(graph.our_nodes(graph.load_model(path))[0].name)
    assert "Conv" in second


def test_the_command_says_what_it_chose_and_why_and_what_the_engine_needs():
    said = cli.run("engine", export("channels alone"), "-o", "x.engine").stdout
    assert "Chose the plugin for 1 node: 1 kernel\n" in said
    assert "Tried standard layers for 1 node: 2 kernels" in said
    assert "has fewer kernels. They were not timed: no NVIDIA GPU" in said
    assert "It needs our plugin" in said
    report = cli.run_json("engine", export("rows alone"), "-o", "x.engine")
    assert " ".join(report) == "tensorrt bytes sites plugin_layers needs_plugin reason engines"
    assert report["engines"] == [
        {"routes": {"standard layers": 1}, "kernels": 1, "seconds": None},
        {"routes": {"the plugin": 1}, "kernels": 1, "seconds": None},
    ]
    assert not report["needs_plugin"]


def test_a_gpu_that_cannot_run_our_kernels_gets_standard_layers(monkeypatch):
    """As with the Windows wheel, or with a driver that is older than the Linux wheel's CUDA."""
    monkeypatch.setattr(cuda, "devices", lambda: [cuda.Device("a GPU", (8, 9))])
    monkeypatch.setattr(cuda, "why_unavailable", lambda: "the driver is too old")
    path = cli.write_fused("x.onnx", cli.chain("x", "y"), "(float[2, 8] x) => (float[2, 8] y)")
    built = building.build(path, STATIC)
    assert [attempt.routes for attempt in built.attempts] == [{"standard layers": 1}]
    assert "the driver is too old" in built.reason
    assert building.build(path, STATIC, plugin=True).plugin_layers == 1

    available, missing = backends.at_hand()
    assert "TensorRT, standard layers" in available
    assert missing["TensorRT"] == "the driver is too old"
    assert "only engines without our plugin" in cli.run("doctor", status=1).stdout


def choose_by_time(monkeypatch, run):
    """The plugin's engine has fewer kernels. A run takes `run(route)` on a clock of our own."""
    clock = SimpleNamespace(now=0.0)

    def runner(route):
        def advance():
            clock.now += run(route)

        return SimpleNamespace(example=dict, bind=lambda feeds: advance)

    def build(plan):
        return Engine(plan[0], ["kernel"] * (1 if plan[0].is_plugin else 2), {})

    monkeypatch.setattr(cuda, "devices", lambda: ["a GPU"])
    monkeypatch.setattr(choice, "load_engine", lambda data, allow_host_code: data)
    monkeypatch.setattr(choice, "Runner", runner)
    monkeypatch.setattr(choice, "perf_counter", lambda: clock.now)
    return choice.Choice([(STANDARD,), (PLUGIN,)], build)


@pytest.mark.parametrize(("plugin", "winner"), [(0.9, PLUGIN), (0.99, STANDARD), (1.1, STANDARD)])
def test_time_decides_where_engines_run_and_a_tie_needs_no_plugin(monkeypatch, plugin, winner):
    chosen = choose_by_time(monkeypatch, {STANDARD: 1, PLUGIN: plugin}.get)
    assert chosen.plan == (chosen.engine.data,) == (winner,)
    assert [trial.seconds for trial in chosen.trials.values()] == pytest.approx([1, plugin])


def test_one_slow_run_does_not_decide(monkeypatch):
    times = {STANDARD: iter([2] * 5), PLUGIN: iter([100, 1, 1, 1, 1])}
    assert choose_by_time(monkeypatch, lambda route: next(times[route])).plan == (PLUGIN,)


def test_kernels_decide_if_the_gpu_refuses_the_engines(monkeypatch):
    chosen = choose_by_time(monkeypatch, Mock(side_effect=L2NormError("it is not supported")))
    assert chosen.plan == (PLUGIN,)
    assert "not timed: it is not supported" in chosen.reason()
