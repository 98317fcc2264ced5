"""Optimisation profiles, given as trtexec takes them."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from l2norm.errors import L2NormError

# Input name -> its shape, or its values for an input that holds a shape.
Shapes = Mapping[str, Sequence[int]]
# For each input of a network, its smallest, usual and largest shape.
Bounds = list[list[list[int]]]

_ENTRY = re.compile(r"('(?P<quoted>[^']+)'|(?P<name>[^,]+)):(?P<sizes>scalar|\d+(x\d+)*)(,|\Z)")
_MAX_SIZE = 2**63 - 1


def parse_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """Reads `ids:1x16,'pixels:0':1x3x224x224`."""
    shapes, position = {}, 0
    while position < len(text):
        if not (entry := _ENTRY.match(text, position)):
            raise L2NormError(f"the shapes {text!r} are not of the form NAME:1x3x224,NAME:1x16")
        sizes = re.findall(r"\d+", entry["sizes"])
        shapes[entry["quoted"] or entry["name"]] = tuple(map(int, sizes))
        position = entry.end()
    return shapes


def _matches(name: str, pattern: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(name, re.sub(r"([\[?])", r"[\1]", pattern))


def _look_up(shapes: Shapes, name: str) -> Sequence[int] | None:
    matching = (shape for pattern, shape in shapes.items() if _matches(name, pattern))
    return shapes.get(name, next(matching, None))


class Profile(NamedTuple):
    """The smallest, usual and largest shapes. The first and last default to the usual."""

    smallest: Shapes
    usual: Shapes
    largest: Shapes

    def bounds(self, inputs: Sequence[Any]) -> Bounds:
        names = [tensor.name for tensor in inputs]
        for pattern in (*self.smallest, *self.usual, *self.largest):
            if not any(_matches(name, pattern) for name in names):
                raise L2NormError(f"{pattern!r} is none of the model's inputs {names}")
        return [self._bounds(tensor) for tensor in inputs]

    def _bounds(self, tensor: Any) -> list[list[int]]:
        smallest, usual, largest = (_look_up(shapes, tensor.name) for shapes in self)
        declared = list(tensor.shape)
        if tensor.is_shape_tensor:
            declared = [-1] * (declared[0] if declared else 1)
        if usual is None and -1 in declared:
            example = "x".join(str(abs(size)) for size in declared)
            raise L2NormError(
                f"the input {tensor.name!r} is dynamic: give its usual shape in opt_shapes, "
                f"or as --optShapes={tensor.name}:{example}"
            )
        usual = declared if usual is None else usual
        bounds = [list(usual if shape is None else shape) for shape in (smallest, usual, largest)]
        if any(len(shape) != len(declared) for shape in bounds) or not all(
            0 <= low <= middle <= high <= _MAX_SIZE and (size == -1 or low == size == high)
            for size, low, middle, high in zip(declared, *bounds, strict=True)
        ):
            raise L2NormError(
                f"the smallest, usual and largest shapes of {tensor.name!r}, {bounds}, "
                f"must be in that order and fit its shape {declared}"
            )
        return bounds


class Example(NamedTuple):
    """A profile for exactly the shapes of these arrays."""

    feeds: Mapping[str, np.ndarray]

    def bounds(self, inputs: Sequence[Any]) -> Bounds:
        if missing := [tensor.name for tensor in inputs if tensor.name not in self.feeds]:
            raise L2NormError(f"the model needs the inputs {missing}")
        pairs = ((tensor.is_shape_tensor, self.feeds[tensor.name]) for tensor in inputs)
        return [
            [array.ravel().tolist() if holds else list(array.shape)] * 3 for holds, array in pairs
        ]


def add_profile(profile: Profile | Example, builder: Any, network: Any, config: Any) -> Shapes:
    """Returns the usual shape of every input."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    added, usual = builder.create_optimization_profile(), {}
    for tensor, bounds in zip(inputs, profile.bounds(inputs), strict=True):
        usual[tensor.name] = bounds[1]
        if tensor.is_shape_tensor:
            added.set_shape_input(tensor.name, *bounds)
        elif -1 in tensor.shape:
            added.set_shape(tensor.name, *bounds)
    config.add_optimization_profile(added)
    return usual
