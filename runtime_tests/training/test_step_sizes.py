"""A step gives PyTorch's result at other sizes than the example's, or rejects them by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from l2norm import L2NormError
from l2norm.training import Trainer
from l2norm.training.step import windows
from runtime_tests.training.models import Branches, assert_follows
from runtime_tests.training.routes import export_summed

LENGTH = {"input_0": {0: "batch", 2: "length"}}


def test_slices_and_their_kin_follow_the_real_size(tmp_path):
    functions = {
        "head": lambda x: x[..., :32],
        "rows": lambda x: x[:16],
        "tail_as_divisor": lambda x: x[..., :9].sum(2) / x[..., -8:].shape[2],
        "bound_of_either_sign": lambda x: x[..., x.shape[2] - 4 :].mean(2),
        "strided": lambda x: x[..., 1:-1:2].sum(2) / 8,
        "builtins": lambda x: x[..., : min(x.shape[2], 25)].sum(0) / max(len(x), 4),
    }
    model = Branches((2, 1), functions)
    report = export_summed(model, torch.randn(3, 2, 20), tmp_path, dynamic_axes=LENGTH)
    assert not report.notes
    trainer = Trainer(tmp_path)
    for rows, length in (3, 60), (40, 3), (1, 32), (17, 2):
        assert_follows(trainer, model, torch.randn(rows, 2, length))


def test_layers_on_a_variable_length(tmp_path):
    circular = nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular")
    functions = {
        "strided": nn.Sequential(nn.Conv1d(2, 4, 3, 2), nn.MaxPool1d(2), nn.Conv1d(4, 3, 2)),
        "circular": nn.Sequential(circular, nn.GroupNorm(2, 4)),
        "global": nn.AdaptiveMaxPool1d(1),
    }
    model = Branches((2, 1), functions)
    export_summed(model, torch.randn(3, 2, 21), tmp_path, dynamic_axes=LENGTH)
    trainer = Trainer(tmp_path)
    for rows, length in (2, 30), (1, 13), (5, 12):
        assert_follows(trainer, model, torch.randn(rows, 2, length))
    with pytest.raises(L2NormError, match=r"the call at models\.py:\d+ was exported only for len"):
        trainer.step(torch.randn(3, 2, 2))


def test_adaptive_pools(tmp_path):
    functions = {
        "average": nn.AdaptiveAvgPool2d(2),
        "largest": nn.AdaptiveMaxPool2d(2),
        "area": lambda x: F.interpolate(x, size=(4, 4), mode="area"),
    }
    model, axes = Branches((2, 1, 1), functions), {"input_0": {2: "height", 3: "width"}}
    export_summed(model, torch.randn(2, 2, 32, 32), tmp_path, dynamic_axes=axes)
    trainer = Trainer(tmp_path)
    for size in (40, 40), (7, 33), (3, 2):
        assert_follows(trainer, model, torch.randn(2, 2, *size))


def test_an_assumption_of_pytorchs_own_becomes_a_check(tmp_path):
    model = Branches((4,), {"halves": (halves := lambda x: torch.mul(*x.chunk(2)))})
    export_summed(model, torch.randn(6, 4), tmp_path)
    trainer, line = Trainer(tmp_path), halves.__code__.co_firstlineno
    for rows in 2, 10:
        assert_follows(trainer, model, torch.randn(rows, 4))
    for run in trainer.step, trainer.predict, trainer.evaluate:
        with pytest.raises(L2NormError, match=rf"at test_step_sizes\.py:{line} was exported only"):
            run(torch.randn(3, 4))  # PyTorch broadcasts its one last row.


def test_a_squeezed_batch_of_one_passes_where_that_changes_nothing(tmp_path):
    model = Branches((1,), {"scores": torch.squeeze})
    export_summed(model, torch.randn(4, 1), tmp_path)
    assert_follows(Trainer(tmp_path), model, torch.randn(1, 1))


def test_a_squeezed_batch_of_one_is_rejected_where_it_would_differ(tmp_path):
    model = Branches((3,), {"shares": (shares := lambda x: x.squeeze().softmax(0))})
    export_summed(model, torch.randn(4, 3), tmp_path)
    line = shares.__code__.co_firstlineno
    with pytest.raises(L2NormError, match=rf"squeeze at test_step_sizes\.py:{line} .* batch != 1"):
        Trainer(tmp_path).step(torch.randn(1, 3))


def test_sizes_and_conditions_that_depend_on_the_data(tmp_path):
    class Picking(nn.Linear):
        def forward(self, x):
            assert (x < 9).all()
            first, second = (x[:, 0] > 0).nonzero()[:, 0], super().forward(x)[x[:, 1] > 0]
            return sum(second).sum() * len(first) if len(first) else x.sum()

    def batch(*signs):
        return torch.tensor(signs) * torch.rand(len(signs), 2)

    model, line = Picking(2, 2), Picking.forward.__code__.co_firstlineno
    report = export_summed(model, batch([1, 1], [1, -1], [-1, 1]), tmp_path)
    assert f"picks 2 elements at {__file__}:{line + 2}" in str(report)
    trainer, good = Trainer(tmp_path), batch([1, 1], [1, -1], [1, 1], [1, -1])
    assert_follows(trainer, model, good)
    rejected = {
        rf"branch at test_step_sizes\.py:{line + 1}": good * 1e4,
        rf"branch at test_step_sizes\.py:{line + 3}": batch([-1, 1], [-1, 1]),
        rf"call at test_step_sizes\.py:{line + 3} .* == 2": batch([1, 1], [1, 1], [1, 1]),
    }
    for cause, bad in rejected.items():
        for run in trainer.step, trainer.predict:
            with pytest.raises(L2NormError, match=cause):
                run(bad)


def test_a_translation_that_is_right_only_for_the_example_is_caught(tmp_path, monkeypatch):
    usual = windows._adaptive
    monkeypatch.setattr(windows, "_adaptive", lambda n, m: usual(n if isinstance(n, int) else 8, m))
    model = nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Linear(2, 1))
    with pytest.raises(L2NormError, match=r"with the sizes \{.*'length'"):
        export_summed(model, torch.randn(3, 2, 8), tmp_path, dynamic_axes=LENGTH)
