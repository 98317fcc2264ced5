"""`Trainer`, on stored folders."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from l2norm import L2NormError, spec
from l2norm.training import Trainer, step_format
from runtime_tests.training.stored import TARGET, V1, V2, X, twin_losses

pytestmark = pytest.mark.every_onnxruntime

FOLDER = V1 / "step"


def test_a_version_1_folder_trains_and_its_checkpoint_resumes():
    expected = twin_losses(20)
    for trainer, first in (Trainer(FOLDER), 0), (Trainer(FOLDER, FOLDER / "after_5_steps.npz"), 5):
        assert trainer.steps == first
        losses = [trainer.step(X, TARGET) for _ in range(first, 20)]
        np.testing.assert_allclose(losses, expected[first:], rtol=1e-5)


def test_the_step_runs_without_our_library():
    session = onnxruntime.InferenceSession(FOLDER / step_format.STEP_MODEL_1)
    feeds = {"input_0": X.numpy(), "target_0": TARGET.numpy(), **Trainer(FOLDER).state}
    for name, expected in Trainer(FOLDER).gradients(X, TARGET).items():
        np.testing.assert_allclose(session.run([f"gradient/{name}"], feeds)[0], expected, rtol=1e-5)


def test_training_needs_no_pytorch(tmp_path):
    code = """
import sys
sys.modules["torch"] = None
from l2norm.training import Trainer
trainer = Trainer(sys.argv[1])
trainer.step([[3.0, 4.0]], [[1.0, 0.0]])
trainer.save("state.npz")
trainer.export_for_inference("trained.onnx")
"""
    subprocess.run([sys.executable, "-c", code, FOLDER], check=True, cwd=tmp_path)
    onnx.checker.check_model(tmp_path / "trained.onnx", full_check=True)
    assert Trainer(FOLDER, tmp_path / "state.npz").steps == 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X,), "expected the arrays"),
        ((X, TARGET[:1]), "target_0 must be .* batch = 3"),
        ((X[:, :1], TARGET), "input_0 must be"),
        ((X[0], TARGET), "input_0 must be"),
        ((X.numpy().astype(complex), TARGET), "complex128"),
    ],
)
def test_a_bad_batch_changes_nothing(batch, message):
    trainer = Trainer(FOLDER)
    with pytest.raises(L2NormError, match=message):
        trainer.step(*batch)
    assert trainer.steps == 0


def rewritten(**changes):
    def write(path):
        with np.load(FOLDER / step_format.INITIAL_STATE) as stored:
            np.savez(path, **{**stored, **changes})

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "damaged"),
        (lambda p: p.write_bytes((FOLDER / "after_5_steps.npz").read_bytes()[:-30]), "damaged"),
        (lambda path: np.savez(path, x=1), "not a state saved by l2norm"),
        (rewritten(**{"state/weight": np.array([None])}), "damaged"),
        (rewritten(**{"state/weight": np.zeros(3, "float32")}), r"'weight' is float32\[3\]"),
        (rewritten(**{"state/bias": np.zeros(1)}), "another model"),
        (rewritten(l2norm_state_version=3), "version 3.*upgrade"),
    ],
)
def test_a_bad_checkpoint_is_refused(write, message, tmp_path):
    write(tmp_path / "state.npz")
    with pytest.raises(L2NormError, match=message):
        Trainer(FOLDER, tmp_path / "state.npz")


def test_a_newer_operator_version_is_refused(tmp_path):
    path = shutil.copytree(FOLDER, tmp_path / "step") / step_format.STEP_MODEL_1
    model = onnx.load(path)
    next(opset for opset in model.opset_import if opset.domain == spec.DOMAIN).version = 2
    onnx.save(model, path)
    with pytest.raises(L2NormError, match="upgrade l2norm"):
        Trainer(path.parent)


def test_a_failed_save_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
    def fill_the_disk(file, array, **options):
        file.write(b"half")
        raise OSError("No space left on device")

    trainer, path = Trainer(FOLDER), tmp_path / "state"
    trainer.save(path)
    trainer.step(X, TARGET)
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    with pytest.raises(L2NormError, match="No space"):
        trainer.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert Trainer(FOLDER, path).steps == 0


@pytest.mark.parametrize("folder", [FOLDER, V2 / "frozen"])
def test_a_step_leaves_the_callers_arrays_alone_and_sees_their_changes(folder):
    trainer = Trainer(folder)
    trainer.step(X, TARGET)
    kept = dict(trainer.state)
    before = copy.deepcopy(kept)
    losses = [trainer.step(X, TARGET) for _ in range(4)]
    trainer.state.update(kept)
    assert [trainer.step(X, TARGET) for _ in range(4)] == losses
    np.testing.assert_equal(kept, before)

    trainer.state["scale"] = np.ones(4)[::2]
    trainer.state["scale"][...] = trainer.learning_rates = 0
    expected = TARGET.square().mean().item()
    assert [trainer.step(X, TARGET) for _ in range(2)] == pytest.approx([expected] * 2)
    for name, message in ("scale", r"'scale' must be float32\[2\]"), ("bias", "has no 'bias'"):
        with pytest.raises(L2NormError, match=message):
            trainer.state[name] = np.zeros(3)
