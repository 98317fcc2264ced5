"""The folder that `export_step` writes and `Trainer` reads. Users keep these files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from l2norm.errors import L2NormError
from l2norm.staging import staged

VERSION = 1

STEP_MODEL = "step_model.onnx"  # (batch, state) -> (loss, changed state, gradients)
EVAL_MODEL = "eval_model.onnx"  # (inputs, weights) -> the model's outputs
INITIAL_STATE = "initial_state.npz"

# The state is the model's parameters and buffers under their PyTorch names, and the rest under
# names with a slash.
LOSS = "step/loss"
NEXT = "next/"
GRADIENT = "gradient/"
STEPS = "optimizer/steps"
LEARNING_RATES = "optimizer/learning_rates"
# A step with this key in its metadata may be given the same memory for NAME and next/NAME.
IN_PLACE = "l2norm_in_place"

_VERSION_KEY = "l2norm_state_version"
_STATE = "state/"


def write_state(state: Mapping[str, np.ndarray], path: Path) -> None:
    arrays = {_VERSION_KEY: VERSION, **{_STATE + name: array for name, array in state.items()}}
    with staged(path.parent) as scratch, (scratch / path.name).open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def read_state(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            version = int(archive[_VERSION_KEY])
            names = [name for name in archive if name.startswith(_STATE) and version <= VERSION]
            state = {name.removeprefix(_STATE): archive[name] for name in names}
    except OSError as error:
        raise L2NormError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise L2NormError(f"{str(path)!r} is damaged or not a state saved by l2norm") from error
    if version > VERSION:
        raise L2NormError(
            f"{str(path)!r} has format version {version}, and this release reads version "
            f"{VERSION}: upgrade l2norm"
        )
    return state
