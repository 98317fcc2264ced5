"""Both routes beside a PyTorch twin: gradients, 200 steps, resuming, and the trained model."""

import copy
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import l2norm
from l2norm import spec
from runtime_tests.training import models
from runtime_tests.training.routes import ApiTrainer, export_trainable, onnxruntimes_adamw


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-6)


def step_graph(model, x, labels, folder):
    optimizer = adamw(model.parameters())
    l2norm.training.export_step(
        model, x, folder, loss=F.cross_entropy, optimizer=optimizer, targets=labels
    )
    return partial(l2norm.training.Trainer, folder), folder / "gradient_model.onnx"


def training_api(model, x, labels, folder, suffix=".onnx"):
    from onnxruntime.training.artifacts import LossType, OptimType

    shared = folder.parent / type(model).__name__  # One export serves both formats.
    if not (shared / "checkpoint").exists():
        l2norm.training.generate_artifacts(
            *export_trainable(model, x, folder / "model.onnx"),
            loss=LossType.CrossEntropyLoss,
            optimizer=OptimType.AdamW,
            artifact_directory=shared,
            ort_format=True,
        )
    return partial(ApiTrainer, shared, suffix=suffix), shared / "training_model.onnx"


ort_format = partial(training_api, suffix=".ort")

ROUTES = [
    pytest.param(step_graph, id="step graph"),
    pytest.param(training_api, id="training API", marks=pytest.mark.training_api),
    pytest.param(ort_format, id="ort format", marks=pytest.mark.training_api),
]


@pytest.mark.parametrize("network", models.NETWORKS)
@pytest.mark.parametrize("route", ROUTES)
def test_training_follows_pytorch(route, network, tmp_path):
    twin, data = models.build(network), list(models.batches(network, 200))
    open_trainer, graph = route(twin, *data[0], tmp_path)

    operators = models.operators_in(graph)
    assert operators[spec.FORWARD] + operators[spec.SCALED_FORWARD] == network.sites
    assert operators[spec.GRADIENT] + operators[spec.SCALED_GRADIENT] == network.sites
    assert operators[spec.SCALED_GRADIENT] == network.scaled_sites

    (x, labels), probe = data[1], copy.deepcopy(twin)
    loss = F.cross_entropy(probe(x), labels)
    models.assert_pytorchs_gradients(open_trainer(), (x, labels), probe, loss)

    trainer = open_trainer()
    if route is step_graph:
        for shift in models.CLASSES, -models.CLASSES:
            with pytest.raises(l2norm.L2NormError, match="cannot run this batch"):
                trainer.step(x, labels + shift)
    losses = [trainer.step(*batch) for batch in data[:100]]
    trainer.save(tmp_path / "halfway")
    losses += [trainer.step(*batch) for batch in data[100:]]
    optimizer = (adamw if route is step_graph else onnxruntimes_adamw)(twin.parameters())
    expected = models.train_twin(twin, optimizer, data)
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-5)
    assert np.mean(losses[-20:]) < 0.7 * np.mean(losses[:20])

    resumed = open_trainer(tmp_path / "halfway")
    assert [resumed.step(*batch) for batch in data[100:]] == losses[100:]

    if route is ort_format:
        return  # ONNX Runtime cannot write an ONNX model from its own format.
    resumed.export_for_inference(tmp_path / "trained.onnx")
    # The training API keeps a biased running variance, where PyTorch's is unbiased.
    is_biased = route is training_api and network is models.Convolutional
    for session in l2norm.ort.session, onnxruntime.InferenceSession:
        served = session(tmp_path / "trained.onnx")
        (logits,) = served.run(None, {served.get_inputs()[0].name: x.numpy()})
        np.testing.assert_allclose(
            logits, twin.eval()(x).detach(), atol=0.02 if is_biased else 1e-3
        )
