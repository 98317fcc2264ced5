"""The choice of route: by TensorRT-RTX's kernels, and by time on stand-ins for the engines."""

import operator
from types import SimpleNamespace

import onnx
import pytest
import torch

import l2norm
from l2norm import L2NormError, graph
from l2norm.native import cuda
from l2norm.trt import building, choice
from l2norm.trt.network import Engine
from l2norm.trt.routes import Route
from l2norm.verify import backends
from runtime_tests.cli import running as cli
from runtime_tests.cli.conftest import in_an_empty_folder  # noqa: F401
from runtime_tests.trt.models import MODELS
from runtime_tests.trt.test_engines import STATIC

pytestmark = pytest.mark.skipif(not cuda.is_built(), reason="built without nvcc")
STANDARD, PLUGIN = Route.STANDARD, Route.PLUGIN


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "devices", list)


def export(name, type_name="float16"):
    """Writes the stock export and the fused file."""
    (module, shapes), dtype = MODELS[name](), getattr(torch, type_name)
    inputs = tuple(torch.rand(shape, dtype=dtype) for shape in shapes)
    torch.onnx.export(module.to(dtype).eval(), inputs, "stock.onnx", dynamo=False)
    onnx.save(l2norm.fuse(onnx.load("stock.onnx"))[0], "fused.onnx")
    assert graph.our_nodes(graph.load_model("fused.onnx"))
    return "fused.onnx"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("type_name", ["float16", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_the_default_engine_has_the_fewest_kernels(name, type_name, monkeypatch):
    engines, compile_model = {}, building.compile_model

    def compile_once(model, *arguments):
        engines[model] = engines.get(model) or compile_model(model, *arguments)
        return engines[model]

    monkeypatch.setattr(building, "compile_model", compile_once)
    path = export(name, type_name)
    builds = (path, None), (path, True), (path, False), ("stock.onnx", None)
    default, plugin, standard, stock = (
        building.build(file, STATIC, forced).engine for file, forced in builds
    )
    assert 0 < len(default.kernels) <= min(len(e.kernels) for e in (plugin, standard, stock))
    assert (default.plugin_layers == 0) == (len(default.kernels) == len(standard.kernels))
    # TensorRT splits each reduction of a long row into two kernels, and a unit needs one more.
    is_long_row = (name, type_name) == ("attention, then one long row", "float32")
    assert len(standard.kernels) <= len(stock.kernels) + is_long_row
    if name == "between convolutions":
        first, normalisation, second = plugin.kernels[1:4]
        assert "Conv" in first
        assert normalisation.startswith(graph.our_nodes(graph.load_model(path))[0].name)
        assert "Conv" in second


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_command_says_what_it_chose_and_why_and_what_the_engine_needs():
    said = cli.run("engine", export("attention, then one long row"), "-o", "x.engine").stdout
    assert "Chose standard layers for 2 nodes and the plugin for 1 node: 8 kernels" in said
    assert "has fewer kernels. They were not timed: no NVIDIA GPU" in said
    assert "It needs our plugin" in said
    report = cli.run_json("engine", export("rows alone"), "-o", "x.engine")
    assert [engine["routes"] for engine in report["engines"]] == [
        {"standard layers": 1},
        {"the plugin": 1},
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
    assert building.build(path, STATIC, plugin=True).engine.plugin_layers == 1

    available, missing = backends.at_hand()
    assert "TensorRT, standard layers" in available
    assert missing["TensorRT"] == "the driver is too old"
    assert "only engines without our plugin" in cli.run("doctor", status=1).stdout


def test_engines_that_would_be_described_alike_share_a_line():
    steps = (f"h{n} = MatMul(y{n}, w{n})" + cli.chain(f"h{n}", f"y{n + 1}") for n in range(3))
    signature = "(float[2, 8] y0) => (float[2, 32] y3)"
    path = cli.write_fused(
        "x.onnx", "".join(steps), signature, w0=(8, 16), w1=(16, 24), w2=(24, 32)
    )
    lines = cli.run("engine", path, "-o", "x.engine").stdout.splitlines()
    assert "of the 5 engines built" in lines[-2]
    assert len(set(lines)) == len(lines)


def search_by_time(monkeypatch, seconds, kinds=1):
    """An engine's plugin layers save a kernel each, and it runs for `seconds(plan)`."""

    def runner(plan):
        return SimpleNamespace(example=dict, bind=lambda feeds: lambda: seconds(plan))

    def time_each(runs, _):
        return {name: SimpleNamespace(median=run()) for name, run in runs.items()}

    def build(plan):
        return Engine(plan, plan.count(PLUGIN), ["kernel"] * (1 + plan.count(STANDARD)), {})

    monkeypatch.setattr(cuda, "devices", lambda: ["a GPU"])
    monkeypatch.setattr(choice, "load_engine", lambda data, allow_host_code: data)
    monkeypatch.setattr(choice, "Runner", runner)
    monkeypatch.setattr(choice, "time_interleaved", time_each)
    search = choice.Search([[STANDARD, PLUGIN]] * kinds, build)
    return search.run()[0], search


@pytest.mark.parametrize(("plugin", "winner"), [(0.9, PLUGIN), (0.99, STANDARD), (1.1, STANDARD)])
def test_time_decides_where_engines_run_and_a_tie_needs_no_plugin(monkeypatch, plugin, winner):
    plan, search = search_by_time(monkeypatch, {(STANDARD,): 1, (PLUGIN,): plugin}.get)
    assert plan == (winner,)
    assert [trial.seconds for trial in search.trials.values()] == [1, plugin]


def test_each_kind_of_node_gets_its_faster_route(monkeypatch):
    best = (PLUGIN, STANDARD, PLUGIN)
    plan, _ = search_by_time(monkeypatch, lambda plan: 9 - sum(map(operator.is_, plan, best)), 3)
    assert plan == best


def test_kernels_decide_if_the_gpu_refuses_the_engines(monkeypatch):
    def refuse(plan):
        raise L2NormError("this GPU is not supported")

    plan, search = search_by_time(monkeypatch, refuse)
    assert plan == (PLUGIN,)
    assert "not timed: this GPU is not supported" in search.reason(plan)


def test_the_search_is_bounded(monkeypatch):
    assert len(search_by_time(monkeypatch, len, 100)[1].trials) == choice.MOST_BUILDS
    monkeypatch.setattr(choice, "MOST_SECONDS", 0)
    assert len(search_by_time(monkeypatch, len, 100)[1].trials) == 2
