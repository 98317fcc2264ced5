"""A whole loop in PyTorch, in `Trainer` and in C, and steps that fail on the way."""

import copy
import itertools
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import l2norm
from l2norm import L2NormError
from l2norm.training import Trainer, export_step, step_format
from runtime_tests.training.c_program import saved
from runtime_tests.training.routes import export_summed

MAX_NORM, GROUP, RATE, PATIENCE = 1.5, 3, 0.05, 2


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(6, 64).requires_grad_(False)
        self.neck = nn.Sequential(nn.Linear(64, 8, bias=False), nn.BatchNorm1d(8))
        self.centres, self.scale = nn.Parameter(torch.randn(3, 8)), nn.Parameter(torch.tensor(4.0))

    def forward(self, x):
        features = F.normalize(self.neck(self.backbone(x).relu()))
        return self.scale * F.linear(features, F.normalize(self.centres))


def make_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (8 + seed % 3,), generator=generator)
    return F.one_hot(labels, 6) + 0.7 * torch.randn(len(labels), 6, generator=generator), labels


TAUGHT, VALIDATION = [make_batch(seed) for seed in range(7)], make_batch(7)


def build():
    torch.manual_seed(0)
    model = Classifier()
    return model, torch.optim.AdamW(model.parameters(), RATE, eps=1e-6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (model, optimizer), (x, labels) = tmp_path_factory.mktemp("step"), build(), TAUGHT[0]
    options = {"loss": F.cross_entropy, "optimizer": optimizer, "targets": labels}
    export_step(model, x, folder, max_grad_norm=MAX_NORM, **options)
    return folder


def as_file(batch, path):
    return saved(path, {"input_0": batch[0], "target_0": batch[1]})


def groups():
    """The last is shorter."""
    return (TAUGHT[start : start + GROUP] for start in range(0, len(TAUGHT), GROUP))


def run_loop(run_epoch):
    """Each epoch's training losses and then its validation loss, until that stops falling."""
    losses = []
    for epoch in itertools.count():
        losses.append(run_epoch(RATE * 0.9**epoch))
        if epoch - np.argmin([row[-1] for row in losses]) == PATIENCE:
            return losses


def epoch_of(trainer, rate):
    trainer.learning_rates, losses = rate, []
    for *earlier, last in groups():
        losses += [*(trainer.accumulate(*batch) for batch in earlier), trainer.step(*last)]
    return [*losses, trainer.evaluate(*VALIDATION)]


@pytest.mark.every_onnxruntime
def test_the_loop_is_pytorchs(folder):
    (model, optimizer), norms = build(), []

    def pytorchs_epoch(rate):
        optimizer.param_groups[0]["lr"], losses = rate, []
        for group in groups():
            optimizer.zero_grad()
            for x, labels in group:
                losses.append(F.cross_entropy(model.train()(x), labels))
                (losses[-1] / len(group)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
        losses.append(F.cross_entropy(model.eval()(VALIDATION[0]), VALIDATION[1]))
        return [loss.item() for loss in losses]

    trainer = Trainer(folder)
    losses, expected = run_loop(lambda rate: epoch_of(trainer, rate)), run_loop(pytorchs_epoch)
    assert len(expected) > PATIENCE + 1
    assert min(norms) < MAX_NORM < max(norms)
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-5)
    for name, weight in model.state_dict().items():
        np.testing.assert_allclose(trainer.state[name], weight, rtol=0, atol=1e-5, err_msg=name)


def test_the_loop_in_c_resumes_each_epoch_and_equals_an_unbroken_trainer(folder, program, tmp_path):
    program, checkpoint = program.using("--library", l2norm.ort.library_path()), tmp_path / "c.npz"
    *taught, validation = (
        as_file(batch, tmp_path / f"{i}.npz") for i, batch in enumerate([*TAUGHT, VALIDATION])
    )

    def epoch_in_c(rate):
        scheduled = program.using("--accumulate", GROUP, "--rate", repr(rate))
        losses = scheduled.train(folder, checkpoint, *taught)
        return losses + program.evaluate(folder, checkpoint, validation)

    trainer = Trainer(folder)
    assert run_loop(epoch_in_c) == run_loop(lambda rate: epoch_of(trainer, rate))
    np.testing.assert_equal(dict(Trainer(folder, checkpoint).state), dict(trainer.state))


def test_a_run_that_resumes_after_each_batch_equals_an_unbroken_one(folder, tmp_path):
    unbroken, checkpoint = Trainer(folder), tmp_path / "checkpoint.npz"
    resumed = Trainer(folder)
    for batch, call in zip(TAUGHT, itertools.cycle(["accumulate", "accumulate", "step"])):
        assert getattr(resumed, call)(*batch) == getattr(unbroken, call)(*batch)
        resumed.save(checkpoint)
        resumed.evaluate(*VALIDATION), resumed.gradients(*VALIDATION)
        assert contents(resumed, tmp_path) == contents(unbroken, tmp_path)
        resumed.accumulate(*VALIDATION)  # Loading must drop this.
        resumed.load(checkpoint)


def contents(trainer, scratch):
    trainer.save(scratch / "contents.npz")
    return (scratch / "contents.npz").read_bytes()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_batch_that_is_not_finite_changes_nothing(value, folder, tmp_path):
    trainer, (x, labels) = Trainer(folder), copy.deepcopy(TAUGHT[0])
    trainer.step(x, labels), trainer.accumulate(x, labels)
    before, x[2, 3] = contents(trainer, tmp_path), value
    for call in trainer.step, trainer.accumulate:
        with pytest.raises(L2NormError, match="the loss is not finite"):
            call(x, labels)
        assert contents(trainer, tmp_path) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_must_be_finite_but_may_be_huge(dtype, program, tmp_path):
    model = nn.Linear(2, 1, bias=False, dtype=dtype)
    model.weight.data[:] = torch.tensor([1.0, 0.0])
    export_summed(model, torch.ones(3, 2, dtype=dtype), tmp_path, loss=lambda y: y.sqrt().sum())
    batches = torch.tensor([[[0, 1]], [[0.25, torch.finfo(dtype).max]]], dtype=dtype)
    trainer = Trainer(tmp_path)
    with pytest.raises(L2NormError, match="the gradient of 'weight' is not finite"):
        trainer.step(batches[0])
    assert trainer.step(batches[1]) == 0.5

    files = [saved(tmp_path / f"{i}.npz", {"input_0": x}) for i, x in enumerate(batches)]
    printed = program.error("train", tmp_path, tmp_path / "c.npz", *files)
    assert "0.npz: gradient/weight: it is not finite" in printed
    np.testing.assert_equal(dict(Trainer(tmp_path, tmp_path / "c.npz").state), dict(trainer.state))


def test_a_failed_update_in_c_keeps_the_buffers_and_the_held_gradients(folder, program, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "broken")
    update = onnx.load(broken / step_format.UPDATE_MODEL)
    [rates] = (value for value in update.graph.input if value.name == step_format.LEARNING_RATES)
    rates.type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(update, broken / step_format.UPDATE_MODEL)
    program = program.using("--library", l2norm.ort.library_path(), "--accumulate", 2)
    files = [as_file(batch, tmp_path / f"{i}.npz") for i, batch in enumerate(TAUGHT[:2])]
    assert "skipped 1" in program.error("train", broken, tmp_path / "c.npz", *files)

    trainer = Trainer(folder)
    trainer.accumulate(*TAUGHT[0])
    assert contents(Trainer(folder, tmp_path / "c.npz"), tmp_path) == contents(trainer, tmp_path)
    assert program.train(folder, tmp_path / "c.npz", files[1]) == [trainer.step(*TAUGHT[1])]
    assert contents(Trainer(folder, tmp_path / "c.npz"), tmp_path) == contents(trainer, tmp_path)


STARVED = """
import re, resource, sys
import numpy as np, onnxruntime
from l2norm import L2NormError
from l2norm.training import Trainer

options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
trainer, x = Trainer(sys.argv[1], sess_options=options), np.ones((2, 512), np.float32)
before = {name: array.copy() for name, array in trainer.state.items()}
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
_, hard = resource.getrlimit(resource.RLIMIT_AS)
for megabytes in range(4, 400, 4):
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, hard))
    try:
        stage = "gradients"
        trainer.gradients(x)
        stage = "update"
        trainer.step(x)
        break
    except (L2NormError, MemoryError):
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        print(stage)
        np.testing.assert_equal(dict(trainer.state), before)
assert trainer.steps == 1
"""


def test_running_out_of_memory_changes_nothing(tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.Adam(model.parameters())
    export_summed(model, torch.ones(2, 512), tmp_path, optimizer=optimizer, dynamic_axes={})
    done = subprocess.run([sys.executable, "-c", STARVED, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "update" in done.stdout


def test_accumulated_batches_get_their_own_dropout_masks(tmp_path):
    class Dropped(nn.Linear):
        def forward(self, x):
            return F.dropout(self.weight, 0.5, self.training) * x

    export_summed(Dropped(100, 100), x := torch.tensor(1.0), tmp_path)
    trainer, masks = Trainer(tmp_path), []
    for call in trainer.accumulate, trainer.accumulate, trainer.step, trainer.step:
        masks.append(trainer.gradients(x)["weight"].ravel())
        call(x)
    assert np.abs(np.corrcoef(masks) - np.eye(len(masks))).max() < 0.05
    assert trainer.evaluate(x) == pytest.approx(trainer.state["weight"].sum(), rel=1e-5)


@pytest.mark.parametrize("norm", [0, -1, np.nan])
def test_a_norm_that_would_stop_training_is_refused(norm, tmp_path):
    with pytest.raises(L2NormError, match="max_grad_norm must be above 0"):
        export_summed(nn.Linear(2, 2), torch.ones(2, 2), tmp_path, max_grad_norm=norm)
