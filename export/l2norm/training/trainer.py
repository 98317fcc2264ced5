"""Drives an exported training step on ONNX Runtime. Needs no PyTorch."""

import functools
import os
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from l2norm import ort
from l2norm.errors import L2NormError, needs_extra
from l2norm.graph import load_model, save_model
from l2norm.training import step_format

if TYPE_CHECKING:
    import onnxruntime

Arrays = dict[str, np.ndarray]


class _State(UserDict[str, np.ndarray]):
    """Notes the arrays that a caller has read or set, since a step must not write over those."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.shared: set[str] = set()
        super().__init__(arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.data[name]
        self.shared.add(name)
        return array

    def __setitem__(self, name: str, array: np.ndarray) -> None:
        self.shared.add(name)
        self.data[name] = array

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise L2NormError(f"ONNX Runtime cannot run this batch: {error}") from error


def _session(
    path: Path, sess_options: "onnxruntime.SessionOptions | None" = None, **arguments: Any
) -> "onnxruntime.InferenceSession":
    """With no memory pattern, whose one block would come on top of what the first step took."""
    with needs_extra("cpu"):
        import onnxruntime

    options = sess_options or onnxruntime.SessionOptions()
    callers, options.enable_mem_pattern = options.enable_mem_pattern, False
    try:
        return ort.session(path, options, **arguments)
    finally:
        options.enable_mem_pattern = callers


class _Graph:
    """A session whose inputs are a batch, then part of the state."""

    def __init__(self, path: Path, state: Arrays, options: dict[str, Any]) -> None:
        model = load_model(path)
        inputs = {str(value.name): value for value in model.graph.inputs}
        self.batch = {
            name: ir.Value(name=name, type=value.type, shape=value.shape)
            for name, value in inputs.items()
            if name not in state
        }
        self.state = [name for name in inputs if name in state]
        self.outputs = [str(value.name) for value in model.graph.outputs]
        self.is_in_place = step_format.IN_PLACE in model.metadata_props
        self.session = _session(path, **options)

    def feeds(self, batch: tuple[ArrayLike, ...]) -> Arrays:
        if len(batch) != len(self.batch):
            raise L2NormError(f"expected the arrays {list(self.batch)}, got {len(batch)}")
        sizes: dict[str, int] = {}
        return {
            name: _conform(np.asarray(given), value, sizes)
            for (name, value), given in zip(self.batch.items(), batch, strict=True)
        }

    def run(self, outputs: list[str], batch: tuple[ArrayLike, ...], state: Arrays) -> list[Any]:
        feeds = self.feeds(batch) | {name: state[name] for name in self.state}
        with _running():
            return self.session.run(outputs, feeds)


def _conform(array: np.ndarray, value: ir.Value, sizes: dict[str, int]) -> np.ndarray:
    """ONNX Runtime would broadcast one target over a batch, so named sizes are checked here."""
    assert value.dtype is not None
    assert value.shape is not None
    dtype = value.dtype.numpy()
    expected = tuple(
        dim if isinstance(dim, int) else sizes.setdefault(str(dim), size)
        for dim, size in zip(value.shape, array.shape, strict=False)
    )
    fits = array.ndim == value.shape.rank() and array.shape == expected
    if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
        known = "".join(f", {name} = {size}" for name, size in sizes.items())
        raise L2NormError(
            f"{value.name} must be {dtype}{value.shape}{known}; "
            f"got {array.dtype}{list(array.shape)}"
        )
    return array.astype(dtype, order="C", copy=False)


class Trainer:
    """Trains what `export_step` wrote to `directory`, from the start or from a `checkpoint`.

    Other arguments go to `l2norm.ort.session`. `state` holds the parameters and buffers under
    their PyTorch names, and the optimizer's tensors.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        checkpoint: str | os.PathLike[str] | None = None,
        **session_arguments: Any,
    ) -> None:
        self._directory = Path(directory)
        self._session_arguments = session_arguments
        self.state = step_format.read_state(self._directory / step_format.INITIAL_STATE)
        if checkpoint is not None:
            self.load(checkpoint)
        self._step = self._open(step_format.STEP_MODEL)
        self._updated = self._outputs_named(step_format.NEXT)
        self._binding = self._step.session.io_binding()
        self._binding.bind_output(step_format.LOSS)

    def _open(self, name: str) -> _Graph:
        return _Graph(self._directory / name, self._state.data, self._session_arguments)

    def _outputs_named(self, prefix: str) -> dict[str, str]:
        outputs = self._step.outputs
        return {name.removeprefix(prefix): name for name in outputs if name.startswith(prefix)}

    @functools.cached_property
    def _eval(self) -> _Graph:
        return self._open(step_format.EVAL_MODEL)

    @property
    def state(self) -> MutableMapping[str, np.ndarray]:
        """Every tensor by name. A later step does not change an array that was taken from here."""
        return self._state

    @state.setter
    def state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._state = _State(arrays)

    @property
    def steps(self) -> int:
        """How many steps have been taken since the export."""
        return int(self._state.data[step_format.STEPS])

    @property
    def learning_rates(self) -> np.ndarray:
        """One for each of the optimizer's parameter groups. Assign one number to set them all."""
        return self.state[step_format.LEARNING_RATES]

    @learning_rates.setter
    def learning_rates(self, rates: ArrayLike) -> None:
        self.learning_rates[...] = rates

    def step(self, *batch: ArrayLike) -> float:
        """Update the state from the model's inputs, then the targets. Returns the loss before."""
        if self._step.is_in_place:
            return self._step_in_place(self._step.feeds(batch))
        outputs = [step_format.LOSS, *self._updated.values()]
        loss, *updated = self._step.run(outputs, batch, self._state.data)
        self._state.data.update(zip(self._updated, updated, strict=True))
        return loss.item()

    def _step_in_place(self, feeds: Arrays) -> float:
        """The graph writes nothing until the batch has passed every node that could refuse it."""
        if missing := [name for name in self._step.state if name not in self._state.data]:
            raise L2NormError(f"the state lacks {missing[0]!r}")
        with _running():
            for name in self._state.shared.intersection(self._step.state):
                self._bind(name)
            self._state.shared.clear()
            for name, array in feeds.items():
                self._binding.bind_cpu_input(name, array)
            self._step.session.run_with_iobinding(self._binding)
        return self._binding.get_outputs_as_ortvaluevector()[0].numpy().item()

    def _bind(self, name: str) -> None:
        is_written = name in self._updated
        convert = np.array if is_written else np.asarray  # The first always copies.
        self._state.data[name] = array = convert(self._state.data[name], order="C")
        memory = "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
        self._binding.bind_input(name, *memory)
        if is_written:
            self._binding.bind_output(self._updated[name], *memory)

    def gradients(self, *batch: ArrayLike) -> dict[str, np.ndarray]:
        """Each trained parameter's gradient on this batch. Changes nothing."""
        outputs = self._outputs_named(step_format.GRADIENT)
        gradients = self._step.run(list(outputs.values()), batch, self._state.data)
        return dict(zip(outputs, gradients, strict=True))

    def predict(self, *inputs: ArrayLike) -> list[np.ndarray]:
        """The outputs of the model in evaluation mode, with the weights as they are now."""
        return self._eval.run(self._eval.outputs, inputs, self._state.data)

    def save(self, checkpoint: str | os.PathLike[str]) -> None:
        """Write the state. An earlier file there stays whole until the new one is."""
        step_format.write_state(self._state.data, Path(checkpoint))

    def load(self, checkpoint: str | os.PathLike[str]) -> None:
        """Take up a state that `save` wrote for the same model and optimizer."""
        state = step_format.read_state(Path(checkpoint))
        expected, found = (
            {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
            for arrays in (self._state.data, state)
        )
        for name in {**expected, **found}:
            if expected.get(name) != found.get(name):
                raise L2NormError(
                    f"{os.fspath(checkpoint)!r} is from another model or optimizer: its {name!r} "
                    f"is {found.get(name, 'absent')}, and here it is {expected.get(name, 'absent')}"
                )
        self.state = state

    def export_for_inference(self, path: str | os.PathLike[str]) -> None:
        """Write the model in evaluation mode, with the weights as they are now, as an ONNX file."""
        model = load_model(self._directory / step_format.EVAL_MODEL)
        for value in [value for value in model.graph.inputs if value.name in self.state]:
            model.graph.inputs.remove(value)
            if value.uses() or value.is_graph_output():
                value.const_value = ir.tensor(self._state.data[str(value.name)], name=value.name)
                model.graph.register_initializer(value)
        save_model(model, path)
