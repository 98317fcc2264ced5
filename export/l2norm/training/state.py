"""A trainer's tensors by name."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from l2norm.errors import L2NormError
from l2norm.staging import staged
from l2norm.training import state_files, step_format
from l2norm.training.step_format import HELD, HELD_BATCHES

NOTHING_HELD = {HELD_BATCHES: np.array(0, np.int64)}


def described(array: np.ndarray | None) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


class State(MutableMapping[str, np.ndarray]):
    """Its names, types and shapes are the folder's, and its frozen weights cannot be changed.

    Accumulated gradients and their count are no part of the mapping, but are saved with it.
    """

    def __init__(self, folder: Path) -> None:
        initial = state_files.read_state(folder / step_format.INITIAL_STATE)
        self.changing, self.fingerprint, self.version = initial
        self.changing.pop(HELD_BATCHES, None)
        self.held = NOTHING_HELD
        frozen_file = folder / step_format.frozen_file(self.fingerprint)
        self._frozen = state_files.map_frozen(frozen_file) if self.fingerprint else {}

    def __iter__(self) -> Iterator[str]:
        return iter([*self._frozen, *self.changing])

    def __len__(self) -> int:
        return len(self._frozen) + len(self.changing)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._frozen[name] if name in self._frozen else self.changing[name]

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        if name not in self:
            raise L2NormError(f"the state has no {name!r}")
        old, new = self[name], np.asarray(values)
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise L2NormError(f"{name!r} must be {described(old)}; got {described(new)}")
        if name not in self._frozen:
            self.changing[name] = new.astype(old.dtype, order="C")
        elif not np.array_equal(new, old, equal_nan=True):
            raise L2NormError(
                f"{name!r} is frozen, so it is a constant of the graphs: change it before the "
                "export, or make it an input of the model"
            )

    def __delitem__(self, name: str) -> None:
        raise L2NormError(f"the graphs need {name!r}")

    def save(self, path: Path) -> None:
        arrays = self.changing | self.held if self.version > 1 else self.changing
        contents = state_files.StateFile(arrays, self.fingerprint, self.version)
        with staged(path.parent) as scratch:
            state_files.write_state(contents, scratch / path.name)

    def load(self, path: Path) -> None:
        arrays, fingerprint, _ = state_files.read_state(path)
        # Format 1 has no fingerprint. It holds the frozen weights, some with idle optimizer slots.
        frozen = {name: arrays.pop(name) for name in self._frozen if name in arrays}
        arrays = {name: x for name, x in arrays.items() if _owner(name) not in frozen}
        optional = NOTHING_HELD | {HELD + name: x for name, x in self.changing.items()}
        held = {name: x for name, x in optional.items() if name in arrays and self.version > 1}
        expected = self.changing | held
        for name in expected | arrays:
            ours, theirs = described(expected.get(name)), described(arrays.get(name))
            if ours != theirs:
                raise L2NormError(
                    f"{str(path)!r} is from another model or optimizer: its {name!r} is {theirs}, "
                    f"and here it is {ours}"
                )
        if state_files.fingerprint_of(frozen, fingerprint) != self.fingerprint:
            raise L2NormError(f"{str(path)!r} is from another model: its frozen weights differ")
        self.held = NOTHING_HELD | {name: arrays.pop(name) for name in held}
        self.changing.update(arrays)


def _owner(name: str) -> str:
    """The weight of the slot optimizer/SLOT/WEIGHT."""
    return name.split("/", 2)[-1] if name.startswith("optimizer/") else name
