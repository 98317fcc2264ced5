"""Random small models on both routes: each follows its PyTorch twin, or is refused.

Set L2NORM_SEEDS, as in "0:500", to try more than the usual few.
"""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import l2norm
from runtime_tests.training import random_models
from runtime_tests.training.models import gradients_of
from runtime_tests.training.routes import ApiTrainer, onnxruntimes_adamw

SEEDS = range(*map(int, os.environ.get("L2NORM_SEEDS", "0:12").split(":")))
RATE = 1e-3


def step_graph(task, seed, folder):
    kind = [partial(torch.optim.SGD, momentum=0.9), partial(torch.optim.AdamW, eps=1e-3)]
    # SGD would diverge on the gradients of large activations.
    optimizer = partial(kind[seed % 4 > 0], lr=RATE)
    x, targets = task.batches[0]
    l2norm.training.export_step(
        task.model,
        x,
        folder,
        loss=task.loss,
        optimizer=optimizer(task.model.parameters()),
        targets=targets,
    )
    return partial(l2norm.training.Trainer, folder), optimizer


class WithLoss(nn.Sequential):
    def forward(self, x, targets):
        return self.loss(super().forward(x), targets)


def training_api(task, seed, folder):
    from onnxruntime.training.artifacts import LossType, OptimType

    built_in = {
        "cross entropy": LossType.CrossEntropyLoss,
        "bce with logits": LossType.BCEWithLogitsLoss,
        "mse": LossType.MSELoss,
        "l1": LossType.L1Loss,
    }.get(task.loss_name)
    model, inputs = task.model, task.batches[0][:1]
    if built_in is None:
        model, inputs = WithLoss(*model), task.batches[0]
        model.loss = task.loss
    path, sizes = folder / "model.onnx", tuple({0: "batch"} for _ in inputs)
    l2norm.export(model, inputs, path, trainable=True, dynamic_shapes=sizes)
    l2norm.training.generate_artifacts(
        path,
        [name for name, _ in model.named_parameters()],
        loss=built_in,
        optimizer=OptimType.AdamW,
        artifact_directory=folder,
    )
    return partial(ApiTrainer, folder, learning_rate=RATE), partial(onnxruntimes_adamw, rate=RATE)


def twin_results(task, optimizer, noise=0.0):
    """The first gradients and every loss. `noise` stands for another way of rounding."""
    model, results = copy.deepcopy(task.model), {"losses": []}
    update = optimizer(model.parameters())
    for layer in model if noise else ():
        layer.register_forward_hook(lambda _, x, y: y * (1 - noise * torch.rand_like(y)))
    for x, targets in task.batches:
        gradients = gradients_of(model, loss := task.loss(model(x), targets))
        results = {**copy.deepcopy(gradients), **results}
        results["losses"].append(loss.item())
        update.step()
    return results


def differences(task, open_trainer, optimizer):
    actual, trainer = open_trainer().gradients(*task.batches[0]), open_trainer()
    actual["losses"] = [trainer.step(*batch) for batch in task.batches]
    expected, *shaken = (twin_results(task, optimizer, noise) for noise in (0, 3e-7, 3e-7, 3e-7))
    largest = max(np.abs(value).max() for name, value in expected.items() if name != "losses")
    for name, value in expected.items():
        own_error = max(np.abs(np.subtract(other[name], value)).max() for other in shaken)
        floor = 1e-7 if name == "losses" else 1e-5 * largest
        allowed = 1e-4 * np.abs(value).max() + floor + 10 * own_error
        if not (error := np.abs(np.subtract(actual.get(name, 0), value)).max()) <= allowed:
            yield f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


@pytest.mark.parametrize(
    ("route", "most_refused"),
    [(step_graph, 0.1), pytest.param(training_api, 0.45, marks=pytest.mark.training_api)],
)
def test_each_follows_its_twin_or_is_refused(route, most_refused, tmp_path):
    refused, wrong = [], []
    for seed in SEEDS:
        task, folder = random_models.draw(seed), tmp_path / str(seed)
        folder.mkdir()
        try:
            exported = route(task, seed, folder)
        except l2norm.L2NormError as error:
            refused.append(seed)
            print(f"seed {seed} is refused: {error}")
            continue
        if found := list(differences(task, *exported)):
            wrong.append(seed)
            print(f"seed {seed} is wrong: {found}", task.loss_name, task.model)
    assert not wrong
    assert len(refused) <= most_refused * len(SEEDS)
