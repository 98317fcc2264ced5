"""A model as the back ends get it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.graph import load_model, save_model
from l2norm.inputs import Feeds, in_order_of, required_inputs
from l2norm.verify.backends import Backend
from l2norm.verify.widening import BFLOAT16, types_in, widen, widen_ends

Outputs = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Runnable:
    """A file whose inputs and outputs NumPy can hold."""

    path: Path
    input_types: dict[str, Any]
    output_names: list[str]
    holds_bfloat16: bool

    @classmethod
    def of(cls, model: ir.Model, path: Path, scratch: Path) -> "Runnable":
        """The file from which the model was loaded or, if that will not do, a copy."""
        # ONNX Runtime picks the format by the suffix, and takes only names in UTF-8.
        opens = path.suffix.lower() != ".ort" and str(path).isprintable()
        ends = (*required_inputs(model).values(), *model.graph.outputs)
        as_it_is = opens and all(value.dtype != BFLOAT16 for value in ends)
        return cls._at(path, model) if as_it_is else cls.write(load_model(path), scratch)

    @classmethod
    def write(cls, model: ir.Model, scratch: Path) -> "Runnable":
        """Consumes the model."""
        widen_ends(model)
        path = Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
        save_model(model, path)
        return cls._at(path, model)

    @classmethod
    def _at(cls, path: Path, model: ir.Model) -> "Runnable":
        inputs = required_inputs(model).items()
        types = {name: value.dtype.numpy() if value.dtype else None for name, value in inputs}
        names = [str(value.name) for value in model.graph.outputs]
        return cls(path, types, names, BFLOAT16 in types_in(model))

    def open(self, backend: Backend, example: Feeds) -> Callable[[Feeds], Outputs]:
        """A function that gives each output's numeric tensors: one, or a sequence's several."""
        run = backend(self.path, self.fit(example))
        return lambda feeds: dict(
            zip(self.output_names, map(numeric_arrays, run(self.fit(feeds))), strict=True)
        )

    def widened(self, scratch: Path) -> "Runnable":
        """In float32 where it was in bfloat16, for which ONNX Runtime has few kernels."""
        return self.write(widen(load_model(self.path), [BFLOAT16]), scratch)

    def fit(self, feeds: Feeds) -> Feeds:
        arrays = in_order_of(list(self.input_types), feeds)
        return {
            name: np.asarray(array, dtype)
            for (name, dtype), array in zip(self.input_types.items(), arrays, strict=True)
        }


def numeric_arrays(output: Any) -> list[np.ndarray]:
    if isinstance(output, dict):
        output = [np.array(list(output)), np.array(list(output.values()))]
    if isinstance(output, list):
        return [array for part in output for array in numeric_arrays(part)]
    array = np.asarray(output)
    if array.dtype.kind in "OSU":  # Text is compared by its characters.
        array = np.frombuffer(repr(array.tolist()).encode(), np.uint8)
    return [array]
