"""Reading and writing model files.

Each model owns its weights file, since an exporter may write over its own at any time. But a backup
may read one too, so rewriting a model never changes or deletes a weights file.
"""

import filecmp
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from l2norm.errors import L2NormError, failing_to
from l2norm.file_kinds import HEAD_BYTES, refuse_other_kinds
from l2norm.graph import tensors
from l2norm.graph.protos import from_proto, to_proto
from l2norm.staging import publish, scratch_beside, sync

MAX_PROTO_BYTES = 2**31 - 1  # protobuf's limit
_MAX_INLINE_BYTES = 2**31 - 2**28  # leaves room for the graph itself
_ALIGNMENT = 64
_BLOCK_BYTES = 2**16  # A file system clones only whole blocks, so large tensors start on one.
_SOURCE = "l2norm.source"  # in `meta`: the file that was loaded
_WEIGHTS_READ = "l2norm.weights_read"  # in `meta`: each weights file and its stamp at loading


def load_model(path: str | os.PathLike[str]) -> ir.Model:
    """Read an ONNX file. External weights are checked, and left on disk."""
    path = Path(path)
    with failing_to("read", path, L2NormError):
        model = from_proto(_read_proto(path))
        model.meta[_SOURCE] = path.resolve()
        stamps = model.meta[_WEIGHTS_READ] = {}
        locate = cache(partial(_locate_weights, path))
        for tensor, replace in list(tensors.tensor_slots(model)):
            if isinstance(tensor, ir.ExternalTensor):
                folder, location = locate(str(tensor.location))
                size, _ = stamps.setdefault(folder / location, _stamp(folder / location))
                if not 0 <= (tensor.offset or 0) <= size - tensor.nbytes:
                    raise L2NormError(
                        f"its external data {tensor.location!r} is truncated or a Git LFS "
                        f"pointer: {size:,} bytes do not hold the tensor {tensor.name!r}"
                    )
                replace(tensors.external_like(tensor, location, tensor.offset, folder))
    return model


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _read_proto(path: Path) -> onnx.ModelProto:
    size = path.stat().st_size
    if not path.is_file():
        raise L2NormError("it is a folder or a device, not a file")
    with path.open("rb") as file:
        refuse_other_kinds(file.read(HEAD_BYTES), "export the model to ONNX first")
    if size > MAX_PROTO_BYTES:
        raise L2NormError("it is over 2 GB, the limit of ONNX: larger weights go in external data")
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise L2NormError("it is truncated, nested too deeply or not an ONNX model") from error


