"""The gradient as each training route computes it: x and the scale are the parameters."""

import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

import l2norm
from runtime_tests.parity.backends import Backend
from runtime_tests.parity.backends.pytorch import normalizer


def _weighted_sum(case):
    """A module that takes dy, and whose output has the gradients dx and dscale."""
    import torch

    def ones(shape):
        return shape and torch.nn.Parameter(torch.tensor(np.ones(shape, case.dtype)))

    class WeightedSum(torch.nn.Module):
        def forward(self, dy):
            return (normalizer(case)(self.x, self.scale) * dy).sum()

    model = WeightedSum()
    model.x, model.scale = ones(case.shape), ones(case.scale_shape)
    return model, model.x.detach().clone()


class StepGraph(Backend):
    name = "Training, step graph"
    types = ("float32", "float64")
    directions = ("gradient",)
    case_count = 2

    def open(self, model, dy, folder):
        """The trainer, and where its parameters are set."""
        import torch

        optimizer = torch.optim.SGD(model.parameters())
        l2norm.training.export_step(model, dy, folder, loss=torch.sum, optimizer=optimizer)
        trainer = l2norm.training.Trainer(folder)
        return trainer, trainer.state

    def gradient(self, case):
        with tempfile.TemporaryDirectory() as folder:
            trainer, parameters = self.open(*_weighted_sum(case), Path(folder))

        def run(dy, x, scale):
            parameters["x"] = x
            if scale is not None:
                parameters["scale"] = scale
            gradients = trainer.gradients(dy)
            return gradients["x"], gradients.get("scale")

        return run


class TrainingApi(StepGraph):
    name = "Training, ONNX Runtime's API"
    types = ("float32",)
    case_count = 6
    markers = ("training_api",)

    def unavailable(self):
        if not any(metadata.distributions(name="onnxruntime-training-cpu")):
            return "it needs the training environment"

    def open(self, model, dy, folder):
        from runtime_tests.training.routes import ApiTrainer, export_trainable

        exported = export_trainable(model, dy, folder / "model.onnx", dynamic_shapes=None)
        l2norm.training.generate_artifacts(*exported, artifact_directory=folder)
        trainer = ApiTrainer(folder)
        return trainer, trainer.state.parameters


BACKENDS = [StepGraph(), TrainingApi()]
