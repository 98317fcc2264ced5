"""A step writes the new state over the old."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from l2norm import L2NormError
from l2norm.training import Trainer, export_step, step_format
from runtime_tests.training.models import operators_in

pytestmark = pytest.mark.every_onnxruntime


def export(model, x, folder, **options):
    defaults = {"loss": torch.sum, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}
    export_step(model, x, folder, **{**defaults, **options})
    return operators_in(folder / step_format.STEP_MODEL)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder, batch = tmp_path_factory.mktemp("step"), (torch.arange(4), torch.tensor([0, 1, 2, 0]))
    export(Tokens(), batch[0], folder, loss=F.cross_entropy, targets=batch[1])
    return folder, batch


def assert_same(state, other):
    np.testing.assert_equal(dict(state), dict(other))


def test_a_step_in_place_equals_one_into_new_memory_and_holds_no_second_copy(tokens):
    folder, (x, labels) = tokens
    trainer, session = Trainer(folder), onnxruntime.InferenceSession(folder / "step_model.onnx")
    state = dict(Trainer(folder).state)
    names = [output.name for output in session.get_outputs() if output.name.startswith("next/")]
    places = []
    for _ in range(3):
        trainer.step(x, labels)
        places.append([array.ctypes.data for array in trainer.state.data.values()])
        results = session.run(names, {"input_0": x.numpy(), "target_0": labels.numpy(), **state})
        state |= {name[len("next/") :]: r for name, r in zip(names, results, strict=True)}
    assert places[0] == places[2]
    assert_same(trainer.state, state)


def test_a_step_that_fails_late_has_written_nothing(tokens):
    folder, (x, labels) = tokens
    trainer, twin = Trainer(folder), Trainer(folder)
    trainer.step(x, labels), twin.step(x, labels)
    with pytest.raises(L2NormError):
        trainer.step(x, labels + 7)
    assert trainer.step(x[:3], labels[:3]) == twin.step(x[:3], labels[:3])
    assert_same(trainer.state, twin.state)


def test_a_step_leaves_the_callers_arrays_alone_and_sees_their_changes(tokens):
    folder, batch = tokens
    trainer = Trainer(folder)
    first = trainer.step(*batch)
    kept, rates = trainer.state.copy(), trainer.learning_rates
    before = copy.deepcopy(kept)
    second = trainer.step(*batch)
    assert second < first
    assert_same(kept, before)
    trainer.state.update(kept)
    assert trainer.step(*batch) == second
    assert_same(kept, before)

    rates[...] = 0
    trainer.state["layers.2.weight"][...] = 0
    trainer.state["layers.2.bias"] = np.zeros(6, np.float32)[::2]
    assert [trainer.step(*batch) for _ in range(2)] == pytest.approx([np.log(3)] * 2)
    trainer.state["layers.2.bias"] = np.zeros(2, np.float32)
    with pytest.raises(L2NormError, match=r"layers\.2\.bias"):
        trainer.step(*batch)


def test_buffers_that_trade_places_are_not_written_over_each_other(tmp_path):
    class Swapping(nn.Linear):
        def forward(self, x):
            self.a, self.b = self.b, self.a
            return super().forward(x) * self.a

    model = Swapping(2, 2)
    model.register_buffer("a", torch.ones(2)), model.register_buffer("b", torch.zeros(2))
    export(model, torch.ones(3, 2), tmp_path)
    trainer = Trainer(tmp_path)
    trainer.step(np.ones((3, 2)))
    assert (trainer.state["a"].tolist(), trainer.state["b"].tolist()) == ([0, 0], [1, 1])
