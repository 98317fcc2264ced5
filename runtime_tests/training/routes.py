"""ONNX Runtime's training API behind `Trainer`'s methods, so that one test serves both routes."""

import functools
import itertools

import numpy as np
import onnxruntime
import torch

import l2norm


class ApiTrainer:
    def __init__(self, directory, checkpoint=None, suffix=".onnx", prefix="", learning_rate=0.01):
        from onnxruntime.training import api

        def path(name):
            return directory / f"{prefix}{name}_model{suffix}"

        self.state = api.CheckpointState.load_checkpoint(
            checkpoint or directory / f"{prefix}checkpoint"
        )
        options = l2norm.ort.register(onnxruntime.SessionOptions())
        self.module = api.Module(path("training"), self.state, path("eval"), "cpu", options)
        self._optimizer_path, self._learning_rate = path("optimizer"), learning_rate

    @functools.cached_property
    def optimizer(self):
        """Made late: setting the rate crashes while a nominal checkpoint has no values."""
        from onnxruntime.training import api

        optimizer = api.Optimizer(self._optimizer_path, self.module)
        optimizer.set_learning_rate(self._learning_rate)
        return optimizer

    def _backward(self, batch):
        self.module.lazy_reset_grad()
        return self.module.train()(*map(np.asarray, batch))

    def step(self, *batch):
        loss = self._backward(batch)
        self.optimizer.step()
        return loss.item()

    def gradients(self, *batch):
        self._backward(batch)
        parameters = self.state.parameters
        return {name: value.grad.copy() for name, value in parameters if value.requires_grad}

    def evaluate(self, *batch):
        return self.module.eval()(*map(np.asarray, batch))

    def save(self, checkpoint):
        self.state.save_checkpoint(self.state, checkpoint, include_optimizer_state=True)

    def export_for_inference(self, path):
        self.module.export_model_for_inferencing(path, ["output"])


def onnxruntimes_adamw(parameters, rate=0.01):
    """It has no weight decay, and adds its epsilon before the bias correction."""
    optimizer, steps = torch.optim.Adam(parameters, lr=rate), itertools.count(1)
    optimizer.register_step_pre_hook(
        lambda *_: optimizer.param_groups[0].update(eps=1e-6 / (1 - 0.999 ** next(steps)) ** 0.5)
    )
    return optimizer


def export_trainable(model, x, path, **options):
    """The file, and the names of the parameters to train."""
    options = {"dynamic_shapes": ({0: "batch"},), "output_names": ["output"], **options}
    l2norm.export(model, (x,), path, trainable=True, **options)
    return path, [name for name, value in model.named_parameters() if value.requires_grad]


def export_summed(model, x, folder, **options):
    """A step that by default minimises the sum of the outputs, with SGD."""
    defaults = {"loss": torch.sum, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    return l2norm.training.export_step(model, x, folder, **{**defaults, **options})


def run_bare(path, **given):
    """A graph of a step's folder on the initial state, with neither `Trainer` nor our library."""
    session = onnxruntime.InferenceSession(path)
    with np.load(path.with_name("initial_state.npz")) as stored:
        given = {name.removeprefix("state/"): x for name, x in stored.items()} | given
    results = session.run(None, {x.name: np.asarray(given[x.name]) for x in session.get_inputs()})
    return {output.name: x for output, x in zip(session.get_outputs(), results, strict=True)}
