"""Frozen weights are constants, stored once, and a trainer reads its folder once."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm
from benchmarks.training_models import minilm
from l2norm import L2NormError, spec
from l2norm.training import Trainer, step_format
from runtime_tests.training.c_program import saved
from runtime_tests.training.models import operators_in
from runtime_tests.training.routes import export_summed, run_bare

X = torch.linspace(-1, 1, 3 * 256).view(3, 256).sin()


class Probe(nn.Module):
    """Frozen in each of the usual ways: by requires_grad, by no_grad, and by the optimizer."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(256, 256).requires_grad_(False)
        self.second, self.third = nn.Linear(256, 256), nn.Linear(256, 8)
        self.register_buffer("anchors", torch.randn(8, 8))
        self.centres = nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        with torch.no_grad():
            x = self.second(self.first(x))
        x = F.normalize(self.third(x) @ F.normalize(self.anchors))
        return F.linear(x, F.normalize(self.centres))


def export(seed, folder):
    model = Probe(seed)
    held = [p for name, p in model.named_parameters() if not name.startswith("third")]
    export_summed(model, X, folder, optimizer=torch.optim.Adam(held, 0.1))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(0, tmp_path_factory.mktemp("step"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return export(1, tmp_path_factory.mktemp("other"))


def test_they_are_stored_once_and_left_out_of_checkpoints(folder, tmp_path):
    weights = Probe(0).state_dict()
    size = sum(weight.nbytes for weight in weights.values())
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1.2 * size
    trainer = Trainer(folder)
    for name, weight in weights.items():
        np.testing.assert_array_equal(trainer.state[name], weight, strict=True)
    trainer.step(X)
    trainer.save(tmp_path / "checkpoint.npz")
    assert (tmp_path / "checkpoint.npz").stat().st_size < 4000


@pytest.mark.every_onnxruntime
def test_the_graphs_are_plain_onnx(folder):
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    results = run_bare(folder / step_format.GRADIENT_MODEL, input_0=X)
    assert results.keys() == {"step/loss", "gradient/centres"}
    updated = run_bare(folder / step_format.UPDATE_MODEL, **results)
    trainer = Trainer(folder)
    assert trainer.step(X) == pytest.approx(results["step/loss"], abs=1e-5)
    for name, array in updated.items():
        np.testing.assert_allclose(trainer.state[name.removeprefix("next/")], array, atol=1e-5)


def test_they_cannot_be_changed(folder):
    trainer = Trainer(folder)
    trainer.state.update(dict(trainer.state))
    with pytest.raises(L2NormError, match="'anchors' is frozen"):
        trainer.state["anchors"] = np.zeros((8, 8))
    with pytest.raises(ValueError, match="read-only"):
        trainer.state["first.weight"][0] = 0


def test_a_checkpoint_for_another_backbone_is_refused(folder, other):
    with pytest.raises(L2NormError, match="its frozen weights differ"):
        Trainer(folder, other / step_format.INITIAL_STATE)


def test_a_mixed_or_damaged_folder_is_refused(folder, other, program, tmp_path):
    def assert_refused(cause):
        with pytest.raises(L2NormError, match=cause):
            Trainer(copy)
        assert cause in program.error("train", copy, tmp_path / "checkpoint.npz", batch)

    copy, batch = shutil.copytree(folder, tmp_path / "copy"), saved(tmp_path / "x.npz", {"x": X})
    shutil.copy(other / step_format.UPDATE_MODEL, copy)
    assert_refused("from another export")
    [frozen] = copy.glob("frozen_*")
    contents = bytearray(frozen.read_bytes())
    contents[len(contents) // 2] ^= 1
    frozen.write_bytes(contents)
    assert_refused("damaged")
    frozen.unlink()
    assert_refused("No such file")


def test_a_second_export_into_the_folder_does_not_reach_a_trainer(folder, other, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    trainer, twin = Trainer(copy), Trainer(folder)
    (copy / "step_model.onnx").write_text("of format 1")
    shutil.copytree(other, copy, dirs_exist_ok=True)
    export(2, copy)
    assert len(list(copy.iterdir())) == len(list(folder.iterdir()))
    shutil.rmtree(copy)
    for call in "accumulate", "step", "evaluate", "predict":
        np.testing.assert_equal(getattr(trainer, call)(X), getattr(twin, call)(X))
    for name, each in ("ours", trainer), ("twins", twin):
        each.export_for_inference(tmp_path / name)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "twins").read_bytes()


@pytest.mark.every_onnxruntime
def test_no_constant_is_normalised_in_each_call(folder, tmp_path):
    assert operators_in(folder / step_format.GRADIENT_MODEL)[spec.FORWARD] == 2
    trainer = Trainer(folder)
    trainer.step(X)
    trainer.export_for_inference(tmp_path / "trained.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    (served,) = l2norm.ort.session(tmp_path / "trained.onnx", options).run(
        None, {"input_0": X.numpy()}
    )
    np.testing.assert_allclose(served, trainer.predict(X)[0], atol=1e-6)
    operators = operators_in(tmp_path / "loaded.onnx")
    assert operators[spec.FORWARD] == 1
    assert not [name for name in operators if "Reduce" in name or "Cosine" in name]


def test_a_head_on_minilm_has_a_checkpoint_under_a_megabyte(tmp_path):
    model, tokens, labels, loss = minilm(batch=2, length=8)
    options = {"optimizer": torch.optim.AdamW(model.parameters()), "dynamic_axes": {}}
    export_summed(model, tokens, tmp_path, loss=loss, targets=labels, **options)
    trainer = Trainer(tmp_path)
    assert trainer.step(tokens, labels) == pytest.approx(loss(model(tokens), labels).item(), 1e-5)
    trainer.save(tmp_path / "checkpoint.npz")
    assert (tmp_path / "checkpoint.npz").stat().st_size < 1e6
