"""Inputs to run an ONNX model on: generated, or read from an .npz file."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.graph.nodes import MOVES
from l2norm.implied_sizes import implied_sizes

Feeds = dict[str, np.ndarray]

DEFAULT_BATCH = 2
DEFAULT_SIZE = 32
MAX_GENERATED_ELEMENTS = 2**28


def required_inputs(model: ir.Model) -> dict[str, ir.Value]:
    """The graph's inputs that have no default value."""
    return {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}


def in_order_of(names: list[str], values: Mapping[str, Any]) -> list[Any]:
    """Matched by name or, since exporters choose names freely, by position."""
    return [values[name] for name in names] if set(names) == set(values) else list(values.values())


def model_inputs(
    model: ir.Model,
    file: Path | None = None,
    sizes: Sequence[str] = (),
    *,
    original: ir.Model | None = None,
    batch: int = DEFAULT_BATCH,
) -> Feeds:
    """The arrays of `file`, or else seeded random ones, in shapes that `original` takes too.

    Each of `sizes` is NAME=SIZE for a dynamic dimension, or INPUT=2x3x224 for a whole input.
    """
    if file and sizes:
        raise L2NormError("sizes are for generated inputs: give either those or a file of inputs")
    if file:
        return _load(model, file)
    inputs = required_inputs(model)
    theirs = in_order_of(list(inputs), required_inputs(original or model))
    twins = list(zip(inputs.values(), theirs, strict=True))
    chosen = _parse_sizes(sizes, [value for pair in twins for value in pair])
    shapes, generator = _shapes(twins, chosen, batch), np.random.default_rng(0)
    return {
        name: _generate(value, shape, generator)
        for (name, value), shape in zip(inputs.items(), shapes, strict=True)
    }


def generate(value: ir.Value) -> np.ndarray:
    """A seeded random array of the value's declared type and shape."""
    (shape,) = _shapes([[value]], {}, DEFAULT_BATCH)
    return _generate(value, shape, np.random.default_rng(0))


def is_fixed(size: int | ir.SymbolicDim) -> bool:
    """Some exporters write a variable size as -1."""
    return isinstance(size, int) and size >= 0


def cannot_run(model: Path, cause: Exception, file: Path | None) -> L2NormError:
    hint = " If the generated inputs do not suit it, give --size NAME=N or --inputs FILE.npz."
    return L2NormError(f"cannot run {str(model)!r}: {cause}{'' if file else hint}")


def _parse_sizes(sizes: Sequence[str], values: Sequence[ir.Value]) -> dict[str, list[int]]:
    inputs = dict.fromkeys(value.name for value in values)
    dimensions = {
        dimension.value
        for value in values
        for dimension in value.shape or ()
        if isinstance(dimension, ir.SymbolicDim) and dimension.value
    }
    chosen = {}
    for text in sizes:
        name, _, numbers = text.rpartition("=")
        if not name or not all(number.isdecimal() for number in numbers.split("x")):
            raise L2NormError(f"the size {text!r} is neither NAME=SIZE nor INPUT=2x3x224")
        chosen[name] = [int(number) for number in numbers.split("x")]
        if name not in inputs and not (name in dimensions and len(chosen[name]) == 1):
            raise L2NormError(
                f"the size {text!r} fits none of the model's inputs {list(inputs)} "
                f"and dynamic dimensions {sorted(dimensions)}"
            )
    return chosen


def _shapes(
    inputs: Sequence[Sequence[ir.Value]], chosen: Mapping[str, list[int]], batch: int
) -> list[list[int]]:
    """A shape for each input, which is given as each model declares it. One name has one size."""
    declared = [_axes(twins, chosen) for twins in inputs]
    by_name = {name: sizes[0] for name, sizes in chosen.items()}

    def size(names: list[str], otherwise: int) -> int:
        found = next((by_name[name] for name in names if name in by_name), otherwise)
        by_name.update(dict.fromkeys(names, found))
        return found

    for names, required in (axis for axes in declared for axis in axes):
        if required is not None:
            size(names, required)
    return [
        [
            size(names, (DEFAULT_SIZE if axis else batch) if required is None else required)
            for axis, (names, required) in enumerate(axes)
        ]
        for axes in declared
    ]


