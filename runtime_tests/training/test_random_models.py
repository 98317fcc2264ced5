"""Random small models on both routes: each follows its PyTorch twin, or is refused.

A model whose step rejects one of the batches counts as refused.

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
    kind = [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.Adam]
    # SGD would diverge on the gradients of large activations.
    optimizer = partial(kind[min(seed % 4, 2)], lr=RATE)
    x, targets = task.batches[0]
    l2norm.training.export_step(
        task.model,
        x,
        folder,
        loss=task.loss,
        optimizer=optimizer(task.model.parameters()),
        targets=targets,
        dynamic_axes={"input_0": task.axes, "target_0": {0: "batch"}},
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
    """The first gradients, every loss, and what was learned. `noise` stands for other rounding."""
    model, results = copy.deepcopy(task.model), {"losses": []}
    update = optimizer(model.parameters())
    for layer in model if noise else ():
        layer.register_forward_hook(lambda _, x, y: y * (1 - noise * torch.rand_like(y)))
    for x, targets in task.batches:
        gradients = gradients_of(model, loss := task.loss(model(x), targets))
        results = {**copy.deepcopy(gradients), **results}
        results["losses"].append(loss.item())
        update.step()
    results |= learned(task, {name: w.numpy() for name, w in model.state_dict().items()})
    results["outputs"] = model.eval()(task.batches[1][0]).detach().numpy()
    return results


def learned(task, state):
    before = task.model.state_dict()
    return {f"change of {name}": np.subtract(state[name], w.numpy()) for name, w in before.items()}


def differences(task, open_trainer, optimizer):
    actual, trainer = open_trainer().gradients(*task.batches[0]), open_trainer()
    actual["losses"] = [trainer.step(*batch) for batch in task.batches]
    expected, *shaken = (twin_results(task, optimizer, noise) for noise in (0, 3e-7, 3e-7, 3e-7))
    if isinstance(trainer, l2norm.training.Trainer):
        actual |= learned(task, trainer.state)
        (actual["outputs"],) = trainer.predict(task.batches[1][0])
    # What may be off in any case: for a gradient, a share of the largest, and a weight's rounding.
    gradients = [name for name, _ in task.model.named_parameters() if name in expected]
    floors = dict.fromkeys(
        gradients, 1e-5 * max(np.abs(expected[name]).max() for name in gradients)
    )
    floors |= {"losses": 1e-7, "outputs": 1e-6}
    for name, weight in task.model.state_dict().items():
        floors[f"change of {name}"] = 5e-7 * max(weight.abs().max().item(), 1)
    for name in {*gradients, *actual}:
        value = expected[name]
        own_error = max(np.abs(np.subtract(other[name], value)).max() for other in shaken)
        allowed = 1e-4 * np.abs(value).max() + floors[name] + 10 * own_error
        if not (error := np.abs(np.subtract(actual.get(name, 0), value)).max()) <= allowed:
            yield f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


@pytest.mark.parametrize(
    ("route", "most_refused"),
    [(step_graph, 0.1), pytest.param(training_api, 0.45, marks=pytest.mark.training_api)],
)
def test_each_follows_its_twin_or_is_refused(route, most_refused, tmp_path):
    refused, wrong = [], []
    for seed in SEEDS:
        task, folder = random_models.draw(seed, route is step_graph), tmp_path / str(seed)
        folder.mkdir()
        try:
            found = list(differences(task, *route(task, seed, folder)))
        except l2norm.L2NormError as error:
            refused.append(seed)
            print(f"seed {seed} is refused: {error}")
            continue
        if found:
            wrong.append(seed)
            print(f"seed {seed} is wrong: {found}", task.loss_name, task.model)
    assert not wrong
    assert len(refused) <= most_refused * len(SEEDS)
