"""A model as the back ends get it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.graph import load_model, save_model
from l2norm.inputs import Feeds, required_inputs
from l2norm.verify.backends import Backend


@dataclass(frozen=True)
class Runnable:
    """A file whose inputs and outputs NumPy can hold."""

    path: Path
    input_types: dict[str, Any]
    output_names: list[str]

    @classmethod
    def read(cls, path: Path, scratch: Path) -> "Runnable":
        model = load_model(path)
        # ONNX Runtime picks the format by the suffix, and takes only names in UTF-8.
        opens = path.suffix.lower() != ".ort" and str(path).isprintable()
        as_it_is = opens and not _bfloat16_ends(model)
        return cls._at(path, model) if as_it_is else cls.write(model, scratch)

    @classmethod
    def write(cls, model: ir.Model, scratch: Path) -> "Runnable":
        """Consumes the model."""
        _widen_ends(model)
        path = Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
        save_model(model, path)
        return cls._at(path, model)

    @classmethod
    def _at(cls, path: Path, model: ir.Model) -> "Runnable":
        inputs = required_inputs(model).items()
        types = {name: value.dtype.numpy() if value.dtype else None for name, value in inputs}
        return cls(path, types, [str(value.name) for value in model.graph.outputs])

    def run(self, backend: Backend, cases: list[Feeds]) -> list[dict[str, list[np.ndarray]]]:
        """For each case, each output's numeric tensors: one, or a sequence's several."""
        cases = [self.fit(feeds) for feeds in cases]
        run = backend(self.path, cases[0])
        return [
            dict(zip(self.output_names, map(numeric_arrays, run(feeds)), strict=True))
            for feeds in cases
        ]

    def fit(self, feeds: Feeds) -> Feeds:
        arrays = in_order_of(list(self.input_types), feeds)
        return {
            name: np.asarray(array, dtype)
            for (name, dtype), array in zip(self.input_types.items(), arrays, strict=True)
        }


def in_order_of(names: list[str], values: dict[str, Any]) -> list[Any]:
    """Matched by name or, since exporters choose names freely, by position."""
    return [values[name] for name in names] if set(names) == set(values) else list(values.values())


def numeric_arrays(output: Any) -> list[np.ndarray]:
    if isinstance(output, list | dict):
        parts = output.values() if isinstance(output, dict) else output
        return [array for part in parts for array in numeric_arrays(part)]
    array = np.asarray(output)
    if array.dtype.kind in "OSU":  # Text is compared by its characters.
        array = np.frombuffer(repr(array.tolist()).encode(), np.uint8)
    return [array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)]


def _bfloat16_ends(model: ir.Model) -> bool:
    ends = (*required_inputs(model).values(), *model.graph.outputs)
    return any(value.dtype == ir.DataType.BFLOAT16 for value in ends)


def _widen_ends(model: ir.Model) -> None:
    """Make bfloat16 inputs and outputs float32, which ONNX Runtime's Python API can pass."""
    graph = model.graph
    for value in required_inputs(model).values():
        if value.dtype == ir.DataType.BFLOAT16:
            cast = ir.node("Cast", [None], {"to": value.dtype.value})
            value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
            cast.replace_input_with(0, value)
            cast.outputs[0].type, value.type = value.type, ir.TensorType(ir.DataType.FLOAT)
            graph.append(cast)
    for position, value in enumerate(list(graph.outputs)):
        if value.dtype == ir.DataType.BFLOAT16:
            wide = ir.val(value.name, ir.DataType.FLOAT, value.shape)
            value.name = f"{value.name}_bfloat16"
            graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT.value}, outputs=[wide]))
            graph.outputs[position] = wide
    graph.sort()
    ir.passes.common.NameFixPass()(model)
