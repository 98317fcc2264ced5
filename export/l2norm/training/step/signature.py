"""The named tensors that a graph takes, and which of their axes may vary."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # tensor -> axis -> the name of its size


@dataclass(frozen=True)
class Signature:
    examples: Tensors
    axes: Axes

    def only(self, names: list[str]) -> "Signature":
        axes = {name: variable for name, variable in self.axes.items() if name in names}
        return Signature({name: self.examples[name] for name in names}, axes)

    @property
    def sizes(self) -> dict[str, int]:
        """The example's value of each variable size."""
        return {
            size: self.examples[name].shape[axis]
            for name, variable in self.axes.items()
            for axis, size in variable.items()
        }

    def resized(self, sizes: Mapping[str, int]) -> Tensors:
        """The examples, cut short or repeated. Ids, labels and probabilities stay valid."""
        tensors, generator = dict(self.examples), torch.Generator().manual_seed(0)
        for name, variable in self.axes.items():
            for axis, size in variable.items():
                x, old = tensors[name], tensors[name].shape[axis]
                x = x.index_select(axis, torch.arange(sizes.get(size, old)) % old)
                if x.is_floating_point() and x.shape[axis] > old:  # Equal rows would make ties.
                    copies = x.narrow(axis, old, x.shape[axis] - old)
                    copies *= 1 - torch.rand(copies.shape, generator=generator) / 2
                tensors[name] = x
        return tensors
