import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from torch.nn.functional import normalize

from runtime_tests.cli.running import error_of, run, run_json, run_process
from runtime_tests.exporter.modules import Function, assert_matches, randn

BUILDERS = """
import torch

def build():
    print("building")
    return torch.nn.CosineSimilarity().eval(), (torch.ones(2, 4), torch.ones(2, 4))

def with_options():
    return *build(), {"output_names": ["similarity"], "dynamo": False}

def model_alone():
    return build()[0]

def failing():
    raise KeyError("weights")

def exiting():
    raise SystemExit(0)

def unsupported():
    class Digamma(torch.nn.Module):
        def forward(self, x):
            return x.digamma()
    return Digamma().eval(), (torch.ones(2),)
"""


@pytest.fixture
def builders(monkeypatch):
    Path("builders.py").write_text(BUILDERS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("builders", None)


@pytest.fixture
def model():
    model = Function(lambda x, weight: normalize(x @ weight) + torch.tensor([1.0, 2.0]), (4, 2))
    torch.export.save(torch.export.export(model, (randn(3, 4),)), "model.pt2")
    return model


@pytest.mark.parametrize("flags", [[], ["--trainable"], ["--allow-pickle"]])
def test_a_pt2_file(model, flags):
    source = Path("model.pt2").rename("not UTF-8: \udcff")
    assert "1 site fused" in run("export", source, "-o", "out.onnx", *flags).stdout
    assert_matches("out.onnx", model, randn(3, 4))


def test_a_function_whose_printing_stays_out_of_the_json(builders):
    assert len(run_json("export", "builders:build", "-o", "out.onnx")["sites"]) == 1


@pytest.mark.parametrize("source", ["model.pt2", "model.py:build"])
def test_the_source_is_not_overwritten(source):
    file = Path(source.partition(":")[0])
    file.write_text("kept")
    assert "the model" in error_of("export", source, "-o", file)


@pytest.mark.parametrize("name", ["my-model.v2.py", "types.py"])
def test_a_file_with_export_options(builders, name):
    Path("builders.py").rename(name)
    run("export", f"{name}:with_options", "-o", "out.onnx", "--opset", "17")
    written = onnx.load("out.onnx")
    assert (written.graph.output[0].name, written.opset_import[0].version) == ("similarity", 17)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nowhere:build", "No module named 'nowhere'"),
        ("builders:nothing", "no attribute 'nothing'"),
        ("builders:failing", "KeyError"),
        ("builders:exiting", "SystemExit"),
        ("missing.pt2", "No such file"),
        (r"C:\models\missing.pt2", "No such file"),
    ],
)
def test_a_bad_source_gets_one_message(builders, source, cause):
    assert cause in error_of("export", source, "-o", "out.onnx")


def test_a_function_must_return_inputs_too(builders):
    assert "(model, inputs)" in run("export", "builders:model_alone", "-o", "o", status=2).stderr


def test_an_unsupported_operator_gets_one_message_and_no_logs(builders):
    result = run_process("export", "builders:unsupported", "-o", "out.onnx")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "digamma" in line


def test_other_files_are_named_for_what_they_are(model):
    torch.save(model.state_dict(), "checkpoint")
    Path("truncated").write_bytes(Path("model.pt2").read_bytes()[:999])
    Path("empty").touch()
    Path("LFS").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name in ("checkpoint", "truncated", "empty", "LFS"):
        assert error_of("export", name, "-o", "out.onnx").count(name) == 2


class MakesAFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


def replace_entry(suffix, change):
    with zipfile.ZipFile("model.pt2") as old, zipfile.ZipFile("changed.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))


def test_pickled_inputs_are_not_loaded_unasked(model, caplog):
    # PyTorch's log line about unpickling is malformed, which pytest turns into an error.
    caplog.set_level("ERROR", "torch._export.serde.serialize")
    torch.save(((MakesAFile(),), {}), "inputs.pt")
    replace_entry("sample_inputs/model.pt", lambda _: Path("inputs.pt").read_bytes())
    assert "--allow-pickle" in error_of("export", "changed.pt2", "-o", "out.onnx")
    assert not Path("unpickled").exists()
    run("export", "changed.pt2", "-o", "out.onnx", "--allow-pickle")
    assert Path("unpickled").exists()


def test_pickled_constants_are_not_loaded_unasked(model):
    replace_entry(
        "constants_config.json", lambda text: text.replace(b'"tensor_0', b'"opaque_obj_0')
    )
    assert "--allow-pickle" in error_of("export", "changed.pt2", "-o", "out.onnx")
