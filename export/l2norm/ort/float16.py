"""Chooses the float16 kernels for the sessions in which they change no other node's values.

By default a float16 node runs in float32 on the CPU: see `l2norm_ort_use_float16_kernels`.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from l2norm import spec
from l2norm.native import require_library
from l2norm.ort.providers import CPU_LIBRARY

# A larger file holds weights, and so other layers. Parsing it would only slow the session's start.
_MOST_BYTES = 2**20


@contextmanager
def float16_kernels_if_exact(model: str | os.PathLike[str] | bytes) -> Iterator[None]:
    """Create the model's session inside this block."""
    use = ctypes.CDLL(str(require_library(CPU_LIBRARY))).l2norm_ort_use_float16_kernels
    use(_suit(model if isinstance(model, bytes) else _head(Path(model))))
    try:
        yield
    finally:
        use(False)


def _head(path: Path) -> bytes:
    """A file that is missing is left for ONNX Runtime to report."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_BYTES + 1)


def _suit(model: bytes) -> bool:
    if model[4:8] == b"ORTM":  # The conversion to .ort has fixed each node's type.
        return True
    if len(model) > _MOST_BYTES:
        return False
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(model).graph
    except DecodeError:
        return False
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    computed = {name for node in nodes for name in node.output}
    return all(node.domain == spec.DOMAIN and computed.isdisjoint(node.input) for node in nodes)
