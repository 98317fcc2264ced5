"""A model and its loss as functions of named tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor, nn
from torch.func import functional_call

from l2norm.errors import L2NormError
from l2norm.exporter.python_state import Snapshot
from l2norm.torch.internals import gradient_hooks, tree_leaves
from l2norm.training.step.signature import Tensors


def _weights(module: nn.Module) -> Tensors:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _public(path: str) -> str:
    """The model's weights keep their PyTorch names. A loss may have some too."""
    owner, name = path.split(".", 1)
    return name if owner == "model" else f"loss/{name}"


def _like(weight: Tensor, value: Tensor) -> Tensor:
    """The value, which autograd now treats as it does the weight."""
    value.requires_grad_(weight.requires_grad)
    if weight.requires_grad:
        for hook in gradient_hooks(weight).values():
            value.register_hook(hook)
    return value


class Objective(nn.Module):
    def __init__(
        self, model: nn.Module, loss: Callable[..., Tensor], inputs: list[str], targets: list[str]
    ) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.input_names, self._targets = inputs, targets
        self.batch_names = inputs + targets
        self._weight_names = frozenset(self.weights())

    def forward(self, batch: Tensors, mode: AbstractContextManager[object]) -> Tensor:
        with mode:
            outputs = self.model(*(batch[name] for name in self.input_names))
            loss = self.loss(outputs, *(batch[name] for name in self._targets))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise L2NormError("the loss must be a tensor that holds one number")
        return loss

    __call__ = forward  # Hooks on every module must not run for this one, which is not the user's.

    def snapshot(self) -> Snapshot:
        weights = {name: w for name, w in self.weights().items() if name in self._weight_names}
        hooks = {f"the hooks of {name}": gradient_hooks(w) for name, w in weights.items()}
        return Snapshot({"model": self.model, "loss": self.loss, **hooks}, weights.values())

    def restored(self) -> AbstractContextManager[None]:
        """Whatever a run changes in Python is undone."""
        return self.snapshot().restored()

    def weights(self) -> Tensors:
        return {_public(path): tensor for path, tensor in _weights(self).items()}

    def model_weights(self) -> Tensors:
        return _weights(self.model)

    def parameters_by_name(self) -> Tensors:
        return {_public(path): parameter for path, parameter in self.named_parameters()}

    def weights_among(self, tensors: Tensors) -> Tensors:
        """Ready for the model, which may change them in place, as batch normalisation does."""
        return {name: _like(weight, tensors[name]) for name, weight in self.weights().items()}

    def loss_of(
        self, tensors: Tensors, weights: Tensors, mode: AbstractContextManager[object]
    ) -> Tensor:
        """The loss on the batch in `tensors`. `weights` takes up the buffers that are replaced."""
        by_path = {path: weights[_public(path)] for path in _weights(self)}
        batch = {name: tensors[name] for name in self.batch_names}
        loss = functional_call(self, by_path, (batch, mode))
        weights.update((_public(path), tensor) for path, tensor in by_path.items())
        return loss

    def outputs_of(
        self, tensors: Tensors, weights: Tensors, mode: AbstractContextManager[object]
    ) -> list[Tensor]:
        inputs = tuple(tensors[name] for name in self.input_names)
        with mode:
            outputs = tree_leaves(functional_call(self.model, weights, inputs))
        return [output for output in outputs if isinstance(output, Tensor)]
