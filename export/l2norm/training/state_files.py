"""The .npz files of a checkpoint, the initial state and the frozen weights."""

import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from l2norm.errors import L2NormError
from l2norm.training.step_format import FINGERPRINT, VERSION

Arrays = dict[str, np.ndarray]

_VERSION_KEY = "l2norm_state_version"
_STATE = "state/"

_ALIGNMENT = 64  # That of an array within its .npy file.
_PADDING_FIELD = 0xD935  # Android's ZIP field for alignment. Readers skip fields that they lack.
_HEADER = struct.Struct("<26x2H")  # An entry's, which ends in the sizes of its name and fields.
_FIELDS_SIZE = 20 + 6  # The ZIP64 field, and the padding's own start.


class StateFile(NamedTuple):
    arrays: Arrays
    fingerprint: int  # of the frozen weights, which a checkpoint leaves out
    version: int = VERSION


def fingerprint_of(arrays: Mapping[str, np.ndarray], start: int = 0) -> int:
    """It tells backbones apart, and is 0 for none. It takes CRC-32, which the C trainer has too."""
    terms = (
        (zlib.crc32(name.encode()) + 1) * (zlib.crc32(np.ascontiguousarray(array).data) + 1)
        for name, array in arrays.items()
    )
    return sum(terms, start) % 2**64


def write_state(state: StateFile, path: Path) -> dict[str, int]:
    """Returns where each array's elements start: they are uncompressed, aligned and in C order."""
    arrays = {_VERSION_KEY: np.array(state.version, np.int64)}
    if state.version > 1:
        arrays[FINGERPRINT] = np.array(state.fingerprint, np.uint64)
    arrays |= {_STATE + name: array for name, array in state.arrays.items()}
    offsets = {}
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(_aligned(f"{name}.npy", file.tell()), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array, order="C"), allow_pickle=False)
                offsets[name] = file.tell() - array.nbytes
    return {name: offsets[_STATE + name] for name in state.arrays}


def _aligned(name: str, offset: int) -> zipfile.ZipInfo:
    zeros = -(offset + _HEADER.size + len(name.encode()) + _FIELDS_SIZE) % _ALIGNMENT
    entry = zipfile.ZipInfo(name)
    entry.extra = struct.pack(f"<3H{zeros}x", _PADDING_FIELD, 2 + zeros, _ALIGNMENT)
    return entry


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise L2NormError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except (MemoryError, L2NormError):
        raise
    except Exception as error:  # What zipfile and NumPy raise on damage shares no narrower base.
        raise L2NormError(f"{str(path)!r} is damaged or not a state saved by l2norm") from error


def read_state(path: Path) -> StateFile:
    with (
        _reading(path),
        path.open("rb") as file,
        np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
    ):
        if (version := int(archive[_VERSION_KEY])) > VERSION:
            raise L2NormError(
                f"{str(path)!r} has format version {version}, and this release reads up to "
                f"version {VERSION}: upgrade l2norm"
            )
        names = (name for name in archive if name.startswith(_STATE))
        arrays = {name.removeprefix(_STATE): archive[name] for name in names}
        return StateFile(arrays, int(archive[FINGERPRINT]) if version > 1 else 0, version)


def map_frozen(path: Path) -> Arrays:
    """Read-only arrays that take no memory until they are read. Their checksums are verified."""
    arrays = {}
    with _reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(damaged)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for entry in archive.infolist():
            if entry.filename.startswith(_STATE):
                file.seek(entry.header_offset)
                file.seek(sum(_HEADER.unpack(file.read(_HEADER.size))), 1)
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                elements = np.frombuffer(memory, dtype, math.prod(shape), file.tell())
                name = entry.filename.removeprefix(_STATE).removesuffix(".npy")
                arrays[name] = elements.reshape(shape)
    return arrays
