"""A batch that PyTorch would reject fails inside the graph, and the state stays as it was."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from l2norm import L2NormError
from l2norm.training import Trainer, step_format
from runtime_tests.training.routes import export_summed, run_bare

# Each column of the integer input has one use.
USES = ID, LABEL, GATHERED, SELECTED, SCATTERED, INDEXED, HOT, DIVISOR = range(8)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(5, 4), nn.BatchNorm1d(4)

    def forward(self, numbers, probabilities):
        n = numbers.unbind(1)
        x = self.norm(self.embedding(n[ID]))
        terms = [
            F.cross_entropy(x, n[LABEL]),
            x.gather(1, n[GATHERED][:, None]),
            x.index_select(1, n[SELECTED]),
            x.scatter(1, n[SCATTERED][:, None], 2.0),
            x[:, n[INDEXED]],
            x * F.one_hot(n[HOT], 4),
            x[:, 0] * (n[ID] // n[DIVISOR]),
            F.binary_cross_entropy(probabilities[:, 0], probabilities[:, 1]),
        ]
        return sum(term.sin().sum() for term in terms)


def batch(rows=3, column=ID, number=1, probabilities=(0.5, 1.0)):
    numbers = torch.arange(rows * len(USES)).view(rows, len(USES)) % 3 + 1
    numbers[-1:, column] = number
    return numbers, torch.tensor(probabilities).repeat(rows, 1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Picky(), tmp_path_factory.mktemp("picky")
    export_summed(model, batch(), folder, optimizer=torch.optim.AdamW(model.parameters()))
    return model, folder, Trainer(folder)


REJECTED = [
    (batch(rows=1), "more than 1 value per channel"),
    *((batch(3, ID, n), "embedding's id is not in the range 0 to 4") for n in (-1, 5, 2**40)),
    *((batch(3, LABEL, n), "a label is not in the range 0 to 3") for n in (-1, 4, 10**7)),
    *((batch(3, GATHERED, n), "an index of gather") for n in (-1, 4)),
    (batch(3, SELECTED, -1), "an index of index_select"),
    (batch(3, SCATTERED, -1), "an index of scatter"),
    *((batch(3, INDEXED, n), "an index is not in the range -4 to 3") for n in (-5, 4)),
    *((batch(3, HOT, n), "a label of one_hot") for n in (-1, 4)),
    (batch(3, DIVISOR, 0), "divided by 0"),
    *((batch(probabilities=(p, 1)), "an input of BCELoss") for p in (-0.1, 1.1, float("nan"))),
    (batch(probabilities=(0.5, 2)), "a target of BCELoss"),
]


@pytest.mark.every_onnxruntime
@pytest.mark.parametrize(("bad", "cause"), REJECTED)
def test_a_rejected_batch_names_its_cause_and_changes_nothing(exported, bad, cause):
    model, _, trainer = exported
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        model(*bad)
    trainer.step(*batch())
    before = {name: array.copy() for name, array in trainer.state.items()}
    with pytest.raises(L2NormError, match=cause):
        trainer.step(*bad)
    np.testing.assert_equal(dict(trainer.state), before)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (batch(3, ID, -1), "embedding's id"),
        ((batch()[0], batch(rows=1)[1]), "input_0 and input_1 differ in batch"),
        (batch(rows=0), "Non-zero status code"),
    ],
)
def test_the_graph_itself_fails_with_neither_trainer_nor_library(exported, bad, cause):
    _, folder, _ = exported
    with pytest.raises(Exception, match=cause):
        run_bare(folder / step_format.GRADIENT_MODEL, input_0=bad[0], input_1=bad[1])


def test_what_pytorch_accepts_passes(exported):
    model, folder, _ = exported
    for good in (
        batch(2, ID, 4),
        batch(3, LABEL, -100),
        batch(3, INDEXED, -4),
        batch(3, DIVISOR, -2),
    ):
        assert Trainer(folder).step(*good) == pytest.approx(model(*good).item(), abs=1e-4)


def test_prediction_checks_its_ids_and_takes_one_row(exported):
    trainer = exported[2]
    assert np.isfinite(trainer.predict(*batch(rows=1))[0])
    with pytest.raises(L2NormError, match="embedding's id"):
        trainer.predict(*batch(3, ID, -1))


def test_sizes_that_take_another_branch_are_rejected(tmp_path):
    class Branching(nn.Linear):
        def forward(self, x):
            assert x.shape[0] <= 6
            return super().forward(x - x.mean(0) if x.shape[0] > 1 else x)

    export_summed(Branching(2, 2), torch.randn(4, 2), tmp_path)
    trainer, line = Trainer(tmp_path), Branching.forward.__code__.co_firstlineno
    for run in trainer.step, trainer.predict:
        run(np.ones((2, 2))), run(np.ones((6, 2)))
        for rows, offset in (7, 1), (1, 2):
            with pytest.raises(
                L2NormError, match=f"branch at test_step_batches.py:{line + offset}"
            ):
                run(np.ones((rows, 2)))
