"""Loading and saving: bad files are named, weights stay on disk, and nothing is half written."""

import itertools
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import l2norm
from l2norm import L2NormError
from l2norm.graph import fuse_model, load_model, save_model, tensors
from l2norm.graph.files import save_export, weights_files
from runtime_tests.graph.support import NORM, assert_same, make_feeds, parse, run


def make_model(opset=17, seed=0):
    body = f"{NORM} d = Max(n, eps) u = Div(x, d) y = MatMul(u, w)"
    model = parse(body, y="float[b, 3, 100] y", opset=opset)
    weight = np.random.default_rng(seed).standard_normal((4, 100), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


FEEDS = make_feeds(make_model())


def save_external(model, path, location="model.onnx.data"):
    """Every tensor goes outside, the epsilon too."""
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32(0.25), "eps"))
    path.parent.mkdir(exist_ok=True, parents=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def fuse_file(source, target):
    model = load_model(source)
    assert fuse_model(model).sites
    save_model(model, target)
    return model


def assert_runs_like(path, seed=0):
    assert_same(run(path, FEEDS), run(make_model(seed=seed), FEEDS), rtol=1e-4)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    return save_external(make_model(), tmp_path / "in" / "model.onnx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (make_model().SerializeToString()[:-40], "truncated"),
        (make_model().SerializeToString()[:-6], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "checkpoint"),
        (pickle.dumps({"weight": 1}), "pickle"),
        (b'\x10\0\0\0\0\0\0\0{"weight": {}}', "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
        (b"some notes", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(L2NormError, match=rf"bad\.onnx.*{cause}"):
        load_model(tmp_path / "bad.onnx")


def test_bad_paths(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.write(b"\x08\x08")
        file.truncate(2**31)
    for name, cause in [("absent", "No such file"), ("", "folder"), ("huge.onnx", "over 2 GB")]:
        with pytest.raises(L2NormError, match=cause):
            load_model(tmp_path / name)
    for name, cause in [("absent/model.onnx", "No such file"), ("", "folder")]:
        with pytest.raises(L2NormError, match=cause):
            save_model(ir.from_proto(make_model()), tmp_path / name)


def test_damaged_name_writes_nothing(tmp_path):
    damaged = make_model().SerializeToString().replace(b"model", b"mod\xffl")
    (tmp_path / "m.onnx").write_bytes(damaged)
    with pytest.raises(L2NormError, match="damaged"):
        fuse_file(tmp_path / "m.onnx", tmp_path / "m.onnx")
    assert contents(tmp_path) == {"m.onnx": damaged}


def test_missing_and_truncated_weights(source):
    weights = source.with_name("model.onnx.data")
    os.truncate(weights, 100)
    with pytest.raises(L2NormError, match=r"model\.onnx\.data' is truncated"):
        load_model(source)
    weights.unlink()
    with pytest.raises(L2NormError, match=r"model\.onnx\.data' is missing"):
        load_model(source)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_weights_outside_the_folder(source, tmp_path, how):
    outside = source.with_name("model.onnx.data").rename(tmp_path / "outside")
    source.with_name("link").symlink_to(outside)
    relocate(source, {"relative": "../outside", "absolute": str(outside), "link": "link"}[how])
    with pytest.raises(L2NormError, match="outside the model's folder"):
        load_model(source)
    with pytest.raises(L2NormError, match="outside the model's folder"):
        save_model(ir.load(source), tmp_path / "copy.onnx")


def test_linked_cache_is_read_and_left_alone(source, tmp_path):
    """As in a Hugging Face cache: both files are links into a folder of blobs."""
    (blobs := tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(source.parent.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
        os.link(blobs / str(number), tmp_path / f"hard{number}")
    before = contents(blobs)
    for target in (source.with_name("fused.onnx"), source):
        fuse_file(source, target)
        assert_runs_like(target)
        load_model(target)
    assert contents(blobs) == before


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", ["out.onnx", "模型 1.json", "no_suffix"])
def test_output_has_its_own_weights(tmp_path, name, opset):
    source = save_external(make_model(opset), tmp_path / "in" / "m.onnx", "weights.bin")
    fuse_file(source, tmp_path / name)
    shutil.rmtree(source.parent)
    assert set(contents(tmp_path)) == {name, f"{name}.data"}
    assert_runs_like(tmp_path / name)


def test_in_place_keeps_the_file_names_and_modes(source):
    source.chmod(0o640)
    model = fuse_file(source, source)
    assert set(contents(source.parent)) == {"model.onnx", "model.onnx.data"}
    assert source.stat().st_mode & 0o777 == 0o640
    assert_runs_like(source)
    save_model(model, source.with_name("inline.onnx"), external_data=False)
    source.with_name("model.onnx.data").unlink()
    assert_runs_like(source.with_name("inline.onnx"))


def weights_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        p: (p.stat().st_ino, p.read_bytes()) for p in files if p.suffix not in (".onnx", ".bak")
    }


@pytest.mark.parametrize("target", ["model.onnx", "../alias/model.onnx", "../alias/fused.onnx"])
@pytest.mark.parametrize("layout", ["one file", "subfolder", "a file each", "link", "hard link"])
def test_only_a_model_saved_over_itself_keeps_its_weights_files(tmp_path, layout, target):
    (tmp_path / "in" / "weights").mkdir(parents=True)
    (tmp_path / "alias").symlink_to("in")
    source = tmp_path / "in" / "model.onnx"
    if layout == "a file each":
        options = {"all_tensors_to_one_file": False, "size_threshold": 0}
        onnx.save(make_model(), source, save_as_external_data=True, **options)
    else:
        save_external(make_model(), source, "weights/w" if layout == "subfolder" else "w")
    if layout == "link":
        source.with_name("w").symlink_to(source.with_name("w").rename(source.with_name("real")))
    if layout == "hard link":
        os.link(source.with_name("w"), tmp_path / "cached")
    backup, before = shutil.copy(source, source.with_suffix(".bak")), weights_of(source.parent)
    fuse_file(source, source.parent / target)
    after = weights_of(source.parent)
    assert_runs_like(backup)
    if "fused" in target:
        assert after.pop(source.with_name("fused.onnx.data"))
        for file in before:
            file.write_bytes(b"")
    assert after == before
    assert_runs_like(source.parent / target)


@pytest.mark.parametrize("how", ["link", "same bytes"])
def test_no_other_name_shares_the_weights(tmp_path, how):
    source, target = tmp_path / "model.onnx", tmp_path / "latest.onnx"
    if how == "link":
        save_external(make_model(), source)
        target.symlink_to(source)
        fuse_file(target, target)
    else:
        save_model(ir.from_proto(make_model()), target, external_data=True)
        fuse_file(target.rename(source), target)
    for file in weights_files(load_model(source)):
        file.write_bytes(b"")
    assert_runs_like(target)


def test_in_place_new_constants_go_in_the_model_file(source):
    model = load_model(source)
    model.graph.register_initializer(ir.val("new", const_value=ir.tensor(np.ones(4096))))
    save_model(model, source)
    assert set(contents(source.parent)) == {"model.onnx", "model.onnx.data"}


def test_model_loaded_twice(source, tmp_path):
    second = load_model(source)
    fuse_file(source, source)
    for backup in (source.with_name("backup.onnx"), tmp_path / "backup.onnx"):
        save_model(second, backup)
        assert_runs_like(backup)


def test_weights_replaced_since_loading_are_noticed(source):
    os.utime(source.with_name("model.onnx.data"), (0, 0))
    model = load_model(source)
    source.with_name("model.onnx.data").unlink()
    save_external(make_model(seed=1), source)
    with pytest.raises(L2NormError, match="changed since loading"):
        save_model(model, source.with_name("backup.onnx"))


@pytest.mark.parametrize("name", ["model.onnx.data", "../in/model.onnx.data", "link", "hard"])
@pytest.mark.parametrize("external_data", [None, False])
def test_output_over_the_weights_is_refused(source, name, external_data):
    source.with_name("link").symlink_to("model.onnx.data")
    os.link(source.with_name("model.onnx.data"), source.with_name("hard"))
    before, model = contents(source.parent), load_model(source)
    if external_data is False:
        model.graph.initializers.clear()  # The source file still reads them.
    with pytest.raises(L2NormError, match="holds the model's weights"):
        save_model(model, source.parent / name, external_data=external_data)
    assert contents(source.parent) == before


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
def test_weights_that_a_backup_reads_are_not_replaced(source, tmp_path, keep):
    backup = keep(source, source.with_name("backup"))
    other = save_external(make_model(seed=1), tmp_path / "other" / "model.onnx")
    for _ in range(3):  # The same weights are not stored again.
        fuse_file(other, source)
    assert_runs_like(source, seed=1)
    assert_runs_like(backup, seed=0)
    assert len(weights_of(source.parent)) == 3  # with the backup itself


def test_export_replaces_its_own_weights(source):
    source.with_name("model.onnx.data").chmod(0o600)
    os.link(source.with_name("model.onnx.data"), cached := source.parents[1] / "cached")
    before = cached.read_bytes()
    save_export(ir.from_proto(make_model(seed=1)), source, external_data=True)
    assert set(contents(source.parent)) == {"model.onnx", "model.onnx.data"}
    assert source.with_name("model.onnx.data").stat().st_mode & 0o777 == 0o600
    assert_runs_like(source, seed=1)
    assert cached.read_bytes() == before


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("save", [save_model, save_export])
def test_failure_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch, save, error):
    def failing(function):
        def wrapper(*arguments):
            if next(calls) == failing_call:
                raise error
            return function(*arguments)

        return wrapper

    monkeypatch.setattr(Path, "replace", failing(Path.replace))
    monkeypatch.setattr(os, "fsync", failing(os.fsync))
    outcomes = set()
    for failing_call in range(14):
        source = save_external(make_model(), tmp_path / str(failing_call) / "model.onnx")
        calls, before = itertools.count(), contents(source.parent)
        try:
            save(ir.from_proto(make_model(seed=1)), source, external_data=True)
        except (L2NormError, KeyboardInterrupt):
            assert isinstance(error, KeyboardInterrupt) or contents(source.parent) == before
        outcomes.add(is_saved := contents(source.parent) != before)
        assert_runs_like(source, seed=int(is_saved))
    assert outcomes == {False, True}


def test_model_over_2_gb_is_fused_without_reading_its_weights(source):
    model = load_model(source)
    with source.with_name("large").open("wb") as file:
        file.truncate(2**32)
    shape = ir.Shape([4, 2**28])
    large = ir.ExternalTensor("large", 0, 2**32, ir.DataType.FLOAT, shape=shape, name="w")
    model.graph.initializers["w"].const_value = large
    source.write_bytes(ir.to_proto(model).SerializeToString())
    model = load_model(source)
    tracemalloc.start()
    report = fuse_model(model)
    save_model(model, source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(report.sites) == 1
    assert peak < 2**22
    assert len(list(source.parent.iterdir())) == 3
    assert model.graph.initializers["w"].const_value.raw is None


@pytest.mark.parametrize("failure", [OSError(18, "Invalid cross-device link"), 0])
def test_weights_that_cannot_be_cloned_are_copied_in_chunks(source, tmp_path, monkeypatch, failure):
    monkeypatch.setattr(os, "copy_file_range", mock.Mock(side_effect=[failure]), raising=False)
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 7)
    fuse_file(source, tmp_path / "out.onnx")
    assert_runs_like(tmp_path / "out.onnx")


def test_weights_too_large_for_one_file_go_outside(tmp_path, monkeypatch):
    monkeypatch.setattr("l2norm.graph.files._MAX_INLINE_BYTES", 1000)
    save_model(ir.from_proto(make_model()), tmp_path / "m.onnx", external_data=False)
    assert set(contents(tmp_path)) == {"m.onnx", "m.onnx.data"}


def test_proto_without_its_weights_keeps_the_references(source):
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32(0.25), "eps"))
    fused, report = l2norm.fuse(model)
    assert report.sites
    source.write_bytes(fused.SerializeToString())
    assert_runs_like(source)
