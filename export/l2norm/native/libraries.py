"""Finding the native libraries of this installation."""

import sys
from importlib import resources
from pathlib import Path

from l2norm.errors import L2NormError

_FILE_NAME = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")


def find_library(name: str) -> Path | None:
    """The installed library of that CMake target, or None if this build does not have it."""
    library = resources.files("l2norm") / "lib" / _FILE_NAME.format(name)
    return Path(str(library)) if library.is_file() else None


def require_library(name: str, remedy: str = "Reinstall l2norm with pip.") -> Path:
    if library := find_library(name):
        return library
    raise L2NormError(f"this installation of l2norm has no {_FILE_NAME.format(name)}. {remedy}")
