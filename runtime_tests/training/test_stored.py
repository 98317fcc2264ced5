"""Stored folders and checkpoints of each format open and resume, in Python and in C."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from l2norm import L2NormError
from l2norm.training import Trainer
from runtime_tests.training.c_program import saved
from runtime_tests.training.stored import TARGET, V1, V2, FrozenTwin, X, twin_losses

RESUMED = [
    pytest.param(V1 / "frozen", V1 / "frozen/after_5_steps.npz", id="1"),
    pytest.param(V2 / "frozen", V2 / "frozen/after_5_steps.npz", id="2"),
    pytest.param(V2 / "frozen", V1 / "frozen/after_5_steps.npz", id="1 in a new export"),
    # The held batch is X too, so the mean gradient is that of X.
    pytest.param(V2 / "frozen", V2 / "frozen/holding_a_batch.npz", id="2, holding"),
]


@pytest.fixture(scope="module")
def expected():
    return twin_losses(10, FrozenTwin, torch.optim.Adam)


@pytest.fixture
def batch(tmp_path):
    return saved(tmp_path / "batch.npz", {"input_0": X, "target_0": TARGET})


@pytest.mark.every_onnxruntime
@pytest.mark.parametrize(("folder", "checkpoint"), RESUMED)
def test_python_resumes(folder, checkpoint, expected, tmp_path):
    trainer = Trainer(folder, checkpoint)
    losses = [trainer.step(X, TARGET) for _ in range(2)]
    trainer.save(tmp_path / "again.npz")
    trainer = Trainer(folder, tmp_path / "again.npz")
    prediction = torch.from_numpy(trainer.predict(X)[0])
    losses += [trainer.step(X, TARGET) for _ in range(3)]
    np.testing.assert_allclose(losses, expected[5:], rtol=1e-5)
    assert F.mse_loss(prediction, TARGET).item() == pytest.approx(expected[7], rel=1e-5)
    assert trainer.steps == 10
    np.testing.assert_array_equal(trainer.state["table"], FrozenTwin().table)


@pytest.mark.parametrize(("folder", "checkpoint"), RESUMED)
def test_c_resumes(folder, checkpoint, expected, program, batch, tmp_path):
    checkpoint = shutil.copy(checkpoint, tmp_path)
    losses = program.train(folder, checkpoint, *[batch] * 5)
    np.testing.assert_allclose(losses, expected[5:], rtol=1e-5)
    assert Trainer(folder, checkpoint).steps == 10


@pytest.mark.every_onnxruntime
def test_format_2_evaluates(expected):
    trainer = Trainer(V2 / "frozen", V2 / "frozen/after_5_steps.npz")
    assert trainer.evaluate(X, TARGET) == pytest.approx(expected[5], rel=1e-5)


@pytest.mark.parametrize(("source", "name"), [(V1, "state/table"), (V2, "l2norm_fingerprint")])
def test_a_checkpoint_for_another_backbone_is_refused(source, name, program, batch, tmp_path):
    cause = "its frozen weights differ"
    arrays = dict(np.load(source / "frozen/after_5_steps.npz"))
    arrays[name].flat[-1] += 1
    checkpoint = saved(tmp_path / "other.npz", arrays)
    with pytest.raises(L2NormError, match=cause):
        Trainer(V2 / "frozen", checkpoint)
    assert cause in program.error("train", V2 / "frozen", checkpoint, batch)


def test_format_1_says_what_it_cannot_do_and_skips_a_nan(program, batch, tmp_path):
    folder, checkpoint = V1 / "frozen", tmp_path / "checkpoint.npz"
    trainer = Trainer(folder)
    for call in trainer.accumulate, trainer.evaluate:
        with pytest.raises(L2NormError, match="format 1"):
            call(X, TARGET)
    with pytest.raises(L2NormError, match="not finite"):
        trainer.step(X * np.nan, TARGET)
    np.testing.assert_equal(dict(trainer.state), dict(Trainer(folder).state))

    bad = saved(tmp_path / "bad.npz", {"input_0": X * np.nan, "target_0": TARGET})
    printed = program.using("--accumulate", 2).error("train", folder, checkpoint, batch, bad)
    assert "format 1 cannot accumulate" in printed
    assert "not finite" in printed
    assert "format 1" in program.error("evaluate", folder, checkpoint, batch)
    np.testing.assert_equal(dict(Trainer(folder, checkpoint).state), dict(trainer.state))
