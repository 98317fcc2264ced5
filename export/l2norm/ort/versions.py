"""ONNX Runtime gives our kernels the nodes of any version of our domain, so we look first."""

import mmap
import os
from pathlib import Path

from l2norm import spec

# An OperatorSetIdProto of our domain, up to its version. Searching for it parses no weights.
_IMPORT = bytes([0x0A, len(spec.DOMAIN), *spec.DOMAIN.encode(), 0x10])


def _version_in(model: bytes | mmap.mmap) -> int | None:
    # Imports follow the graph, so they are near the end.
    if (start := model.rfind(_IMPORT)) < 0:
        return None
    end = start + len(_IMPORT)
    low, high = model[end : end + 2].ljust(2, b"\0")
    return low if low < 0x80 else low - 0x80 + (high << 7)


def operator_version(model: str | os.PathLike[str] | bytes) -> int | None:
    """That of our domain, if any. A file that is missing or empty is left for ONNX Runtime."""
    if isinstance(model, bytes):
        return _version_in(model)
    if not (Path(model).is_file() and Path(model).stat().st_size):
        return None
    with (
        Path(model).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        return _version_in(mapped)
