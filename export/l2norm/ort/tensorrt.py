"""Sessions on the TensorRT providers.

They copy a graph into a model that has no functions, and check it before any node is inlined. So a
fused file does not open. With our library it would, but each of our nodes would split the engine.
"""

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from l2norm import graph
from l2norm.trt import with_standard_layers
from l2norm.trt.routes import to_standard_layers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def open_with_standard_layers(
    model: str | os.PathLike[str] | bytes, open_model: "Callable[[Path | bytes], InferenceSession]"
) -> "InferenceSession":
    if isinstance(model, bytes):
        standard = with_standard_layers(onnx.load_model_from_string(model))
        return open_model(standard.SerializeToString())
    to_standard_layers(loaded := graph.load_model(model))
    with ExitStack() as cleanup:
        # A file of the same name, because the providers look for weights beside it, and tell the
        # engines in their cache apart by it. The session reads it again if its providers change.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="l2norm-"))
        graph.save_model(loaded, path := Path(folder, Path(model).name))
        del loaded
        session = open_model(path)
        weakref.finalize(session, cleanup.pop_all().close)
    return session
