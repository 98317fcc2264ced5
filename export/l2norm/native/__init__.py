"""The native libraries and their C ABI."""

import ctypes
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from l2norm import spec
from l2norm.errors import L2NormError

_FILE_NAME = "lib{}.dylib" if sys.platform == "darwin" else "lib{}.so"


def find_library(name: str) -> Path | None:
    """The installed library of that CMake target, or None if this build does not have it."""
    library = resources.files("l2norm") / "lib" / _FILE_NAME.format(name)
    return Path(str(library)) if library.is_file() else None


def require_library(name: str, remedy: str = "Reinstall l2norm with pip.") -> Path:
    if library := find_library(name):
        return library
    raise L2NormError(f"this installation of l2norm has no {_FILE_NAME.format(name)}. {remedy}")


class Problem(ctypes.Structure):
    """`l2norm_problem` of l2norm_problem.h."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("outer", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("inner", ctypes.c_int64),
        ("scale_count", ctypes.c_int64),
        *((name, ctypes.c_double) for name in spec.EPSILONS),
    )


def describe(
    type_name: str, shape: Sequence[int], attributes: spec.Attributes, scale_count: int = 0
) -> Problem:
    if type_name not in spec.TYPES:
        raise L2NormError(f"the type must be one of {', '.join(spec.TYPES)}, got {type_name}")
    extents = spec.collapse(shape, attributes.axes)
    return Problem(spec.TYPES[type_name], *extents, scale_count, *attributes.epsilons)


def check(error: bytes | None) -> None:
    """Raise what a function of the C ABI returned, if anything."""
    if error:
        raise L2NormError(error.decode())
