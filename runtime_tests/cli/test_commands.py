import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from l2norm import doctor, extras, ort, spec
from l2norm.cli import app
from l2norm.native import cuda
from runtime_tests.cli.running import chain, error_of, run, run_json, run_process, write

COMMANDS = [command.callback.__name__ for command in app.registered_commands]
FRAMEWORKS = ("numpy", "onnx", "onnx_ir", "onnxruntime", "torch")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"\n    l2norm {command}" in run(command, "--help").stdout


@pytest.mark.parametrize("arguments", [("fuse",), ("fuse", "in.onnx"), ("verify",)])
def test_a_missing_argument_is_named(arguments):
    result = run_process(*arguments)
    assert result.returncode == 2
    assert "Missing" in result.stderr


def test_help_loads_no_framework():
    result = run_process("--help", hidden=FRAMEWORKS)
    assert result.returncode == 0
    assert all(command in result.stdout for command in COMMANDS)


def test_inspect_fuse_and_unfuse():
    refused = "n = ReduceL2<axes = [0, 2]>(y) z = Div(y, n)"
    write("in.onnx", chain("x", "y", 1e-6) + refused, "(float[n, 3, 8] x) => (float[n, 3, 8] z)")
    before = Path("in.onnx").read_bytes()
    table = run("inspect", "in.onnx").stdout
    for part in ("1 site can be fused", "[-1]", "min_norm=1e-06", "float32", "not adjacent"):
        assert part in table

    report = run_json("fuse", "in.onnx", "-o", "fused.onnx")
    assert report == run_json("inspect", "in.onnx")
    assert (len(report["sites"]), len(report["refusals"])) == (1, 1)
    assert "1 site already fused" in run("inspect", "fused.onnx").stdout

    assert "1 site unfused" in run("unfuse", "fused.onnx", "-o", "plain.onnx").stdout
    assert spec.DOMAIN.encode() not in Path("plain.onnx").read_bytes()
    assert Path("in.onnx").read_bytes() == before
    run("verify", "plain.onnx", "--against", "in.onnx")


def test_unfuse_to_lp_normalization():
    write("in.onnx", chain("x", "u", 0.5) + chain("u", "y", 1e-12, "Add"))
    command = "unfuse", "in.onnx", "-o", "phone.onnx", "--lp-normalization"
    table = run(*command).stdout
    for part in ("1 site written as Lp", "1 site not written as Lp", "norms below 1e-09"):
        assert part in table
    [dropped] = run_json(*command)["dropped_epsilons"]
    assert (dropped["name"], dropped["epsilon"]) == ("y", "norm_epsilon")
    checks = run_json("verify", "phone.onnx", "--against", "in.onnx", status=1)["checks"]
    assert {c["case"] for c in checks if c["error"] > c["limit"]} == {"inputs * 1e-14"}


@pytest.mark.parametrize("command", ["fuse", "unfuse"])
def test_an_output_survives_the_next_export_of_its_source(command):
    def export(weight):
        model = onnx.load(write("m.onnx", chain("x", "u") + "y = MatMul(u, w)", w=(8, 64)))
        [w] = (tensor for tensor in model.graph.initializer if tensor.name == "w")
        w.CopyFrom(onnx.numpy_helper.from_array(np.full((8, 64), weight, np.float32), "w"))
        Path("m.onnx.data").unlink(missing_ok=True)
        onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data")

    export(weight=1)
    run(command, "m.onnx", "-o", "v1.onnx")
    export(weight=2)
    [y] = ort.session("v1.onnx").run(None, {"x": np.eye(8, dtype=np.float32)})
    np.testing.assert_allclose(y, 1, rtol=1e-6)


def test_inspect_guards_a_pipeline():
    assert "has 0 of our nodes" in run("inspect", write("m.onnx"), "--expect", 1, status=1).stderr
    run("inspect", "m.onnx", "--expect", 0)
    run("fuse", "m.onnx", "-o", "m.onnx")
    run("inspect", "m.onnx", "--expect", 1)
    assert run_json("inspect", "m.onnx", "--expect", 2, status=1)["existing"]

    model = onnx.load("m.onnx")
    model.ClearField("functions")
    onnx.save(model, "m.onnx")
    assert "lacks the function" in run("inspect", "m.onnx", "--expect", 1, status=1).stderr
    run("fuse", "m.onnx", "-o", "m.onnx")
    run("inspect", "m.onnx", "--expect", 1)