def _axes(
    twins: Sequence[ir.Value], chosen: Mapping[str, list[int]]
) -> list[tuple[list[str], int | None]]:
    """Each axis's names, and the size that the user, a declaration or a weight gives it."""
    for value in twins:
        if value.name and value.name in chosen:
            return [([], size) for size in chosen[value.name]]
    shapes = [value.shape for value in twins if value.shape is not None]
    if not shapes:
        name = twins[0].name
        raise L2NormError(f"the input {name!r} has no shape: give it as {name}=2x3")
    implied = {axis: size for value in twins for axis, size in implied_sizes(value).items()}
    alike = (shape for shape in shapes if len(shape) == len(shapes[0]))
    return [
        (
            [size.value for size in sizes if isinstance(size, ir.SymbolicDim) and size.value],
            next(filter(is_fixed, sizes), implied.get(axis)),
        )
        for axis, sizes in enumerate(zip(*alike, strict=True))
    ]


def _generate(value: ir.Value, shape: list[int], generator: np.random.Generator) -> np.ndarray:
    dtype = value.dtype
    if not isinstance(value.type, ir.TensorType) or dtype is None or dtype.is_string():
        raise L2NormError(f"cannot generate the input {value.name!r}: give it in an .npz file")
    if math.prod(shape) > MAX_GENERATED_ELEMENTS:
        raise L2NormError(
            f"the input {value.name!r} of shape {shape} is over the limit of "
            f"{MAX_GENERATED_ELEMENTS:,} generated elements: give it in an .npz file"
        )
    if "mask" in str(value.name).lower():
        return _padding_mask(shape).astype(dtype.numpy())
    if not shape and not dtype.is_floating_point():
        return np.ones(shape, dtype.numpy())
    if dtype.is_floating_point():
        return np.asarray(generator.standard_normal(shape, np.float32), dtype.numpy())
    count = min(_index_limits(value), default=256 if dtype == ir.DataType.UINT8 else 2)
    return generator.integers(count, size=shape).astype(dtype.numpy())


def _padding_mask(shape: list[int]) -> np.ndarray:
    """Each row ends in zeros, and keeps a one: either may mean masked. Their lengths differ."""
    axis = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    if axis is None:
        return np.ones(shape, bool)
    positions, length = np.indices(shape, sparse=True), shape[axis]
    quarters = 3 - positions[0] % 3 if axis else 3
    return np.broadcast_to(positions[axis] < np.maximum(length * quarters // 4, 1), shape).copy()


def _index_limits(value: ir.Value) -> list[int]:
    """The lengths of the tables that this integer tensor looks things up in."""
    limits, pending = [], [value]
    while pending:
        for node, position in pending.pop().uses():
            table = node.inputs[0]
            if node.op_type in MOVES and position == 0:
                pending.append(node.outputs[0])
            elif node.op_type == "Gather" and position == 1 and table and table.shape:
                limits.append(table.shape[node.attributes.get_int("axis", 0)])
    return [limit for limit in limits if isinstance(limit, int)]


def _load(model: ir.Model, file: Path) -> Feeds:
    inputs = required_inputs(model)
    try:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not an .npz file" if file.exists() else "it does not exist")
        with np.load(file, allow_pickle=False) as archive:
            if missing := [name for name in inputs if name not in archive]:
                raise ValueError(f"it holds {archive.files}, and the model needs {missing}")
            return {name: _checked(archive[name], value) for name, value in inputs.items()}
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise L2NormError(f"cannot take inputs from {str(file)!r}: {error}") from error


def _checked(array: np.ndarray, value: ir.Value) -> np.ndarray:
    if value.shape is not None and not (
        len(value.shape) == array.ndim
        and all(
            not isinstance(wanted, int) or wanted in (size, -1)
            for wanted, size in zip(value.shape, array.shape, strict=True)
        )
    ):
        raise ValueError(f"{value.name!r} has shape {list(array.shape)}, not {value.shape}")
    if value.dtype is None or value.dtype.is_string():
        return array
    dtype = value.dtype.numpy()
    if array.dtype.kind == "V" and array.itemsize == dtype.itemsize:
        return array.view(dtype)  # NumPy saves bfloat16 as raw bytes.
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"{value.name!r} has type {array.dtype}, not {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    rounds = value.dtype.is_floating_point()
    if not np.all(np.isinf(converted) == np.isinf(array) if rounds else converted == array):
        raise ValueError(f"{value.name!r} holds {array.dtype} values that {dtype} cannot")
    return converted
