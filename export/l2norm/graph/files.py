"""Reading and writing model files. Weights stay on disk, and a failed write changes nothing."""

import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from l2norm.errors import L2NormError
from l2norm.graph import tensors
from l2norm.graph.checks import from_proto

MAX_PROTO_BYTES = 2**31 - 1  # protobuf's limit
_MAX_INLINE_BYTES = 2**31 - 2**28  # leaves room for the graph itself
_ALIGNMENT = 64
_SOURCE = "l2norm.source"

_OTHER_FORMATS = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself: run git lfs pull",
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint or .pt2 file: export it first",
    rb"\x80[\x02-\x05]": "is a pickle, such as a PyTorch checkpoint: export it first",
    rb'.{4}\x00{4}\{"': "is a safetensors checkpoint, which holds no graph: export the model first",
    rb"\x89HDF": "is an HDF5 checkpoint: convert it to ONNX first",
    rb"GGUF": "is a GGUF checkpoint, not an ONNX model",
    rb"[^\x08].{3}ORTM": "is in ONNX Runtime's .ort format: use the .onnx file behind it",
    rb"\s*<(!DOCTYPE|!doctype|html)": "is a web page, not a model: download the raw file",
}


@contextmanager
def _naming(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, L2NormError) as error:
        cause = getattr(error, "strerror", None) or error
        raise L2NormError(f"cannot {action} {str(path)!r}: {cause}") from error


def load_model(path: str | os.PathLike[str]) -> ir.Model:
    """Read an ONNX file. External weights are checked, and left on disk."""
    path = Path(path)
    with _naming(path, "read"):
        model = from_proto(_read_proto(path))
        locate = cache(partial(_locate_weights, path))
        for tensor, replace in list(tensors.tensor_slots(model)):
            if isinstance(tensor, ir.ExternalTensor):
                file, size = locate(str(tensor.location))
                if not 0 <= (tensor.offset or 0) <= size - tensor.nbytes:
                    raise L2NormError(
                        f"its external data {tensor.location!r} is truncated or a Git LFS "
                        f"pointer: {size:,} bytes do not hold the tensor {tensor.name!r}"
                    )
                replace(tensors.external_like(tensor, file.name, tensor.offset, file.parent))
    model.meta[_SOURCE] = path.absolute()
    return model


def _read_proto(path: Path) -> onnx.ModelProto:
    size = path.stat().st_size
    if not path.is_file():
        raise L2NormError("it is a folder or a device, not a file")
    with path.open("rb") as file:
        head = file.read(64)
    for signature, cause in _OTHER_FORMATS.items():
        if re.match(signature, head, re.DOTALL):
            raise L2NormError(f"it {cause}")
    if size > MAX_PROTO_BYTES:
        raise L2NormError("it is over 2 GB, the limit of ONNX: larger weights go in external data")
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise L2NormError("it is truncated, nested too deeply or not an ONNX model") from error


