"""The folder that `export_step` writes and `Trainer` reads. Users keep these files."""

import struct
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

_ALIGNMENT = 64  # That of an array within its .npy file.
_PADDING_FIELD = 0xD935  # Android's ZIP field for alignment. Readers skip fields that they lack.
_FIXED_HEADER_SIZE = 30 + 20 + 6  # An entry's header, its ZIP64 field, and the padding's own start.


def write_state(state: Mapping[str, np.ndarray], path: Path) -> None:
    """An .npz whose arrays are uncompressed, aligned and in C order, so that C can read them."""
    arrays = {_STATE + name: array for name, array in state.items()}
    with (
        staged(path.parent) as scratch,
        (scratch / path.name).open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in {_VERSION_KEY: np.array(VERSION, np.int64), **arrays}.items():
            with archive.open(_aligned(f"{name}.npy", file.tell()), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array, order="C"), allow_pickle=False)


def _aligned(name: str, offset: int) -> zipfile.ZipInfo:
    zeros = -(offset + _FIXED_HEADER_SIZE + len(name.encode())) % _ALIGNMENT
    entry = zipfile.ZipInfo(name)
    entry.extra = struct.pack(f"<3H{zeros}x", _PADDING_FIELD, 2 + zeros, _ALIGNMENT)
    return entry


def read_state(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            version = int(archive[_VERSION_KEY])
            names = [name for name in archive if name.startswith(_STATE) and version <= VERSION]
            state = {name.removeprefix(_STATE): archive[name] for name in names}
    except OSError as error:
        raise L2NormError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except MemoryError:
        raise
    except Exception as error:  # What zipfile and NumPy raise on damage shares no narrower base.
        raise L2NormError(f"{str(path)!r} is damaged or not a state saved by l2norm") from error
    if version > VERSION:
        raise L2NormError(
            f"{str(path)!r} has format version {version}, and this release reads version "
            f"{VERSION}: upgrade l2norm"
        )
    return state
