"""TensorRT's rows in `verify` and `bench`. ONNX Runtime stands in for the built engines."""

from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from l2norm import ort, spec, trt
from l2norm.bench.whole_model import compare_model
from l2norm.native import cuda
from l2norm.trt import building
from runtime_tests.cli import running as cli
from runtime_tests.cli.conftest import in_an_empty_folder  # noqa: F401

pytestmark = pytest.mark.skipif(not cuda.is_built(), reason="built without nvcc")


@pytest.fixture
def stand_in(monkeypatch):
    """Its `factor` multiplies the outputs of engines that have no plugin layer."""
    compile_model, state = building.compile_model, SimpleNamespace(factor=1)

    def compile_and_keep_the_graph(model, path, *arguments):
        engine, graph = compile_model(model, path, *arguments), onnx.load_from_string(model)
        onnx.load_external_data_for_model(graph, str(path.parent))
        return engine._replace(data=graph)

    def runner(model):
        for node in (ours := [node for node in model.graph.node if node.domain == spec.DOMAIN]):
            node.attribute.remove(next(a for a in node.attribute if a.name == "plugin_namespace"))
        session, factor = ort.session(model.SerializeToString()), 1 if ours else state.factor
        names = [output.name for output in model.graph.output]

        def run(feeds):
            return {name: factor * session.run([name], feeds)[0] for name in reversed(names)}

        return SimpleNamespace(run=run, bind=lambda feeds: lambda: run(feeds))

    monkeypatch.setattr(cuda, "devices", list)
    monkeypatch.setattr(trt, "why_unavailable", lambda plugin=True: None)
    monkeypatch.setattr(building, "compile_model", compile_and_keep_the_graph)
    monkeypatch.setattr(building, "load_engine", lambda data: data)
    monkeypatch.setattr(building, "Runner", runner)
    return state


def two_outputs():
    body = "h = MatMul(x, w)" + cli.chain("h", "y")
    signature = "(float[n, 8] x) => (float[n, 64] y, float[n, 64] h)"
    return cli.write_fused("fused.onnx", body, signature, w=(8, 64))


@pytest.mark.parametrize("factor", [1, 2])
def test_verify_checks_each_route_on_its_own(stand_in, factor):
    stand_in.factor = factor
    checks = cli.run_json("verify", two_outputs(), status=int(factor != 1))["checks"]
    failed = {check["backend"] for check in checks if check["verdict"] != "agrees"}
    assert {"TensorRT", "TensorRT, standard layers"} <= {check["backend"] for check in checks}
    assert failed == ({"TensorRT, standard layers"} if factor != 1 else set())


def test_bench_has_a_row_for_each_route(stand_in):
    stand_in.factor = 2
    _, routes, _ = compare_model(Path(two_outputs()), threads=1, seconds=0.01)
    differs = {route.name: route.difference > 1e-5 for route in routes if "TensorRT" in route.name}
    assert differs == {
        "TensorRT, unfused": True,
        "TensorRT, standard layers": True,
        "TensorRT, plugin": False,
    }


def test_bench_times_the_rest_if_tensorrt_cannot_build_the_model(stand_in):
    body = cli.chain("x", "u") + "y = Unique(u)"
    model = cli.write("m.onnx", body, "(float[n, 8] x) => (float[m] y)")
    result = cli.run_json("bench", model, "--seconds", 0.01)
    assert len(result["entries"]) == len(result["not_run"]) == 3
    assert "Unique" in result["not_run"]["TensorRT, plugin"]
    assert "not run: TensorRT, unfused" in cli.run("bench", model, "--seconds", 0.01).stdout