def _locate_weights(model_path: Path, location: str) -> tuple[Path, int]:
    """The real path and size of an external data file."""
    if "\0" in location or Path(location).is_absolute():
        raise L2NormError(f"its external data {location!r} is outside the model's folder")
    file = Path(os.path.realpath(model_path.parent / location))
    # A Hugging Face snapshot links both the model and its weights into one folder of blobs.
    beside_linked_model = ".." not in Path(location).parts and (
        file.parent == model_path.resolve().parent
    )
    if not (file.is_relative_to(model_path.parent.resolve()) or beside_linked_model):
        raise L2NormError(f"its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise L2NormError(f"its external data {location!r} is missing: copy it beside the model")
    return file, file.stat().st_size


def save_model(
    model: ir.Model, path: str | os.PathLike[str], *, external_data: bool | None = None
) -> None:
    """Write the model. A model already at `path`, even the one being read, survives any failure.

    Weights go to `<name>.data` if they are too large for one file, or if `external_data` is true;
    by default, if any were external. The model's external tensors then read the new file.
    """
    path = Path(path)
    slots = list(tensors.tensor_slots(model))
    if external_data is None:
        external_data = any(isinstance(tensor, ir.ExternalTensor) for tensor, _ in slots)
    external_data |= sum(tensors.stored_bytes(tensor) for tensor, _ in slots) > _MAX_INLINE_BYTES
    with _naming(path, "write"), ExitStack() as cleanup:
        if path.exists() and not path.is_file():
            raise L2NormError("it is a folder or a device, not a file")
        staging = tempfile.TemporaryDirectory(dir=path.parent, prefix=".l2norm-")
        folder = Path(cleanup.enter_context(staging))
        weights = []
        for tensor, replace in slots:
            if not (external_data and tensors.is_weight(tensor)):
                replace(tensors.read_tensor(tensor))
                continue
            weights.append((tensor, replace))
            if not isinstance(tensor, ir.ExternalTensor):
                cleanup.callback(replace, tensor)
        if weights:
            _save_with_weights(model, weights, path, folder)
        else:
            _stage_model(model, path, folder).replace(path)


def _stage_model(model: ir.Model, path: Path, folder: Path) -> Path:
    staged = folder / "model"
    with staged.open("wb") as file:
        try:
            file.write(ir.serde.serialize_model(model).SerializeToString())
        except EncodeError as error:
            raise L2NormError("the graph is over 2 GB even without its weights") from error
        except ir.serde.SerdeError as error:
            raise L2NormError("the model is damaged: a name or attribute is invalid") from error
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, staged)
    return staged


def _stage_weights(weights: Sequence[tensors.Slot], staged: Path) -> list[int]:
    offsets = []
    with staged.open("wb") as file:
        for tensor, _ in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            tensors.copy_bytes(tensor, file)
        file.flush()
        os.fsync(file.fileno())
    return offsets


def _save_with_weights(
    model: ir.Model, weights: Sequence[tensors.Slot], path: Path, folder: Path
) -> None:
    """Two files cannot be swapped at once, so the new weights first go under a name that is free.

    Renaming the model commits both. Only then do they take over the old weights' name.
    """
    free, old = _weights_names(path, model.meta.get(_SOURCE))
    staged = folder / "weights"
    offsets = _stage_weights(weights, staged)
    if path.exists():
        shutil.copymode(old or path, staged)

    def point_at(file: Path) -> None:
        for (tensor, replace), offset in zip(weights, offsets, strict=True):
            replace(tensors.external_like(tensor, file.name, offset, file.parent.absolute()))

    with ExitStack() as undo:
        for tensor, replace in weights:
            undo.callback(replace, tensor)
        point_at(free)
        staged_model = _stage_model(model, path, folder)
        # Once the staged model is gone it is in place, even if an interrupt arrives just then.
        undo.callback(lambda: free.unlink(missing_ok=True) if staged_model.exists() else None)
        staged.replace(free)
        staged_model.replace(path)
        undo.pop_all()
    if old:
        with suppress(OSError):  # the saved model is whole at every step, under either name
            os.link(free, staged)
            staged.replace(old)
            point_at(old)
            _stage_model(model, path, folder).replace(path)
            free.unlink()


def _weights_names(path: Path, source: Path | None) -> tuple[Path, Path | None]:
    """A free name for the weights, and the file that only the model now at `path` reads."""
    names = (Path(f"{path}{f'.{number}' if number else ''}.data") for number in count())
    old = None
    while os.path.lexists(name := next(names)):
        if old is None and _refers_to(path, name):
            others = {*path.parent.glob("*.onnx*"), source or path}
            others = {other for other in others if other.suffix != ".data" and other.is_file()}
            if not any(_refers_to(other, name) for other in others if not other.samefile(path)):
                old = name
    return name, old


def _refers_to(model_path: Path, weights: Path) -> bool:
    if not model_path.is_file() or not model_path.stat().st_size:
        return False
    entry = onnx.StringStringEntryProto(key="location", value=weights.name).SerializeToString()
    with (
        model_path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return data.find(entry) >= 0
