"""Drives an exported training step on ONNX Runtime. Needs no PyTorch.

No graph writes over its inputs. Their results enter the state only once the last has succeeded.
"""

import os
from collections.abc import MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from l2norm.errors import L2NormError
from l2norm.graph import from_proto, fuse_model, save_model
from l2norm.training import step_format
from l2norm.training.constants import make_constant
from l2norm.training.sessions import Graph
from l2norm.training.state import NOTHING_HELD, State
from l2norm.training.state_files import Arrays
from l2norm.training.step_format import GRADIENT, HELD, HELD_BATCHES, LOSS, NEXT


def _under(prefix: str, arrays: Arrays, new_prefix: str = "") -> Arrays:
    named = ((name, x) for name, x in arrays.items() if name.startswith(prefix))
    return {new_prefix + name.removeprefix(prefix): x for name, x in named}


class Trainer:
    """Trains what `export_step` wrote to `directory`, from the start or from a `checkpoint`.

    Other arguments go to `l2norm.ort.session`. A call that raises leaves the trainer as it was.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        checkpoint: str | os.PathLike[str] | None = None,
        **session_arguments: Any,
    ) -> None:
        folder = Path(directory)
        self._state = State(folder)
        if checkpoint is not None:
            self.load(checkpoint)

        def graph(name: str) -> Graph:
            return Graph(folder / name, self._state, session_arguments)

        is_split = self._state.version > 1
        has_loss = is_split and (folder / step_format.LOSS_MODEL).exists()
        self._gradient = graph(step_format.GRADIENT_MODEL if is_split else step_format.STEP_MODEL_1)
        self._sum = graph(step_format.SUM_MODEL) if is_split else None
        self._update = graph(step_format.UPDATE_MODEL) if is_split else None
        self._loss = graph(step_format.LOSS_MODEL) if has_loss else None
        self._eval = graph(step_format.EVAL_MODEL)
        self._eval_file = (folder / step_format.EVAL_MODEL).read_bytes()

    @property
    def state(self) -> MutableMapping[str, np.ndarray]:
        """Parameters and buffers under their PyTorch names, and the optimizer's tensors.

        Frozen weights are read-only. A later step does not change an array taken from here.
        """
        return self._state

    @property
    def steps(self) -> int:
        """How many updates have been made since the export."""
        return int(self._state[step_format.STEPS])

    @property
    def learning_rates(self) -> np.ndarray:
        """One for each of the optimizer's parameter groups. Assign one number to set them all."""
        return self._state[step_format.LEARNING_RATES]

    @learning_rates.setter
    def learning_rates(self, rates: ArrayLike) -> None:
        self.learning_rates[...] = rates

    def step(self, *batch: ArrayLike) -> float:
        """Update the state from the model's inputs, then the targets. Returns the loss before.

        The update takes the mean of this batch's gradients and those that `accumulate` has kept.
        """
        loss, changed, gradients = self._first_half(batch)
        if self._update:
            changed |= _under(NEXT, self._update.run(self._tensors() | changed | gradients))
        self._state.changing.update(changed)
        self._state.held = NOTHING_HELD
        return loss

    def accumulate(self, *batch: ArrayLike) -> float:
        """Return the batch's loss, and keep its gradients for the next `step`."""
        if not self._sum:
            raise L2NormError("a folder of format 1 cannot accumulate: export the step again")
        loss, changed, gradients = self._first_half(batch)
        count = np.array(self._state.held[HELD_BATCHES] + 1)
        self._state.held = {HELD_BATCHES: count, **_under(GRADIENT, gradients, HELD)}
        self._state.changing.update(changed)
        return loss

    def _first_half(self, batch: Sequence[ArrayLike]) -> tuple[float, Arrays, Arrays]:
        """The loss, what the batch changes in the state, and its gradients plus those held."""
        results = self._gradient.run(self._tensors(), batch)
        if not np.isfinite(loss := results[LOSS].item()):
            raise L2NormError(f"the loss is not finite ({loss}), so this batch was not used")
        for name, gradient in _under(GRADIENT, results).items():
            if not np.isfinite(gradient).all():
                raise L2NormError(
                    f"the gradient of {name!r} is not finite, so this batch was not used"
                )
        gradients = _under(GRADIENT, results, GRADIENT)
        if self._sum and self._state.held[HELD_BATCHES]:
            gradients = _under(NEXT, self._sum.run(gradients | self._state.held))
        return loss, _under(NEXT, results), gradients

    def _tensors(self) -> Arrays:
        return self._state.changing | self._state.held

    def gradients(self, *batch: ArrayLike) -> dict[str, np.ndarray]:
        """Each trained parameter's gradient on this batch, unclipped. Changes nothing."""
        return _under(GRADIENT, self._gradient.run(self._tensors(), batch))

    def evaluate(self, *batch: ArrayLike) -> float:
        """The batch's loss in evaluation mode. Changes nothing."""
        if not self._loss:
            raise L2NormError(
                f"the folder has no {step_format.LOSS_MODEL}: it is of format 1, or the export's "
                "report said why the loss cannot be had in evaluation mode"
            )
        return self._loss.run(self._tensors(), batch)[LOSS].item()

    def predict(self, *inputs: ArrayLike) -> list[np.ndarray]:
        """The outputs of the model in evaluation mode, with the weights as they are now."""
        return list(self._eval.run(self._tensors(), inputs).values())

    def save(self, checkpoint: str | os.PathLike[str]) -> None:
        """Write what training changes. An earlier file there stays whole until the new one is."""
        self._state.save(Path(checkpoint))

    def load(self, checkpoint: str | os.PathLike[str]) -> None:
        """Take up what `save` wrote for the same model and optimizer."""
        self._state.load(Path(checkpoint))

    def export_for_inference(self, path: str | os.PathLike[str]) -> None:
        """Write the model in evaluation mode, with the weights as they are now, as an ONNX file."""
        model = from_proto(onnx.load_model_from_string(self._eval_file))
        make_constant(model, {name: ir.tensor(x, name=name) for name, x in self._state.items()})
        fuse_model(model)  # Whether a cosine's node pays depends on which of its sides is constant.
        model.metadata_props.pop(step_format.FINGERPRINT, None)
        save_model(model, path)
