"""What Windows and macOS do differently from Linux. These run under Wine too, so need no PyTorch.

Windows cannot replace or delete a file that is open or mapped, and ONNX Runtime maps weights.
"""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import l2norm
from l2norm import L2NormError
from l2norm.graph import load_model, save_model
from l2norm.graph.files import save_export
from l2norm.staging import staged
from l2norm.training import Trainer
from l2norm.verify import verify
from runtime_tests.cli.conftest import in_an_empty_folder  # noqa: F401
from runtime_tests.cli.running import chain, run, run_json, write

NAME = "模型 é"
X = {"x": np.ones((2, 8), np.float32)}
STEP = Path(__file__).parent / "training" / "v1" / "step"


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    """Its name is not ASCII, like many a user's. The collector is not there to close files."""
    (folder := tmp_path / f"temp {NAME}").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    gc.disable()
    yield
    gc.enable()
    assert not list(folder.iterdir())


def with_weights(path, location="weights.bin"):
    """The normalisation's scale is a weight too, so `verify` runs a part that has one."""
    body = "h = MatMul(x, w)" + chain("h", "u") + "y = Mul(u, g)"
    signature = "(float[n, 8] x) => (float[n, 2048] y)"
    model = onnx.load(write("inline.onnx", body, signature, w=(8, 2048), g=(2048,)))
    (Path(path).parent / location).parent.mkdir(parents=True, exist_ok=True)
    save_model(ir.from_proto(model), path, external_data=True)
    Path(f"{path}.data").rename(Path(path).parent / location)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path(path).write_bytes(model.SerializeToString())
    return Path(path)


def result_of(path):
    return l2norm.ort.session(path).run(None, X)[0]


@pytest.mark.parametrize("location", ["weights.bin", f"below/{NAME}.bin"])
def test_fusing_in_place_while_a_session_runs_the_model(location):
    path = with_weights(f"{NAME}/{NAME}.onnx", location)
    session = l2norm.ort.session(path)
    assert run_json("fuse", path, "-o", path)["sites"]
    assert {t.const_value.location for t in load_model(path).graph.initializers.values()} == {
        location
    }
    np.testing.assert_allclose(result_of(path), session.run(None, X)[0], rtol=1e-5)


def test_exporting_over_weights_that_a_session_has_mapped():
    write("new.onnx", "y = MatMul(x, w)", "(float[n, 8] x) => (float[n, 999] y)", w=(8, 999))
    session = l2norm.ort.session(path := with_weights("m.onnx", "m.onnx.data"))
    before = session.run(None, X)[0]
    save_export(load_model("new.onnx"), path, external_data=True)
    np.testing.assert_array_equal(result_of(path), result_of("new.onnx"))
    np.testing.assert_array_equal(session.run(None, X)[0], before)
    assert not list(Path().glob(".l2norm*"))


def test_exporting_to_a_file_system_without_links(monkeypatch):
    def refuse(*_):
        raise OSError("not supported")

    monkeypatch.setattr(os, "link", refuse)
    path = with_weights("m.onnx", "m.onnx.data")
    save_export(load_model("inline.onnx"), path, external_data=True)
    np.testing.assert_array_equal(result_of(path), result_of("inline.onnx"))


def test_verify_leaves_no_file_open():
    original = with_weights("in/m.onnx")
    run("fuse", original, "-o", "fused.onnx")
    os.link("fused.onnx.data", "cached")
    assert verify(Path("fused.onnx"), original).verdict == "agrees"
    for weights in ("fused.onnx.data", "in/weights.bin"):
        Path(weights).unlink()


def test_bench_cleans_up_after_its_sessions():
    entries = run_json("bench", with_weights("m.onnx"), "--seconds", 0.01)["entries"]
    assert [0 <= entry["share"] <= 1 for entry in entries] == [True] * 3


def test_a_checkpoint_is_saved_over_the_one_that_was_loaded():
    Trainer(STEP, STEP / "after_5_steps.npz").save(checkpoint := f"{NAME}.npz")
    Trainer(STEP, checkpoint).save(checkpoint)
    assert Trainer(STEP, checkpoint).steps == 5


@pytest.mark.parametrize("obstacle", ["open", "read-only"])
def test_a_target_that_windows_protects_keeps_every_file_out(obstacle):
    def write_both():
        with staged(folder) as scratch:
            for name in "ab":
                (scratch / name).write_bytes(b"new")

    (folder := Path("out")).mkdir()
    for name in "ab":
        (folder / name).write_bytes(b"old")
    if obstacle == "read-only":
        (folder / "b").chmod(0o444)
    with (folder / "b" if obstacle == "open" else Path(os.devnull)).open("rb"):
        if sys.platform == "win32":
            with pytest.raises(L2NormError, match=f"b': it is {obstacle}"):
                write_both()
        else:
            write_both()
    expected = b"old" if sys.platform == "win32" else b"new"
    assert [file.read_bytes() for file in folder.iterdir()] == [expected] * 2


def test_a_scratch_folder_that_outlived_its_lock_is_removed():
    """That happens on Windows if a file in it was still open."""
    (left := Path("out", f".l2norm-{'0' * 32}")).mkdir(parents=True)
    with staged(left.parent):
        pass
    assert not list(left.parent.iterdir())


def test_a_location_from_the_root_is_refused_even_without_a_drive():
    path = with_weights("m.onnx").resolve()
    model = onnx.load(path, load_external_data=False)
    rooted = path.with_name("weights.bin").as_posix().removeprefix(path.drive)
    model.graph.initializer[0].external_data[0].value = rooted
    path.write_bytes(model.SerializeToString())
    with pytest.raises(L2NormError, match="outside the model's folder"):
        load_model(path)


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("cp1252", r"\u6a21\u578b é"), ("cp437", r"\u6a21\u578b é"), ("cp932", r"模型 \xe9")],
)
def test_any_name_can_be_printed_to_any_pipe(encoding, shown):
    model = onnx.load(write("m.onnx"))
    model.graph.node[-1].name = NAME
    onnx.save(model, "m.onnx")
    done = subprocess.run(
        [sys.executable, "-m", "l2norm", "inspect", "m.onnx"],
        env={**os.environ, "PYTHONIOENCODING": encoding},
        input=b"",
        capture_output=True,
        check=True,
    )
    assert shown in done.stdout.decode(encoding)