def test_names_are_printed_as_text():
    model = onnx.load(write("in.onnx"))
    model.graph.node[-1].name = "[/red][bold]:smile:\x1b[2J\u202e\n"
    onnx.save(model, "[blink]\x1b.onnx")
    shown = run("inspect", "[blink]\x1b.onnx").stdout
    assert r"[/red][bold]:smile:\x1b[2J\u202e\n" in shown
    assert r"[blink]\x1b.onnx" in run("verify", "[blink]\x1b.onnx").stdout
    assert run_json("inspect", "[blink]\x1b.onnx")["sites"][0]["name"] == model.graph.node[-1].name


@pytest.mark.parametrize(
    "command",
    [("inspect",), ("fuse", "-o", "out"), ("unfuse", "-o", "out"), ("verify",), ("bench",)],
)
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04", "checkpoint"),
        (b"\x08\x08\x3a\xff\x01", "truncated"),
    ],
)
def test_a_bad_model_gets_one_message(command, contents, cause):
    if contents is not None:
        Path("bad.onnx").write_bytes(contents)
    Path("out").write_text("kept")
    message = error_of(command[0], "bad.onnx", *command[1:])
    assert "bad.onnx" in message
    assert cause in message
    assert Path("out").read_text() == "kept"


@pytest.mark.parametrize(
    ("arguments", "package", "remedy"),
    [
        (
            ["export", "model.pt2", "-o", "out.onnx"],
            "torch",
            'pip install "torch>=2.13" "onnxscript>=0.7.2"',
        ),
        (["demo"], "torch", 'pip install "torch>=2.13" "onnxscript>=0.7.2"'),
        (["verify", "in.onnx"], "onnxruntime", 'pip install "onnxruntime>=1.19.2"'),
    ],
)
def test_a_missing_extra_gets_one_message(arguments, package, remedy):
    write("in.onnx")
    result = run_process(*arguments, hidden=(package,))
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert package in line
    assert line.endswith(remedy)


def test_fuse_needs_no_runtime():
    result = run_process(
        "fuse", write("in.onnx"), "-o", "out.onnx", hidden=("torch", "onnxruntime")
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_demo():
    result = run_json("demo")
    assert len(result["sites"]) == len(result["routes"]) == 3
    assert all(route["error"] < 1e-6 and route["seconds"] > 0 for route in result["routes"])


def findings(status=0):
    return {finding["part"]: finding for finding in run_json("doctor", status=status)["findings"]}


def test_doctor_runs_the_kernel_and_has_a_fix_for_all_that_is_missing():
    found = findings()
    assert "runs the kernel" in found["ONNX Runtime"]["found"]
    assert "torch 2." in found["PyTorch export"]["found"]
    assert all(bool(entry["fix"]) == (entry["status"] != "ok") for entry in found.values())
    shown = run("doctor").stdout
    assert all(entry["fix"] in shown for entry in found.values())


@pytest.mark.parametrize(
    ("obstacle", "status"), [(None, "ok"), (cuda.NO_GPU, "missing"), ("an old driver", "broken")]
)
def test_doctor_calls_the_cuda_kernels_ok_only_if_they_can_run(monkeypatch, obstacle, status):
    monkeypatch.setattr(cuda, "is_built", lambda: True)
    monkeypatch.setattr(cuda, "why_unavailable", lambda: obstacle)
    assert findings(status=int(status == "broken"))["CUDA kernels"]["status"] == status


def test_doctor_finds_two_onnx_runtimes(monkeypatch):
    both = {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"]}
    monkeypatch.setattr(metadata, "packages_distributions", lambda: both)
    fix = findings(status=1)["ONNX Runtime"]["fix"]
    assert "pip uninstall -y onnxruntime onnxruntime-gpu, and then" in fix
    assert fix.endswith('pip install "onnxruntime-gpu>=1.19.2"')


def test_doctor_offers_no_cuda_on_macos(monkeypatch):
    monkeypatch.setattr(doctor, "sys", SimpleNamespace(platform="darwin"))
    assert list(findings())[-1] == "ONNX Runtime training API"


def test_an_extra_leaves_out_what_the_platform_needs_anyway(monkeypatch):
    needs = [f"numpy>=2; sys_platform == '{sys.platform}'", "torch>=2.11; extra == 'torch'"]
    monkeypatch.setattr(metadata, "requires", lambda _: needs)
    assert extras.install_command("torch") == 'pip install "torch>=2.11"'


def test_doctor_finds_a_pytorch_that_is_too_old(monkeypatch):
    version = doctor._version
    monkeypatch.setattr(
        doctor, "_version", lambda name: "2.4.0" if name == "torch" else version(name)
    )
    assert "needs >=2.13" in findings(status=1)["PyTorch export"]["found"]
