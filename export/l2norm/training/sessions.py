"""One graph of an exported step, in a session that checks the batches that it is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from l2norm import ort
from l2norm.errors import L2NormError, needs_extra
from l2norm.training import step_format
from l2norm.training.state import State, described
from l2norm.training.state_files import Arrays

if TYPE_CHECKING:
    import onnxruntime

_STOP_SPINNING = "session.force_spinning_stop"


def _session(
    path: Path, sess_options: "onnxruntime.SessionOptions | None" = None, **arguments: Any
) -> "onnxruntime.InferenceSession":
    with needs_extra("cpu"):
        import onnxruntime

    options = sess_options or onnxruntime.SessionOptions()
    try:
        options.get_session_config_entry(_STOP_SPINNING)
    except RuntimeError:
        # Each session has its own threads, which would spin on the cores that the next one needs.
        options.add_session_config_entry(_STOP_SPINNING, "1")
    # A memory pattern's one block would come on top of what the first step took.
    callers, options.enable_mem_pattern = options.enable_mem_pattern, False
    try:
        return ort.session(path, options, **arguments)
    except (L2NormError, TypeError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise L2NormError(f"cannot read {str(path)!r}: {error}") from error
    finally:
        options.enable_mem_pattern = callers


class Graph:
    def __init__(self, path: Path, state: State, session_arguments: Mapping[str, Any]) -> None:
        self._session = _session(path, **session_arguments)
        ours = step_format.hexadecimal(state.fingerprint)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if metadata.get(step_format.FINGERPRINT, ours) != ours:
            raise L2NormError(f"{str(path)!r} is from another export than its initial state")
        inputs = self._session.get_inputs()
        self._inputs = [value.name for value in inputs]
        self._outputs = [value.name for value in self._session.get_outputs()]
        self._batch = {
            value.name: (ir.DataType[value.type[len("tensor(") : -1].upper()].numpy(), value.shape)
            for value in inputs
            if value.name not in state and "/" not in value.name
        }

    def run(self, tensors: Arrays, batch: Sequence[ArrayLike] = ()) -> Arrays:
        """Its outputs are new arrays. It takes from `tensors` the inputs that the batch lacks."""
        given = tensors | self._named(batch)
        feeds = {name: given[name] for name in self._inputs if name in given}
        try:
            results = self._session.run(self._outputs, feeds)
        except Exception as error:
            check = step_format.FAILED_CHECK.search(str(error))
            cause = check[1] if check else error
            raise L2NormError(f"ONNX Runtime cannot run this batch: {cause}") from error
        return dict(zip(self._outputs, results, strict=True))

    def _named(self, batch: Sequence[ArrayLike]) -> Arrays:
        """ONNX Runtime would broadcast one target over a batch, so named sizes are checked here."""
        if len(batch) != len(self._batch):
            raise L2NormError(f"expected the arrays {list(self._batch)}, got {len(batch)}")
        arrays: Arrays = {}
        sizes: dict[str, int] = {}
        for (name, (dtype, shape)), given in zip(self._batch.items(), batch, strict=True):
            array = np.asarray(given)
            expected = tuple(
                dim if isinstance(dim, int) else sizes.setdefault(dim, size)
                for dim, size in zip(shape, array.shape, strict=False)
            )
            fits = array.ndim == len(shape) and array.shape == expected
            if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
                known = "".join(f", {dim} = {size}" for dim, size in sizes.items())
                raise L2NormError(
                    f"{name} must be {dtype}{ir.Shape(shape)}{known}; got {described(array)}"
                )
            arrays[name] = array.astype(dtype, order="C", copy=False)
        return arrays