def _locate_weights(model_path: Path, location: str) -> tuple[Path, str]:
    """The folder that really holds an external data file, and the file's name within it."""
    if "\0" in location or Path(location).anchor:
        raise L2NormError(f"its external data {location!r} is outside the model's folder")
    file = Path(os.path.realpath(model_path.parent / location))
    # A Hugging Face snapshot links both the model and its weights into one folder of blobs.
    beside_linked_model = ".." not in Path(location).parts and (
        file.parent == model_path.resolve().parent
    )
    folder = model_path.parent.resolve()
    if not (file.is_relative_to(folder) or beside_linked_model):
        raise L2NormError(f"its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise L2NormError(f"its external data {location!r} is missing: copy it beside the model")
    return (folder, location) if file.is_relative_to(folder) else (file.parent, file.name)


def weights_files(model: ir.Model) -> set[Path]:
    """The external data files that the model reads, or read when it was loaded."""
    return {*model.meta.get(_WEIGHTS_READ, ()), *_files_in_use(model)}


def _is_weights_file(path: Path, model: ir.Model) -> bool:
    return path.exists() and any(f.exists() and path.samefile(f) for f in weights_files(model))


def _files_in_use(model: ir.Model) -> set[Path]:
    slots = tensors.tensor_slots(model)
    return set(map(Path, {t.path for t, _ in slots if isinstance(t, ir.ExternalTensor)}))


def save_model(
    model: ir.Model, path: str | os.PathLike[str], *, external_data: bool | None = None
) -> None:
    """Write the model. A model already at `path`, even the one being read, survives any failure.

    A model that is saved over itself keeps its weights files. Under any other name, it gets a new
    one. `external_data=True` also moves out the weights that were in the model file, and False
    brings all of them into it, if they fit. No existing weights file is changed.
    """
    path = Path(path)
    with _saving(model, path) as scratch:
        _write(model, path, scratch, _place_weights(model, path, external_data), reuse=True)


def save_export(model: ir.Model, path: Path, *, external_data: bool) -> None:
    """`save_model` for a model whose weights are new. They replace `<path>.data`.

    Two files cannot be swapped at once, so the weights first go under a name that is free.
    The model at `path` is whole at every step.
    """
    with _saving(model, path) as scratch:
        weights = _place_weights(model, path, external_data)
        interim = _write(model, path, scratch, weights, reuse=False)
        if interim and interim != (final := Path(f"{path}.data")):
            with suppress(OSError, L2NormError):  # with no hard links, keep the interim name
                os.link(interim, scratch / "weights")
                _stage_model(model, weights, final, scratch)
                publish((scratch / "weights", final), (scratch / "model", path))
                interim.unlink()


@contextmanager
def _saving(model: ir.Model, path: Path) -> Iterator[Path]:
    """Yields a scratch folder. At the end, the model in memory gets its own tensors back."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_beside(path))
        stack.enter_context(failing_to("write", path, L2NormError))
        if _is_weights_file(path, model):
            raise L2NormError("it holds the model's weights")
        stamps = model.meta.get(_WEIGHTS_READ, {})
        for file in _files_in_use(model):
            if not file.is_file() or stamps.get(file) not in (None, _stamp(file)):
                raise L2NormError(f"its weights {str(file)!r} are gone or changed since loading")
        for tensor, replace in tensors.tensor_slots(model):
            stack.callback(replace, tensor)
        yield scratch


def _place_weights(model: ir.Model, path: Path, external_data: bool | None) -> list[tensors.Slot]:
    """Read the tensors that belong in the model file, and return those for a new weights file."""
    slots = list(tensors.tensor_slots(model))
    fits = sum(tensors.stored_bytes(tensor) for tensor, _ in slots) <= _MAX_INLINE_BYTES
    # A link is replaced and not followed, so saving over one makes a model of a new name.
    is_in_place = model.meta.get(_SOURCE) == path.parent.resolve() / path.name
    if is_in_place and (external_data is not False or not fits):
        slots = [slot for slot in slots if not tensors.is_weight_in(path.parent, slot[0])]
    if external_data is None:
        external_data = any(
            isinstance(tensor, ir.ExternalTensor) and tensors.is_weight(tensor)
            for tensor, _ in slots
        )
    external_data |= sum(tensors.stored_bytes(tensor) for tensor, _ in slots) > _MAX_INLINE_BYTES
    weights = []
    for tensor, replace in slots:
        if external_data and tensors.is_weight(tensor):
            weights.append((tensor, replace))
        else:
            replace(tensors.read_tensor(tensor))
    return weights


def _write(
    model: ir.Model, path: Path, scratch: Path, weights: Sequence[tensors.Slot], *, reuse: bool
) -> Path | None:
    """Returns the new weights file, if any. With `reuse`, an identical file is used instead."""
    if not weights:
        publish((_stage_model(model, [], path, scratch), path))
        return None
    staged = _stage_weights(weights, scratch)
    names = (Path(f"{path}.{number}.data" if number else f"{path}.data") for number in count())
    while os.path.lexists(name := next(names)):
        may_be_reused = reuse and not name.is_symlink() and not _is_weights_file(name, model)
        if may_be_reused and filecmp.cmp(name, staged, shallow=False):
            publish((_stage_model(model, weights, name, scratch), path))
            return None
    staged_model = _stage_model(model, weights, name, scratch)
    sync(staged)  # Do the slow part first, so that a kill is unlikely to leave an empty file.
    name.touch(path.stat().st_mode & 0o666 if path.exists() else 0o666, exist_ok=False)
    try:
        publish((staged, name), (staged_model, path))
    finally:
        # If the staged model is still here, it was not published, so nothing reads these weights.
        if staged_model.exists():
            name.unlink()
    return name


def _offsets(weights: Sequence[tensors.Slot]) -> Iterator[int]:
    offset = 0
    for tensor, _ in weights:
        offset += -offset % (_BLOCK_BYTES if tensor.nbytes >= 16 * _BLOCK_BYTES else _ALIGNMENT)
        yield offset
        offset += tensor.nbytes


def _stage_weights(weights: Sequence[tensors.Slot], scratch: Path) -> Path:
    with (staged := scratch / "weights").open("wb") as file:
        for (tensor, _), offset in zip(weights, _offsets(weights), strict=True):
            file.seek(offset)
            if not tensors.clone_bytes(tensor, file):
                tensors.copy_bytes(tensor, file)
    return staged


def _stage_model(
    model: ir.Model, weights: Sequence[tensors.Slot], weights_file: Path, scratch: Path
) -> Path:
    for (tensor, replace), offset in zip(weights, _offsets(weights), strict=True):
        replace(tensors.external_like(tensor, weights_file.name, offset))
    try:
        (scratch / "model").write_bytes(to_proto(model).SerializeToString())
    except EncodeError as error:
        raise L2NormError("the graph is over 2 GB even without its weights") from error
    except ir.serde.SerdeError as error:
        raise L2NormError("the model is damaged: a name or attribute is invalid") from error
    return scratch / "model"
